"""Counts what a search in half precision leaves to float32, and what it costs in passes and calls.

    python -m benchmarks.precision --testbed DIR [CASE ...]

The copy computes in float32 and rounds its weights, and what its layers take and give, so any CPU
runs it quickly. Its last layer is not rounded. Passes are forward ones plus backward ones, as the
model sees them, with every check included.
"""

import argparse
import runpy
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from torch import nn

import robfast
from benchmarks.tables import markdown
from robfast.search.smoothing import PLAIN
from robfast.tuning import contest
from robfast.tuning.options import Tuning
from robfast.tuning.search_copy import SearchCopy

BATCH = 1024
CASES = "cifar-cnn-adv", "cifar-resnet20", "mnist-cnn-adv"


def rounding_copy(model, images, tuning, smoothing=PLAIN):
    def rounded(x):
        return x.to(tuning.dtype).float()

    copy = SearchCopy(model, images, Tuning.FROZEN, smoothing)
    copy.tuning = tuning
    if tuning.dtype is None:
        return copy
    modules = list(copy.network.modules())
    *layers, head = (module for module in modules if isinstance(module, nn.Conv2d | nn.Linear))
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        for parameter in layer.parameters():
            parameter.copy_(rounded(parameter))
    for module in modules:
        is_block = bool(module._modules) and head not in module.modules()
        if is_block or module in layers:
            module.register_forward_hook(lambda _, inputs, output: rounded(output))
    return copy


def figures(case, tune, count, seed):
    model, images, labels, eps = case
    passes = Counter()
    calls = Counter()

    def note(called, inputs):
        (x,) = inputs
        who = "model" if called is model else "copy"
        passes[who] += len(x) * (2 if x.requires_grad else 1)
        calls[who] += 1

    hook = model.register_forward_pre_hook(note)
    with hook, patch.object(contest, "new_copy", rounding_copy):
        data = images[:count], labels[:count]
        result = robfast.evaluate(model, *data, eps, batch_size=BATCH, tune=tune, seed=seed)
    if result.tuning == "off":
        raise RuntimeError(f"the copy in {tune} was not faithful")
    return {
        "robust": int(result.robust.sum()),
        "passes per image": passes.total() / len(result.robust),
        "of the model itself": passes["model"] / len(result.robust),
        "calls of the copy": calls["copy"],
        "calls of the model": calls["model"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--testbed", type=Path, required=True)
    parser.add_argument("--tune", nargs="+", default=["frozen", "fp16", "bf16"])
    parser.add_argument("--images", type=int, help="the first so many; by default all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    load = runpy.run_path(options.testbed / "testbed.py")["load"]
    for name in options.cases:
        case = load(name)
        rows = {
            f"{name}, {tune}": figures(case, tune, options.images, options.seed)
            for tune in options.tune
        }
        print(markdown(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

"""Counts the model's calls, and estimates from them the time of an evaluation on an H100.

    python -m benchmarks.gpu_estimate --testbed DIR

Nothing here runs on a GPU. The calls are those of the race on a small model, and each is priced as
a pass of a large one. docs/benchmarks.md lists the assumptions.
"""

import argparse
import json
import runpy
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

import robfast
from benchmarks.launches import pass_costs
from benchmarks.tables import markdown
from robfast.model import batching, opening
from robfast.model.precision import Tf32
from robfast.tuning.cuda_graphs import COMMON_CALLS, SMALLEST_SIZE, padded_size

BATCH = 1024
COUNTED = "cifar-cnn-adv"
NETWORKS = "ResNet-18", "WRN-28-10 with SiLU"

# Shares of an H100 SXM's peak rates, which are from its data sheet.
BYTES_PER_SECOND = 0.7 * 3.35e12
FLOPS = {"fp16": 0.4 * 989e12, "tf32": 0.4 * 495e12, "float32": 0.6 * 67e12}
GRAPH_LAUNCH = 3e-6  # seconds for a kernel in a CUDA graph, however small
EAGER_LAUNCH = 10e-6
HOST_PER_CALL = 3e-4
HOST_PER_IMAGE = 2e-4  # the attacks' Python
COPYING = 0.05  # the model, for the search
CAPTURE = 0.01  # of one size's two graphs


class Call(NamedTuple):
    rows: int
    kind: str  # "forward" or "gradient"
    precision: str  # a key of `FLOPS`


def calls_of(model, images, labels, eps):
    """In fp16, with a GPU's default batch size and TF32 setting."""
    calls = []

    def note(layer, inputs):
        (x,) = inputs
        precision = "tf32" if torch.backends.cudnn.allow_tf32 else "float32"
        if next(layer.parameters()).dtype == torch.float16:
            precision = "fp16"
        calls.append(Call(len(x), "gradient" if x.requires_grad else "forward", precision))

    with (
        model.register_forward_pre_hook(note),
        patch.object(opening, "callers_tf32", lambda _: Tf32(convolutions=True)),
        patch.object(batching, "best_batch_size", lambda *_: BATCH),
    ):
        robfast.evaluate(model, images, labels, eps, tune="fp16")
    return calls


def per_image(cost, precision):
    return cost.flops / FLOPS[precision] + cost.bytes / BYTES_PER_SECOND


def pass_seconds(cost, rows, precision, launch):
    return max(rows * per_image(cost, precision), cost.launches * launch)


def race_seconds(calls, images, tuned, plain):
    """By part. The host's time is added, as if none of it were hidden behind the device's."""
    seconds = Counter(host=images * HOST_PER_IMAGE + len(calls) * HOST_PER_CALL)
    seconds["warm-up"] = COPYING
    uses = Counter({SMALLEST_SIZE: COMMON_CALLS - 1})  # this size is captured at once
    for rows, kind, precision in calls:
        if precision != "fp16":
            seconds["own model"] += pass_seconds(plain[kind], rows, precision, EAGER_LAUNCH)
            continue
        size = padded_size(rows)
        uses[size] += 1
        if uses[size] == COMMON_CALLS:
            seconds["warm-up"] += pass_seconds(tuned["gradient"], size, "fp16", EAGER_LAUNCH)
            seconds["warm-up"] += CAPTURE
        if uses[size] >= COMMON_CALLS:
            seconds["fp16"] += pass_seconds(tuned[kind], size, "fp16", GRAPH_LAUNCH)
        else:
            seconds["fp16"] += pass_seconds(tuned[kind], rows, "fp16", EAGER_LAUNCH)
    return seconds


def autoattack_seconds(passes, images, plain):
    """In TF32, with full batches and no host time, all of which favours it."""
    gradient, forward = (per_image(plain[kind], "tf32") for kind in ("gradient", "forward"))
    only_forward = passes["forwards"] - passes["backwards"]
    return images * (passes["backwards"] * gradient + only_forward * forward)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--testbed", type=Path, required=True)
    parser.add_argument("--images", type=int, default=1000)
    options = parser.parse_args()
    load = runpy.run_path(options.testbed / "testbed.py")["load"]
    model, images, labels, eps = load(COUNTED)
    chosen = torch.arange(options.images) % len(images)
    calls = calls_of(model, images[chosen], labels[chosen], eps)
    counts = {precision: Counter() for precision in FLOPS}
    for rows, kind, precision in calls:
        counts[precision].update({"calls": 1, f"{kind} rows": rows})
    print(markdown(counts), end="\n\n", flush=True)

    passes = json.loads((options.testbed / "peers.json").read_text())[COUNTED]["autoattack"]
    estimates = {}
    for name in NETWORKS:  # last, since the pretend device cannot be uninstalled
        tuned = pass_costs(name, "channels-last+fp16")
        plain = pass_costs(name, "off", soft=False, fused=False)
        parts = race_seconds(calls, options.images, tuned, plain)
        theirs = autoattack_seconds(passes, options.images, plain)
        estimates[name] = {f"{part}, s": seconds for part, seconds in parts.items()} | {
            "robfast, s": parts.total(),
            "AutoAttack, s": theirs,
            "ratio": theirs / parts.total(),
        }
    print(markdown(estimates))


if __name__ == "__main__":
    main()

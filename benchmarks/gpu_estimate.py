"""Counts the model's calls, and estimates from them the time of an evaluation on an H100.

    python -m benchmarks.gpu_estimate --testbed DIR

Nothing here runs on a GPU. The calls are those of the race on a small model, and each is priced as
a pass of a large one. docs/benchmarks.md lists the assumptions.
"""

import argparse
import json
import runpy
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import robfast
from benchmarks.launches import pass_costs
from benchmarks.tables import markdown

BATCH = 1024
COUNTED = "cifar-cnn-adv", "mnist-cnn-adv"
NETWORKS = "ResNet-18", "WRN-28-10 with SiLU"

# Shares of an H100 SXM's peak rates, which are from its data sheet.
BYTES_PER_SECOND = 0.7 * 3.35e12
FLOPS = {"fp16": 0.4 * 989e12, "tf32": 0.4 * 495e12, "float32": 0.6 * 67e12}
GRAPH_LAUNCH = 3e-6  # seconds for a kernel in a CUDA graph, however small
EAGER_LAUNCH = 10e-6
HOST_PER_CALL = 3e-4
HOST_PER_IMAGE = 2e-4  # the attacks' Python


class Call(NamedTuple):
    rows: int
    kind: str  # "forward" or "gradient"
    is_reduced: bool


def calls_of(load, case, tune, copies=1):
    (model, images, labels, eps), calls = load(case), []

    def note(layer, inputs):
        (x,), is_reduced = inputs, next(layer.parameters()).dtype != torch.float32
        calls.append(Call(len(x), "gradient" if x.requires_grad else "forward", is_reduced))

    model.register_forward_pre_hook(note)
    data = images.repeat(copies, 1, 1, 1), labels.repeat(copies)
    robfast.evaluate(model, *data, eps, batch_size=BATCH, tune=tune)
    return calls


def per_image(cost, precision):
    return cost.flops / FLOPS[precision] + cost.bytes / BYTES_PER_SECOND


def race_seconds(calls, images, tuned, plain):
    """The host's time is added, as if none of it were hidden behind the device's."""
    total = images * HOST_PER_IMAGE
    for rows, kind, is_reduced in calls:
        cost = (tuned if is_reduced else plain)[kind]
        launch = GRAPH_LAUNCH if is_reduced else EAGER_LAUNCH
        device = rows * per_image(cost, "fp16" if is_reduced else "float32")
        total += HOST_PER_CALL + max(device, cost.launches * launch)
    return total


def autoattack_seconds(passes, images, plain):
    """In TF32, with full batches and no host time, all of which favours it."""
    gradient, forward = (per_image(plain[kind], "tf32") for kind in ("gradient", "forward"))
    only_forward = passes["forwards"] - passes["backwards"]
    return images * (passes["backwards"] * gradient + only_forward * forward)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--testbed", type=Path, required=True)
    options = parser.parse_args()
    load = runpy.run_path(options.testbed / "testbed.py")["load"]
    counts = {}
    for case in COUNTED:
        rows = [call.rows for call in calls_of(load, case, "off")]
        counts[case] = {"calls": len(rows), "median rows": median(rows)}
    print(markdown(counts), end="\n\n", flush=True)

    # bf16 stands in for fp16, to tell the calls of the faster copy from those of the user's model.
    jobs = {1000 * copies: calls_of(load, COUNTED[0], "bf16", copies) for copies in (1, 10)}
    passes = json.loads((options.testbed / "peers.json").read_text())[COUNTED[0]]["autoattack"]
    estimates = {}
    for name in NETWORKS:  # last, since the pretend device cannot be uninstalled
        tuned = pass_costs(name, "channels-last+fp16")
        plain = pass_costs(name, "off", soft=False, fused=False)
        for images, calls in jobs.items():
            ours = race_seconds(calls, images, tuned, plain)
            theirs = autoattack_seconds(passes, images, plain)
            row = {"calls": len(calls), "robfast, s": ours, "AutoAttack, s": theirs}
            estimates[f"{name}, {images:,} images"] = row | {"ratio": theirs / ours}
    print(markdown(estimates))


if __name__ == "__main__":
    main()

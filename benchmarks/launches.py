"""Counts what one pass asks of a GPU, on a pretend CUDA device that needs none.

python -m benchmarks.launches
"""

import argparse
import copy
from functools import cache
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import networks
from robfast.kernels.activation import choice
from robfast.search.activations import ActivationInputs
from robfast.search.smoothing import Smoothing
from robfast.tuning.options import parse_tuning
from robfast.tuning.search_copy import SearchCopy
from tests import pretend_cuda as pretend


class Cost(NamedTuple):
    launches: int  # for a batch of any size
    bytes: float  # for each image, outside convolutions
    flops: float  # for each image, in convolutions and matrix products


@cache
def install_device():
    """For the rest of the process."""
    pretend.install()
    kernels = choice.Kernels(*(pretend.as_kernel("activation", f) for f in choice.EAGER))
    choice.load = lambda: kernels


def build(name):
    """One of `networks.NETWORKS`, perhaps followed by " with SiLU"; and two images."""
    model, images = networks.load(name.removesuffix(" with SiLU"), 2, "cpu")
    for parent in list(model.modules()) if name.endswith(" with SiLU") else []:
        for key, layer in parent.named_children():
            if isinstance(layer, nn.ReLU):
                setattr(parent, key, nn.SiLU())
    return model.requires_grad_(False), images


def pass_costs(name, tune, *, soft=True, fused=True):
    """The `Cost` of a "forward" and of a "gradient" pass, which includes its forward half. `tune`
    is a pinned tuning without graphs. Without `fused`, activations are torch's operators."""
    install_device()
    model, images = build(name)
    scales = []
    with FlopCounterMode(display=False) as counter:
        x = images[:1].clone().requires_grad_()
        with ActivationInputs(lambda z: scales.append(torch.ones(z.shape[1]).to(pretend.CUDA))):
            outputs = model(x)
        flops = {"forward": counter.get_total_flops()}
        outputs.sum().backward()
        flops["gradient"] = counter.get_total_flops()

    smoothing = Smoothing(outputs.shape[1], scales if soft else ())
    model, images = copy.deepcopy(model).to(pretend.CUDA), images.to(pretend.CUDA)
    run = model
    if tuning := parse_tuning(tune):
        run = SearchCopy(model, images, tuning, smoothing)

    def count(kind, rows):
        x = images[:rows].clone().requires_grad_(kind == "gradient")
        widths = [] if smoothing.is_plain or not tuning else [x.new_ones(rows)]
        slope = x.new_ones(rows, smoothing.classes)
        pretend.counts.reset()
        outputs = run(x, *widths)
        if kind == "gradient":
            torch.autograd.grad(outputs, x, slope)
        outside = sum(n for op, n in pretend.counts.bytes.items() if "convolution" not in op)
        return pretend.counts.launches.total(), outside

    costs, failed = {}, choice.failed
    choice.failed = failed if fused else {images.device}
    try:
        for kind in flops:
            count(kind, 1)  # the kernels' trials
            (_, one), (launches, two) = count(kind, 1), count(kind, 2)
            costs[kind] = Cost(launches, two - one, flops[kind])  # the difference omits weights
    finally:
        choice.failed = failed
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tune", default="channels-last+fp16")
    parser.add_argument("--networks", nargs="+", default=["ResNet-18", "WRN-28-10 with SiLU"])
    options = parser.parse_args()
    print("| network | activations | pass | launches | MB outside convolutions | GFLOP |")
    print("|---|---|---|---|---|---|")
    for name in options.networks:
        for form in ("eager", "fused"):
            costs = pass_costs(name, options.tune, fused=form == "fused")
            for kind, (launches, size, flops) in costs.items():
                figures = f"{launches} | {size / 1e6:.1f} | {flops / 1e9:.2f}"
                print(f"| {name} | {form} | {kind} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

"""robfast's CPU convolution, forward and input gradient, beside torch's."""

from statistics import median

import pytest
import torch
from torch import nn

from robfast.core.timing import timings
from robfast.kernels.cpu.layers import Convolution

# channels in and out, size, stride, image side, batch size
LAYERS = [
    (3, 16, 4, 2, 32, 128),
    (16, 32, 4, 2, 16, 128),
    (16, 32, 4, 2, 16, 2),
    (160, 160, 3, 1, 32, 16),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_convolution(benchmark, report, layer):
    inputs, outputs, size, stride, side, rows = layer
    conv = nn.Conv2d(inputs, outputs, size, stride, 1).requires_grad_(False)
    x = torch.rand(rows, inputs, side, side).to(memory_format=torch.channels_last).requires_grad_()
    slope = torch.rand_like(conv(x))

    def both_passes(f):
        return lambda: torch.autograd.grad(f(x), x, slope)

    native = both_passes(Convolution(conv))
    benchmark(native)
    ours, theirs = (median(timings(work, x.device, 15)) for work in (native, both_passes(conv)))
    title = f"{inputs} → {outputs}, {size}×{size}, stride {stride}, {side} px, batch {rows}"
    report(title, **{"native ms": 1e3 * ours, "torch/native": theirs / ours})

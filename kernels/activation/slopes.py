"""Soft slopes, the smoothed derivatives of piecewise-linear activations and max pooling.

Each has an eager form, and on a CPU a fused one in csrc/cpu/slopes.cpp.
"""

from itertools import product
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from robfast import _core

Pair: TypeAlias = tuple[int, int]

STEEPEST = 1e30
REACH = 20.0  # a slope further out is 0, since tiny ones produce denormals, which slow a CPU


class Spread(NamedTuple):
    """How far an activation is smoothed: its row's width times its channel's scale."""

    widths: Tensor
    scales: Tensor

    def steepness(self, x: Tensor) -> Tensor:
        steep = (self.widths[:, None] * self.scales).reciprocal().clamp(max=STEEPEST)
        return steep.view(*steep.shape, *[1] * (x.ndim - 2))


class Window(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair


def is_fused(x: Tensor) -> bool:
    return x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling()


def sigmoid(t: Tensor) -> Tensor:
    return torch.where(t > -REACH, t.sigmoid(), 0)


def eager_sigmoid_slope(x: Tensor, spread: Spread, is_closed: bool) -> Tensor:
    steep = spread.steepness(x)
    tie = torch.where(steep < STEEPEST, 0, REACH if is_closed else -REACH)
    return sigmoid(torch.addcmul(tie, x, steep)).to(x.dtype)


def sigmoid_slope(x: Tensor, spread: Spread, is_closed: bool) -> Tensor:
    """sigmoid(x ÷ spread). Without a spread it is [x > 0], or [x ≥ 0] if it `is_closed`."""
    if not is_fused(x):
        return eager_sigmoid_slope(x, spread, is_closed)
    dtype, x, (rows, channels) = x.dtype, x.float(), x.shape[:2]
    if x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        slope = torch.empty_like(x)
        arrays = [
            t.numpy().transpose(0, 2, 3, 1).reshape(rows, -1, channels, 1) for t in (x, slope)
        ]
    else:
        slope = x.new_empty(x.shape)
        arrays = [t.numpy().reshape(rows, 1, channels, -1) for t in (x.contiguous(), slope)]
    widths, scales = spread.widths.numpy(), spread.scales.numpy()
    _core.sigmoid_slope(arrays[0], arrays[1], widths, scales, is_closed, torch.get_num_threads())
    return slope.to(dtype)


def eager_shared_gradient(x: Tensor, gradient: Tensor, spread: Spread, window: Window) -> Tensor:
    (height, width), (top, left) = x.shape[2:], window.padding
    down, across = (
        [slice(i, i + count * stride, stride) for i in range(size)]
        for count, size, stride in zip(gradient.shape[2:], window.size, window.stride, strict=True)
    )
    # Enough for the last windows of `ceil_mode` too.
    framed = pad(x, (left, left + window.stride[1], top, top + window.stride[0]), value=-torch.inf)
    places = list(product(down, across))
    pixels = torch.stack([framed[:, :, rows, columns] for rows, columns in places])
    weights = sigmoid((pixels - pixels.amax(0)) * spread.steepness(x))
    shares, total = weights * (gradient / weights.sum(0)), torch.zeros_like(framed)
    for (rows, columns), share in zip(places, shares, strict=True):
        total[:, :, rows, columns] += share
    return total[:, :, top : top + height, left : left + width]


def shared_gradient(x: Tensor, gradient: Tensor, spread: Spread, window: Window) -> Tensor:
    """Back through a max pooling of `x`. A window's pixels share its gradient in proportion to
    sigmoid((pixel − largest) ÷ spread)."""
    if not is_fused(x):
        return eager_shared_gradient(x, gradient, spread, window)
    pixels, given = (t.float().permute(0, 2, 3, 1).contiguous() for t in (x, gradient))
    total = torch.empty_like(pixels)
    arrays = pixels.numpy(), given.numpy(), total.numpy()
    widths, scales = spread.widths.numpy(), spread.scales.numpy()
    _core.share_among_windows(*arrays, widths, scales, *window, torch.get_num_threads())
    return total.permute(0, 3, 1, 2).to(gradient.dtype)

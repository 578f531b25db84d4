"""The fused activation in eager PyTorch: the reference for the Triton kernels, and their fallback.

    total = x + bias + residual
    y = activation(total · scale + shift)

Images are (N, C, H, W). `bias`, `scale` and `shift` have one value for each channel. Arithmetic is
in float32. The total and the activation's input are rounded to the images' type, so that the
backward pass finds the same input again.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from robfast.kernels.activation.slopes import Spread, eager_sigmoid_slope


class Activation(NamedTuple):
    """A ramp has slope 1 between `low` and `high`, and slope `leak` beyond them."""

    kind: Literal["ramp", "silu", "gelu", "gelu_tanh"]
    low: float | None = None
    high: float | None = None
    leak: float | None = None
    is_closed: bool = False  # the true slope at either end is 1


def by_channel(values: Tensor) -> Tensor:
    return values.float().view(-1, 1, 1)


def affine(total: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    z = total.float() if scale is None else total.float() * by_channel(scale)
    return (z if shift is None else z + by_channel(shift)).to(total.dtype).float()


def values(activation: Activation, z: Tensor) -> Tensor:
    kind, low, high, leak, _ = activation
    if kind == "ramp":
        inside = z.clamp(low, high)
        return inside if leak is None else inside + leak * (z - inside)
    if kind == "silu":
        return functional.silu(z)
    return functional.gelu(z, approximate="none" if kind == "gelu" else "tanh")


def slopes(activation: Activation, z: Tensor, spread: Spread | None) -> Tensor:
    kind, low, high, leak, is_closed = activation
    slope = torch.ones_like(z)
    if kind == "silu":
        slope = torch.ops.aten.silu_backward(slope, z)
    elif kind != "ramp":
        approximate = "none" if kind == "gelu" else "tanh"
        slope = torch.ops.aten.gelu_backward(slope, z, approximate=approximate)
    for depth in ([] if low is None else [z - low]) + ([] if high is None else [high - z]):
        if spread is None:
            slope = slope * (depth >= 0 if is_closed else depth > 0)
        else:
            slope = slope * eager_sigmoid_slope(depth, spread, is_closed)
    return slope if leak is None else leak + (1 - leak) * slope


def forward(
    activation: Activation,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    keeps_total: bool,
) -> tuple[Tensor, Tensor | None]:
    """y, and the total if it is kept."""
    total = x.float() if bias is None else x.float() + by_channel(bias)
    total = (total if residual is None else total + residual).to(x.dtype)
    y = values(activation, affine(total, scale, shift)).to(x.dtype)
    return y, total if keeps_total else None


def backward(
    activation: Activation,
    total: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    spread: Spread | None,
    of_y: Tensor,
    of_total: Tensor | None,
) -> Tensor:
    """The gradient of x, which is also the residual's, from those of the two results."""
    gradient = of_y * slopes(activation, affine(total, scale, shift), spread)
    gradient = gradient if scale is None else gradient * by_channel(scale)
    return (gradient if of_total is None else gradient + of_total).to(total.dtype)

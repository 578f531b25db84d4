"""The fused activation, as eager_activation.py states it. A program has one block of one image.

An image has `length` elements, and `inner` neighbours share a channel: 1 if channels come last.
Sizes are not constants, so that a network's layers share a few compiled kernels.
"""

import triton
import triton.language as tl
from triton.language import tensor

from robfast.kernels.activation import slopes

BLOCK = tl.constexpr(1024)
STEEPEST, REACH = tl.constexpr(slopes.STEEPEST), tl.constexpr(slopes.REACH)
# GELU's tanh form is z · sigmoid(LINEAR · z + CUBIC · z³).
LINEAR, CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def place(length: tensor, channels: tensor, inner: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """This program's row; and its elements' offsets, channels and mask."""
    blocks = tl.cdiv(length, BLOCK)
    row = tl.program_id(0) // blocks
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return row, row.to(tl.int64) * length + at, at // inner % channels, at < length


@triton.jit
def affine(total: tensor, scale: tensor, shift: tensor, channel: tensor) -> tensor:
    z = total.to(tl.float32)
    if scale is not None:
        z *= tl.load(scale + channel).to(tl.float32)
    if shift is not None:
        z += tl.load(shift + channel).to(tl.float32)
    return z.to(total.dtype).to(tl.float32)


@triton.jit
def gate(z: tensor, KIND: tl.constexpr) -> tuple[tensor, tensor]:
    """A smooth activation is z times a gate. This is the gate and its derivative."""
    if KIND == "silu":
        share = tl.sigmoid(z)
        rate = share * (1 - share)
    elif KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        rate = 0.3989422804014327 * tl.exp(-0.5 * z * z)
    else:
        share = tl.sigmoid(z * (LINEAR + CUBIC * z * z))
        rate = share * (1 - share) * (LINEAR + 3 * CUBIC * z * z)
    return share, rate


@triton.jit
def edge(depth: tensor, steep: tensor, IS_CLOSED: tl.constexpr) -> tensor:
    """A ramp's slope at this depth inside one of its ends."""
    if steep is None:
        slope = (depth >= 0 if IS_CLOSED else depth > 0).to(tl.float32)
    else:
        t = depth * steep + tl.where(steep < STEEPEST, 0.0, REACH if IS_CLOSED else -REACH)
        slope = tl.where(t > -REACH, tl.sigmoid(tl.maximum(t, -REACH)), 0.0)
    return slope


@triton.jit
def forward_kernel(
    x: tensor,
    bias: tensor,
    residual: tensor,
    scale: tensor,
    shift: tensor,
    y: tensor,
    totals: tensor,
    length: tensor,
    channels: tensor,
    inner: tensor,
    KIND: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    LEAK: tl.constexpr,
) -> None:
    _, at, channel, mask = place(length, channels, inner)
    wide = tl.load(x + at, mask, 0.0).to(tl.float32)
    if bias is not None:
        wide += tl.load(bias + channel).to(tl.float32)
    if residual is not None:
        wide += tl.load(residual + at, mask, 0.0).to(tl.float32)
    total = wide.to(x.dtype.element_ty)
    if totals is not None:
        tl.store(totals + at, total, mask)
    z = affine(total, scale, shift, channel)
    if KIND == "ramp":
        value = z
        if LOW is not None:
            value = tl.where(value < LOW, LOW, value)  # unlike `maximum`, this keeps a NaN
        if HIGH is not None:
            value = tl.where(value > HIGH, HIGH, value)
        if LEAK is not None:
            value += LEAK * (z - value)
    else:
        value = z * gate(z, KIND)[0]
    tl.store(y + at, value, mask)


@triton.jit
def backward_kernel(
    totals: tensor,
    scale: tensor,
    shift: tensor,
    widths: tensor,
    scales: tensor,
    of_y: tensor,
    of_total: tensor,
    of_x: tensor,
    length: tensor,
    channels: tensor,
    inner: tensor,
    KIND: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    LEAK: tl.constexpr,
    IS_CLOSED: tl.constexpr,
) -> None:
    row, at, channel, mask = place(length, channels, inner)
    z = affine(tl.load(totals + at, mask, 0.0), scale, shift, channel)
    if KIND == "ramp":
        steep = None
        if widths is not None:
            spread = tl.load(widths + row) * tl.load(scales + channel)
            steep = tl.where(spread > 1 / STEEPEST, 1 / tl.maximum(spread, 1 / STEEPEST), STEEPEST)
        slope = tl.full([BLOCK], 1.0, tl.float32)
        if LOW is not None:
            slope *= edge(z - LOW, steep, IS_CLOSED)
        if HIGH is not None:
            slope *= edge(HIGH - z, steep, IS_CLOSED)
        if LEAK is not None:
            slope = LEAK + (1 - LEAK) * slope
    else:
        share, rate = gate(z, KIND)
        slope = share + z * rate
    gradient = tl.load(of_y + at, mask, 0.0).to(tl.float32) * slope
    if scale is not None:
        gradient *= tl.load(scale + channel).to(tl.float32)
    if of_total is not None:
        gradient += tl.load(of_total + at, mask, 0.0).to(tl.float32)
    tl.store(of_x + at, gradient, mask)

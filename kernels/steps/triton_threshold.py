"""The search for a threshold along a row, as eager_threshold.py states it. A program has a whole
row, and sweeps it in blocks. A barrier follows each sweep that stores, since the next sweep may
assign the elements to other threads."""

import triton
import triton.language as tl
from triton.language import tensor

from robfast.kernels.steps import eager_threshold

BLOCK = tl.constexpr(1024)
TRIALS = tl.constexpr(8)  # thresholds in a sweep
SCRATCH_ROWS = tl.constexpr(3)
TOP = tl.constexpr(eager_threshold.TOP)
LARGEST_PULL = tl.constexpr(eager_threshold.LARGEST_PULL)
LEAST_PEAK = tl.constexpr(eager_threshold.LEAST_PEAK)
# The kinds of projection. FAB's three come first, numbered as in `Norm`.
LINF_PLANE, L2_PLANE, L1_PLANE, LARGEST, L1_BALL, L2_BALL = map(tl.constexpr, range(6))


@triton.jit
def norms_of(row: tensor, LENGTH: tl.constexpr) -> tuple[tensor, tensor, tensor]:
    """L∞, L2 and L1."""
    peak = tl.zeros([BLOCK], tl.float32)
    squares, sizes = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        a = tl.abs(tl.load(row + at, at < LENGTH, 0.0))
        wide = a.to(tl.float64)
        peak, squares, sizes = tl.maximum(peak, a), squares + wide * wide, sizes + wide
    return tl.max(peak), tl.sqrt(tl.sum(squares)).to(tl.float32), tl.sum(sizes).to(tl.float32)


@triton.jit
def norm_of(row: tensor, norm: tensor, LENGTH: tl.constexpr) -> tensor:
    linf, l2, l1 = norms_of(row, LENGTH)
    return tl.where(norm == LINF_PLANE, linf, tl.where(norm == L2_PLANE, l2, l1))


@triton.jit
def rise(w: tensor, to: tensor, origin: tensor, LENGTH: tl.constexpr) -> tensor:
    """⟨w, to − origin⟩."""
    total = tl.zeros([BLOCK], tl.float64)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        change = tl.load(to + at, at < LENGTH, 0.0) - tl.load(origin + at, at < LENGTH, 0.0)
        total += (tl.load(w + at, at < LENGTH, 0.0) * change).to(tl.float64)
    return tl.sum(total).to(tl.float32)


@triton.jit
def size_at(kind: tensor, place: tensor, a: tensor, room: tensor) -> tensor:
    is_negative = (kind >= L1_PLANE) & (kind <= L1_BALL)
    t = tl.where(is_negative, -place + TOP, place).to(tl.float32, bitcast=True)
    if kind == L1_BALL:
        size = tl.maximum(a - t, 0.0)
    elif is_negative:
        size = tl.where(a >= tl.maximum(t, LEAST_PEAK), room, 0.0)
    elif kind == LINF_PLANE:
        size = tl.where(a > 0, t, 0.0)
    else:
        size = tl.where(kind == L2_BALL, tl.minimum(t, 1.0), t) * a
    return tl.minimum(size, room)


@triton.jit
def costs_at(
    kind: tensor, places: tensor, pull: tensor, room: tensor, LENGTH: tl.constexpr
) -> tensor:
    """One sweep. A thread adds its four pixels in float32, since conversions are slow."""
    totals = tl.zeros([TRIALS, BLOCK // 4], tl.float64)
    block = 4 * tl.arange(0, BLOCK // 4)[None, :, None] + tl.arange(0, 4)[None, None, :]
    for first in range(0, LENGTH, BLOCK):
        at = first + block
        a = tl.abs(tl.load(pull + at, at < LENGTH, 0.0))
        size = size_at(kind, places[:, None, None], a, tl.load(room + at, at < LENGTH, 0.0))
        weight = tl.where(kind <= L1_PLANE, a, tl.where(kind == L2_BALL, size, 1.0))
        totals += tl.sum(size * weight, 2).to(tl.float64)
    return tl.sum(totals, 1)


@triton.jit
def fit(kind: tensor, pull: tensor, room: tensor, budget: tensor, LENGTH: tl.constexpr) -> None:
    """Turns each pixel's room into the size of its move. A sweep cuts the bracket to a ninth."""
    low, high = tl.full([], 0, tl.int32), tl.full([], TOP + 1, tl.int32)
    least, most = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
    turns = tl.arange(0, TRIALS) + 1
    while high - low > 1:
        stride = (high - low + TRIALS) // (TRIALS + 1)
        places = tl.minimum(low + turns * stride, high - 1)
        if high > TOP:  # so that a point which is inside already takes one sweep
            places = tl.where(turns == TRIALS, TOP, places)
        costs = costs_at(kind, places, pull, room, LENGTH)
        fits = costs <= budget
        low, least = tl.max(tl.where(fits, places, low)), tl.max(tl.where(fits, costs, least))
        above = tl.min(tl.where(fits, high, places))
        most = tl.where(above < high, tl.min(tl.where(fits, float("inf"), costs)), most)
        high = above
    high = tl.minimum(high, TOP)
    share = tl.where(low < high, (budget - least) / (most - least), 0.0).to(tl.float32)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        a, free = tl.abs(tl.load(pull + at, at < LENGTH, 0.0)), tl.load(room + at, at < LENGTH, 0.0)
        below, above = size_at(kind, low, a, free), size_at(kind, high, a, free)
        size = tl.where(budget > 1e-30, below + share * (above - below), 0.0)
        tl.store(room + at, size, at < LENGTH)
    tl.debug_barrier()

"""FAB's moves as a Triton kernel, after eager_boundary.py. A program has one command's row."""

import triton
import triton.language as tl
from triton.language import tensor

from robfast.kernels.steps import eager_boundary
from robfast.kernels.steps import triton_layout as layout
from robfast.kernels.steps.triton_kernel import has, real
from robfast.kernels.steps.triton_threshold import (
    BLOCK,
    LARGEST_PULL,
    LEAST_PEAK,
    SCRATCH_ROWS,
    fit,
    norm_of,
    norms_of,
    rise,
)

LEAST_LOSS = tl.constexpr(eager_boundary.LEAST_LOSS)
LEAST_MOVE = tl.constexpr(eager_boundary.LEAST_MOVE)


@triton.jit
def linearise(
    command: tensor, gradient: tensor, normal: tensor, w: tensor, LENGTH: tl.constexpr
) -> tensor:
    """Leaves the plane's normal ÷ its peak in w, and returns 1 ÷ that peak."""
    loss = real(command, layout.FIELD_LOSS)
    scale = tl.div_rn(-1.0, tl.where(tl.abs(loss) < LEAST_LOSS, -LEAST_LOSS, loss))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        pull = scale * tl.load(gradient + at, at < LENGTH, 0.0)
        tamed = tl.minimum(tl.maximum(pull, -LARGEST_PULL), LARGEST_PULL)
        tl.store(w + at, tl.where(pull == pull, tamed, 0.0), at < LENGTH)
    tl.debug_barrier()
    dual, chosen = tl.abs(tl.load(command + layout.FIELD_NORM) - layout.NORM_L1), w
    if has(command, layout.FLAG_NEAREST):
        chosen = w if norm_of(w, dual, LENGTH) > norm_of(normal, dual, LENGTH) else normal
    residual = tl.div_rn(1.0, tl.maximum(norms_of(chosen, LENGTH)[0], LEAST_PEAK))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        pull = tl.load(chosen + at, at < LENGTH, 0.0)
        tl.store(normal + at, pull, at < LENGTH)
        tl.store(w + at, residual * pull, at < LENGTH)
    tl.debug_barrier()
    return residual


@triton.jit
def shortest(
    command: tensor, x: tensor, w: tensor, residual: tensor, sizes: tensor, LENGTH: tl.constexpr
) -> tensor:
    """Writes the sizes of the shortest move from x onto the plane, and returns its norm."""
    low, high = real(command, layout.FIELD_LOW), real(command, layout.FIELD_HIGH)
    norm = tl.load(command + layout.FIELD_NORM)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        pixel, pull = tl.load(x + at, at < LENGTH, 0.0), tl.load(w + at, at < LENGTH, 0.0)
        room = tl.where((pull > 0) == (residual >= 0), high - pixel, pixel - low)
        tl.store(sizes + at, room, at < LENGTH)
    tl.debug_barrier()
    fit(norm, w, sizes, tl.abs(residual), LENGTH)
    return tl.maximum(norm_of(sizes, norm, LENGTH), LEAST_MOVE)


@triton.jit(do_not_specialize=["seed", "slots"])
def boundary_kernel(
    state: tensor,
    gradients: tensor,
    table: tensor,
    scratch: tensor,
    stats: tensor,
    seed: tl.int64,
    slots: tensor,
    LENGTH: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    command, stride = table + index * layout.WORDS, slots.to(tl.int64) * LENGTH
    slot = state + tl.load(command + layout.FIELD_SLOT).to(tl.int64) * LENGTH
    clean = state + tl.load(command + layout.FIELD_SEAT).to(tl.int64) * LENGTH
    point, probe = slot + layout.PLANE_POINT * stride, slot + layout.PLANE_PROBE * stride
    w = scratch + index * SCRATCH_ROWS * LENGTH
    near, far, out = w + LENGTH, w + 2 * LENGTH, stats + index * layout.COLUMNS
    move, size = tl.load(command + layout.FIELD_MOVE), real(command, layout.FIELD_SIZE)
    low, high = real(command, layout.FIELD_LOW), real(command, layout.FIELD_HIGH)

    if move == layout.MOVE_SHRINK:
        for first in range(0, LENGTH, BLOCK):
            at = first + tl.arange(0, BLOCK)
            x, x0 = tl.load(point + at, at < LENGTH, 0.0), tl.load(clean + at, at < LENGTH, 0.0)
            tl.store(
                point + at, tl.minimum(tl.maximum(x0 + size * (x - x0), low), high), at < LENGTH
            )
    elif move >= layout.MOVE_LINEARISE:
        gradient = gradients + tl.load(command + layout.FIELD_ROW).to(tl.int64) * LENGTH
        residual = linearise(command, gradient, slot + layout.PLANE_GRADIENT * stride, w, LENGTH)
        if move == layout.MOVE_BOUNDARY:
            risen = rise(w, point, clean, LENGTH)
            from_point = shortest(command, point, w, residual, near, LENGTH)
            from_clean = shortest(command, clean, w, residual + risen, far, LENGTH)
            weight = tl.div_rn(from_point, from_point + from_clean)
            weight = tl.minimum(weight, real(command, layout.FIELD_INERTIA))
            for first in range(0, LENGTH, BLOCK):
                at = first + tl.arange(0, BLOCK)
                live = at < LENGTH
                x, x0 = tl.load(point + at, live, 0.0), tl.load(clean + at, live, 0.0)
                forth = tl.where(tl.load(w + at, live, 0.0) > 0, size, -size)
                back = tl.where(residual + risen >= 0, forth, -forth)
                new = (1.0 - weight) * (x + forth * tl.load(near + at, live, 0.0))
                new += weight * (x0 + back * tl.load(far + at, live, 0.0))
                new = tl.minimum(tl.maximum(new, low), high)
                tl.store(point + at, new, live)
                tl.store(probe + at, new, live)
                tl.store(near + at, new - x0, live)
            tl.debug_barrier()
            tl.store(out + layout.STAT_GAIN, rise(w, point, clean, LENGTH) - risen)
            norm = tl.load(command + layout.FIELD_NORM)
            tl.store(out + layout.MEASURE_LENGTH, norm_of(near, norm, LENGTH))

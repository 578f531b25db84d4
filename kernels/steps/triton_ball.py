"""The moves in L2 and L1 as a Triton kernel, after eager_ball.py. A program has one command's row.
`step_kernel` has run first, and left an ascent's point, gradient and direction in their planes."""

import triton
import triton.language as tl
from triton.language import tensor

from robfast.kernels.steps import eager_ball
from robfast.kernels.steps import triton_layout as layout
from robfast.kernels.steps.triton_kernel import coordinates, feasible, has, noise, real
from robfast.kernels.steps.triton_threshold import (
    BLOCK,
    L1_BALL,
    L2_BALL,
    LARGEST,
    LARGEST_PULL,
    LEAST_PEAK,
    SCRATCH_ROWS,
    fit,
    norm_of,
    norms_of,
    rise,
)

INSIDE = tl.constexpr(eager_ball.INSIDE)
# A command makes up to five projections, in this order. One loop holds them, to compile just one.
MOVE, INERTIA, SHRINK, NOISE, PROBE, PHASES = map(tl.constexpr, range(6))


@triton.jit
def is_l2(command: tensor) -> tensor:
    return tl.load(command + layout.FIELD_NORM) == layout.NORM_L2


@triton.jit
def is_l1(command: tensor) -> tensor:
    return tl.load(command + layout.FIELD_NORM) == layout.NORM_L1


@triton.jit
def length_of(command: tensor, row: tensor, LENGTH: tl.constexpr) -> tensor:
    tl.debug_barrier()
    return tl.maximum(norm_of(row, tl.load(command + layout.FIELD_NORM), LENGTH), 1e-12)


@triton.jit
def support_of(x: tensor, clean: tensor, LENGTH: tl.constexpr) -> tensor:
    count = tl.zeros([BLOCK], tl.int32)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        moved = tl.load(x + at, at < LENGTH, 0.0) != tl.load(clean + at, at < LENGTH, 0.0)
        count += moved.to(tl.int32)
    return tl.sum(count).to(tl.float32)


@triton.jit
def shaped_noise(command: tensor, seed: tensor, at: tensor, LENGTH: tl.constexpr) -> tensor:
    u = noise(command, seed, at)
    cube = u * u * u
    return tl.where(is_l2(command), (3 / LENGTH) ** 0.5 * u, cube * cube * cube)


@triton.jit
def stride_from(
    command: tensor, x: tensor, clean: tensor, s: tensor, work: tensor, LENGTH: tl.constexpr
) -> None:
    """Leaves an ascent's change in the first row of `work`."""
    sparse, shares = has(command, layout.FLAG_SPARSE) & is_l1(command), work + LENGTH
    peak = tl.minimum(tl.maximum(norms_of(s, LENGTH)[0], LEAST_PEAK), LARGEST_PULL)
    scale = tl.where(sparse, 1.0, tl.div_rn(1.0, peak))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        pull = tl.minimum(
            tl.maximum(tl.load(s + at, at < LENGTH, 0.0), -LARGEST_PULL), LARGEST_PULL
        )
        tl.store(work + at, scale * pull, at < LENGTH)
        tl.store(shares + at, 1.0, at < LENGTH)
    tl.debug_barrier()
    size = real(command, layout.FIELD_SIZE)
    if sparse:
        own = tl.maximum(tl.ceil(tl.div_rn(support_of(x, clean, LENGTH), 1.5)), 1.0)
        count = tl.load(command + layout.FIELD_SUPPORT).to(tl.float32)
        fit(tl.full([], LARGEST, tl.int32), work, shares, tl.where(count > 0, count, own), LENGTH)
        size = tl.div_rn(size, length_of(command, shares, LENGTH))
    elif is_l2(command):
        size = tl.div_rn(size, length_of(command, work, LENGTH))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        live = at < LENGTH
        pull, share = tl.load(work + at, live, 0.0), tl.load(shares + at, live, 0.0)
        pull = tl.where(sparse, tl.where(pull > 0, share, -share), pull)
        change = tl.load(x + at, live, 0.0) - tl.load(clean + at, live, 0.0)
        tl.store(work + at, change + size * pull, live)


@triton.jit
def falloff(command: tensor, ring: tensor) -> tensor:
    r = ring.to(tl.float32) + 0.6
    return tl.div_rn(1.0, tl.where(is_l2(command), r, r * r * r))


@triton.jit
def lobes(command: tensor, y: tensor, x: tensor, height: tensor, width: tensor) -> tensor:
    turned = has(command, layout.FLAG_TURN)
    y, x = tl.where(turned, x, y), tl.where(turned, y, x)
    height, width = tl.where(turned, width, height), tl.where(turned, height, width)
    is_upper = y < height // 2
    high = tl.where(is_upper, height // 2, height - height // 2)
    down = tl.where(is_upper, y, y - height // 2)
    ring = tl.maximum(tl.abs(down - high // 2), tl.abs(x - width // 2))
    value = falloff(command, ring) - falloff(command, tl.maximum(high, width) // 2 + 1)
    return tl.where(is_upper, value, -value)


@triton.jit
def tiles(command: tensor, seed: tensor, work: tensor, LENGTH: tl.constexpr) -> None:
    height, width = tl.load(command + layout.FIELD_HEIGHT), tl.load(command + layout.FIELD_WIDTH)
    side = tl.maximum(tl.maximum(height, width) // 5, 1)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        _, y, x = coordinates(command, at)
        sign = tl.where(noise(command, seed, at - y % side * width - x % side) < 0, -1.0, 1.0)
        tl.store(work + at, sign * lobes(command, y % side, x % side, side, side), at < LENGTH)
    size = real(command, layout.FIELD_EPS) * tl.where(is_l2(command), 1.0, 4.0)
    scale = tl.div_rn(size, length_of(command, work, LENGTH))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(work + at, scale * tl.load(work + at, at < LENGTH, 0.0), at < LENGTH)


@triton.jit
def propose_square(
    command: tensor,
    seed: tensor,
    point: tensor,
    probe: tensor,
    clean: tensor,
    work: tensor,
    LENGTH: tl.constexpr,
) -> None:
    top, left = tl.load(command + layout.FIELD_TOP), tl.load(command + layout.FIELD_LEFT)
    height = tl.load(command + layout.FIELD_BOTTOM) - top
    width = tl.load(command + layout.FIELD_RIGHT) - left
    emptied_top = tl.load(command + layout.FIELD_EMPTIED_TOP)
    emptied_left = tl.load(command + layout.FIELD_EMPTIED_LEFT)
    pattern, old = work + LENGTH, work + 2 * LENGTH
    accepted = probe if has(command, layout.FLAG_ACCEPT) else point
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        live = at < LENGTH
        channel, y, x = coordinates(command, at)
        inside = (top <= y) & (y < top + height) & (left <= x) & (x < left + width)
        emptied = (emptied_top <= y) & (y < emptied_top + height)
        emptied &= (emptied_left <= x) & (x < emptied_left + width)
        pixel = tl.load(accepted + at, live, 0.0)
        change = pixel - tl.load(clean + at, live, 0.0)
        lobe = lobes(command, y - top, x - left, height, width)
        lobe = tl.where(noise(command, seed, channel) < 0, -lobe, lobe)
        tl.store(point + at, pixel, live)
        tl.store(pattern + at, tl.where(inside, lobe, 0.0), live)
        tl.store(old + at, tl.where(inside, change, 0.0), live)
        tl.store(work + at, tl.where(inside | emptied, 0.0, change), live)
    by_pattern = tl.div_rn(1.0, length_of(command, pattern, LENGTH))
    by_old = tl.div_rn(1.0, length_of(command, old, LENGTH))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        mixed = by_pattern * tl.load(pattern + at, at < LENGTH, 0.0)
        tl.store(pattern + at, mixed + by_old * tl.load(old + at, at < LENGTH, 0.0), at < LENGTH)
    eps, rest = real(command, layout.FIELD_EPS), length_of(command, work, LENGTH)
    area = tl.load(command + layout.FIELD_HEIGHT) * tl.load(command + layout.FIELD_WIDTH)
    spare = tl.maximum(eps - rest, 0.0)
    spare = tl.where(is_l2(command), tl.sqrt_rn(spare * (eps + rest)), spare * (LENGTH // area))
    scale = tl.div_rn(spare, length_of(command, pattern, LENGTH))
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        mixed = scale * tl.load(pattern + at, at < LENGTH, 0.0)
        tl.store(work + at, tl.load(work + at, at < LENGTH, 0.0) + mixed, at < LENGTH)


@triton.jit
def project(
    command: tensor, clean: tensor, work: tensor, radius: tensor, to: tensor, LENGTH: tl.constexpr
) -> None:
    """Projects the change in the first row of `work`."""
    low, high = real(command, layout.FIELD_LOW), real(command, layout.FIELD_HIGH)
    tl.debug_barrier()
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        x0, change = tl.load(clean + at, at < LENGTH, 0.0), tl.load(work + at, at < LENGTH, 0.0)
        tl.store(work + LENGTH + at, tl.where(change > 0, high - x0, x0 - low), at < LENGTH)
    tl.debug_barrier()
    radius *= INSIDE
    budget = tl.where(is_l2(command), radius * radius, radius)
    fit(tl.where(is_l2(command), L2_BALL, L1_BALL), work, work + LENGTH, budget, LENGTH)
    for first in range(0, LENGTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        size = tl.load(work + LENGTH + at, at < LENGTH, 0.0)
        down, up = feasible(command, tl.load(clean + at, at < LENGTH, 0.0), size)
        tl.store(to + at, tl.where(tl.load(work + at, at < LENGTH, 0.0) > 0, up, down), at < LENGTH)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["seed", "slots"])
def ball_kernel(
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
    move = tl.load(command + layout.FIELD_MOVE)
    if ~(is_l2(command) | is_l1(command)) | (move >= layout.MOVE_LINEARISE):
        return
    slot = state + tl.load(command + layout.FIELD_SLOT).to(tl.int64) * LENGTH
    clean = state + tl.load(command + layout.FIELD_SEAT).to(tl.int64) * LENGTH
    point, probe = slot + layout.PLANE_POINT * stride, slot + layout.PLANE_PROBE * stride
    trail, g = slot + layout.PLANE_TRAIL * stride, slot + layout.PLANE_GRADIENT * stride
    sample_slots = tl.load(command + layout.FIELD_SEATS).to(tl.int64)
    apart = tl.where(sample_slots > 0, sample_slots * LENGTH, stride)
    origin = clean + layout.PLANE_SHELF * stride + tl.load(command + layout.FIELD_ORIGIN) * apart
    work, out = scratch + index * SCRATCH_ROWS * LENGTH, stats + index * layout.COLUMNS
    ascends, squares = move == layout.MOVE_ASCEND, move == layout.MOVE_SQUARE
    # An ascent keeps its old point until the end.
    new = work + 2 * LENGTH if ascends else point
    eps, radius = real(command, layout.FIELD_EPS), real(command, layout.FIELD_RADIUS)
    inertia, shrink = real(command, layout.FIELD_INERTIA), real(command, layout.FIELD_SHRINK)
    amplitude = real(command, layout.FIELD_NOISE)
    span = real(command, layout.FIELD_HIGH) - real(command, layout.FIELD_LOW)
    is_random = (move >= layout.MOVE_BALL) & (move <= layout.MOVE_SURFACE)

    for phase in range(PHASES):
        is_due = (phase == MOVE) & (move != layout.MOVE_STAY)
        is_due |= (phase == INERTIA) & ascends & (inertia != 0)
        is_due |= (phase == SHRINK) & ascends & (amplitude != 0) & (shrink != 0)
        is_due |= (phase == NOISE) & ascends & (amplitude != 0)
        is_due |= (phase == PROBE) & has(command, layout.FLAG_PROBE) & ~squares
        if is_due:
            if (phase == MOVE) & ascends:
                stride_from(
                    command, point, clean, slot + layout.PLANE_DIRECTION * stride, work, LENGTH
                )
            elif squares:
                propose_square(command, seed, point, probe, clean, work, LENGTH)
            elif (phase == MOVE) & (move == layout.MOVE_STRIPES):
                tiles(command, seed, work, LENGTH)
            else:
                source = new
                if phase == MOVE:
                    source = origin if move == layout.MOVE_SHELF else clean
                size = tl.where(phase == NOISE, amplitude, tl.where(is_l2(command), eps, 3 * span))
                for first in range(0, LENGTH, BLOCK):
                    at = first + tl.arange(0, BLOCK)
                    pixel = tl.load(source + at, at < LENGTH, 0.0)
                    if phase == INERTIA:
                        x = tl.load(point + at, at < LENGTH, 0.0)
                        last = x - tl.load(trail + at, at < LENGTH, 0.0)
                        pixel = x + (1.0 - inertia) * (pixel - x) + inertia * last
                    change = pixel - tl.load(clean + at, at < LENGTH, 0.0)
                    if (phase == NOISE) | ((phase == MOVE) & is_random):
                        change += size * shaped_noise(command, seed, at, LENGTH)
                    tl.store(work + at, change, at < LENGTH)
            inner = tl.where(phase == SHRINK, radius - shrink, radius)
            ball = tl.where(ascends & (phase != PROBE), inner, eps)
            project(
                command, clean, work, ball, probe if squares | (phase == PROBE) else new, LENGTH
            )

    if ascends:
        tl.store(out + layout.STAT_GAIN, rise(g, new, point, LENGTH))
        if has(command, layout.FLAG_SLOPE):
            tl.store(out + layout.MEASURE_SLOPE, rise(g, new, clean, LENGTH))
        if has(command, layout.FLAG_SPARSE):
            tl.store(out + layout.MEASURE_SUPPORT, support_of(new, clean, LENGTH))
        for first in range(0, LENGTH, BLOCK):
            at = first + tl.arange(0, BLOCK)
            x, pixel = tl.load(point + at, at < LENGTH, 0.0), tl.load(new + at, at < LENGTH, 0.0)
            tl.store(trail + at, x, (at < LENGTH) & has(command, layout.FLAG_TRAIL))
            tl.store(point + at, pixel, at < LENGTH)

"""The step as a Triton kernel. A program works on one chunk of one command's row.

It rounds as eager_step.py does, given `enable_fp_fusion=False`; only the order of sums differs.
Each block is loaded whole before any of it is stored, since planes are updated in place.
"""

import triton
import triton.language as tl
from triton.language import tensor

from robfast.kernels.steps import triton_layout as layout

SUMS = tl.constexpr(8)  # what `row_sums` returns
INFINITY = tl.constexpr(float("inf"))
NUDGE = tl.constexpr(2**-24 * (1 + 2**-23))
NOISE_UNIT = tl.constexpr(2**-23)


@triton.jit
def real(command: tensor, field: tl.constexpr) -> tensor:
    return tl.load(command + field).to(tl.float32, bitcast=True)


@triton.jit
def has(command: tensor, flag: tl.constexpr) -> tensor:
    return (tl.load(command + layout.FIELD_FLAGS) & flag) != 0


@triton.jit
def is_finite(x: tensor) -> tensor:
    return tl.abs(x) < INFINITY


@triton.jit
def feasible(command: tensor, clean: tensor, radius: tensor) -> tuple[tensor, tensor]:
    low, high = clean - radius, clean + radius
    under = (clean - low > radius) | (low + radius < clean)
    over = (high - clean > radius) | (high - radius > clean)
    low += tl.where(under, tl.abs(low) * NUDGE, 0.0)
    high -= tl.where(over, tl.abs(high) * NUDGE, 0.0)
    floor, ceiling = real(command, layout.FIELD_LOW), real(command, layout.FIELD_HIGH)
    return tl.maximum(low, floor), tl.minimum(high, ceiling)


@triton.jit
def project(command: tensor, x: tensor, clean: tensor, radius: tensor) -> tensor:
    low, high = feasible(command, clean, radius)
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def noise(command: tensor, seed: tensor, at: tensor) -> tensor:
    zero = at * 0
    a, b, c, d = tl.philox(
        seed,
        at // 4,
        zero + tl.load(command + layout.FIELD_STEP),
        zero + tl.load(command + layout.FIELD_RUN),
        zero + tl.load(command + layout.FIELD_SAMPLE),
    )
    word = tl.where(at % 4 < 2, tl.where(at % 2 == 0, a, b), tl.where(at % 2 == 0, c, d))
    return (word >> 8).to(tl.float32) * NOISE_UNIT - 1.0


@triton.jit
def row_sums(
    command: tensor,
    slot: tensor,
    stride: tensor,
    gradient: tensor,
    seed: tensor,
    first: tensor,
    LENGTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tensor, ...]:
    """Over one chunk: gg, hh, gu, su, uu, gs, sh, and the largest noise."""
    move = tl.load(command + layout.FIELD_MOVE)
    zero = tl.zeros([BLOCK], tl.float32)
    gg, hh, gu, su, uu, gs, sh, peak = zero, zero, zero, zero, zero, zero, zero, zero
    if (move == layout.MOVE_ASCEND) & (tl.load(command + layout.FIELD_RULE) != layout.RULE_PLAIN):
        for offset in range(0, CHUNK, BLOCK):
            at = first + offset + tl.arange(0, BLOCK)
            g = tl.load(gradient + at, at < LENGTH, 0.0)
            h = tl.load(slot + layout.PLANE_GRADIENT * stride + at, at < LENGTH, 0.0)
            s = tl.load(slot + layout.PLANE_DIRECTION * stride + at, at < LENGTH, 0.0)
            u = h - g
            gg, hh, gu, su = gg + g * g, hh + h * h, gu + g * u, su + s * u
            uu, gs, sh = uu + u * u, gs + g * s, sh + s * h
    if move == layout.MOVE_SURFACE:
        for offset in range(0, CHUNK, BLOCK):
            at = first + offset + tl.arange(0, BLOCK)
            peak = tl.maximum(peak, tl.where(at < LENGTH, tl.abs(noise(command, seed, at)), 0.0))
    sums = tl.sum(gg), tl.sum(hh), tl.sum(gu), tl.sum(su), tl.sum(uu), tl.sum(gs), tl.sum(sh)
    return sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], tl.max(peak)


@triton.jit
def beta_of(
    command: tensor,
    gg: tensor,
    hh: tensor,
    gu: tensor,
    su: tensor,
    uu: tensor,
    gs: tensor,
    sh: tensor,
) -> tensor:
    rule = tl.load(command + layout.FIELD_RULE)
    top = tl.where((rule == layout.RULE_FR) | (rule == layout.RULE_DY), gg, -gu)
    top = tl.where(rule == layout.RULE_HZ, -(gu - 2.0 * uu * tl.div_rn(gs, su)), top)
    top = tl.where(rule == layout.RULE_DL, -(gu - gs), top)
    bottom = tl.where((rule == layout.RULE_FR) | (rule == layout.RULE_PR), hh, su)
    bottom = tl.where(rule == layout.RULE_LS, sh, bottom)
    beta = tl.where(rule == layout.RULE_MOMENTUM, 1.0, tl.div_rn(top, bottom))
    beta *= real(command, layout.FIELD_BETA_SCALE)
    used = (rule != layout.RULE_PLAIN) & (
        tl.load(command + layout.FIELD_MOVE) == layout.MOVE_ASCEND
    )
    floored = tl.maximum(beta, real(command, layout.FIELD_BETA_FLOOR))
    return tl.where(used & is_finite(beta), floored, 0.0)


@triton.jit
def ascend(
    command: tensor,
    block: tensor,
    stride: tensor,
    shelf: tensor,
    gradient: tensor,
    seed: tensor,
    at: tensor,
    live: tensor,
    clean: tensor,
    x: tensor,
    beta: tensor,
) -> tuple[tensor, tensor, tensor]:
    """The new point, and each element's gain and slope. Writes an ascent's own planes."""
    g = tl.load(gradient + at, live, 0.0)
    s = g
    if beta != 0:
        s += beta * tl.load(block + layout.PLANE_DIRECTION * stride, live, 0.0)
    s = tl.where(s == s, s, 0.0)
    if has(command, layout.FLAG_RESTORE):
        x = tl.load(shelf + at, live, 0.0)
        if not has(command, layout.FLAG_SNAPSHOT):
            g = tl.load(block + layout.PLANE_BEST_GRADIENT * stride, live, 0.0)
            s = tl.load(block + layout.PLANE_BEST_DIRECTION * stride, live, 0.0)

    size, radius = real(command, layout.FIELD_SIZE), real(command, layout.FIELD_RADIUS)
    new = project(command, x + tl.where(s > 0, size, tl.where(s < 0, -size, 0.0)), clean, radius)
    inertia = real(command, layout.FIELD_INERTIA)
    if inertia != 0:
        trail = tl.load(block + layout.PLANE_TRAIL * stride, live, 0.0)
        blend = x + (1.0 - inertia) * (new - x) + inertia * (x - trail)
        new = project(command, blend, clean, radius)
    amplitude = real(command, layout.FIELD_NOISE)
    if amplitude != 0:
        inner = project(command, new, clean, radius - real(command, layout.FIELD_SHRINK))
        new = project(command, inner + amplitude * noise(command, seed, at), clean, radius)

    if has(command, layout.FLAG_SNAPSHOT):
        tl.store(block + layout.PLANE_BEST_GRADIENT * stride, g, live)
        tl.store(block + layout.PLANE_BEST_DIRECTION * stride, s, live)
    if has(command, layout.FLAG_REMEMBER):
        tl.store(block + layout.PLANE_GRADIENT * stride, g, live)
        tl.store(block + layout.PLANE_DIRECTION * stride, s, live)
    if has(command, layout.FLAG_TRAIL):
        tl.store(block + layout.PLANE_TRAIL * stride, x, live)
    return new, g * (new - x), g * (new - clean)


@triton.jit
def coordinates(command: tensor, at: tensor) -> tuple[tensor, tensor, tensor]:
    height, width = tl.load(command + layout.FIELD_HEIGHT), tl.load(command + layout.FIELD_WIDTH)
    return at // (height * width), at // width % height, at % width


@triton.jit
def extremes(command: tensor, seed: tensor, noise_index: tensor, clean: tensor) -> tensor:
    low, high = feasible(command, clean, real(command, layout.FIELD_EPS))
    return tl.where(noise(command, seed, noise_index) < 0, low, high)


@triton.jit
def propose_square(
    command: tensor, seed: tensor, at: tensor, clean: tensor, point: tensor
) -> tensor:
    channel, y, x = coordinates(command, at)
    inside = (tl.load(command + layout.FIELD_TOP) <= y) & (
        y < tl.load(command + layout.FIELD_BOTTOM)
    )
    inside &= (tl.load(command + layout.FIELD_LEFT) <= x) & (
        x < tl.load(command + layout.FIELD_RIGHT)
    )
    return tl.where(inside, extremes(command, seed, channel, clean), point)


@triton.jit
def start(
    command: tensor,
    origin: tensor,
    seed: tensor,
    at: tensor,
    live: tensor,
    clean: tensor,
    peak: tensor,
) -> tensor:
    move, eps = tl.load(command + layout.FIELD_MOVE), real(command, layout.FIELD_EPS)
    new = clean
    if move == layout.MOVE_SHELF:
        new = tl.load(origin + at, live, 0.0)
    elif move == layout.MOVE_STRIPES:
        channel, _, x = coordinates(command, at)
        new = extremes(command, seed, channel * tl.load(command + layout.FIELD_WIDTH) + x, clean)
    elif move != layout.MOVE_CLEAN:
        low, high = feasible(command, clean, eps)
        new = 0.5 * (low + high)
        if move != layout.MOVE_CENTRE:
            uniform = noise(command, seed, at)
            reach = tl.div_rn(eps, tl.maximum(peak, NOISE_UNIT))
            reach = tl.where(move == layout.MOVE_SURFACE, reach, eps)
            in_box = new + 0.5 * (high - low) * uniform
            new = tl.where(move == layout.MOVE_BOX, in_box, clean + reach * uniform)
        new = tl.minimum(tl.maximum(new, low), high)
    return new


@triton.jit(do_not_specialize=["seed", "slots"])
def step_kernel(
    state: tensor,
    gradients: tensor,
    table: tensor,
    partials: tensor,
    stats: tensor,
    seed: tl.int64,  # else its size would choose its type, and with that another binary
    slots: tensor,
    LENGTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SUMS_ONLY: tl.constexpr,
) -> None:
    """With one chunk a row, one launch does it all. With more, a SUMS_ONLY launch comes first."""
    index, chunk = tl.program_id(0), tl.program_id(1)
    command = table + index * layout.WORDS
    stride = slots.to(tl.int64) * LENGTH
    slot = state + tl.load(command + layout.FIELD_SLOT).to(tl.int64) * LENGTH
    gradient = gradients + tl.load(command + layout.FIELD_ROW).to(tl.int64) * LENGTH
    first = chunk * CHUNK
    row_partials = partials + index * SUMS * CHUNKS

    if CHUNKS == 1 or SUMS_ONLY:
        sums = row_sums(command, slot, stride, gradient, seed, first, LENGTH, CHUNK, BLOCK)
        gg, hh, gu, su, uu, gs, sh, peak = sums
        if SUMS_ONLY:
            for k in tl.static_range(SUMS):
                tl.store(row_partials + k * CHUNKS + chunk, sums[k])
    else:
        parts = row_partials + tl.arange(0, CHUNKS)
        gg, hh = tl.sum(tl.load(parts)), tl.sum(tl.load(parts + CHUNKS))
        gu, su = tl.sum(tl.load(parts + 2 * CHUNKS)), tl.sum(tl.load(parts + 3 * CHUNKS))
        uu, gs = tl.sum(tl.load(parts + 4 * CHUNKS)), tl.sum(tl.load(parts + 5 * CHUNKS))
        sh, peak = tl.sum(tl.load(parts + 6 * CHUNKS)), tl.max(tl.load(parts + 7 * CHUNKS))

    if not SUMS_ONLY:
        beta = beta_of(command, gg, hh, gu, su, uu, gs, sh)
        move, eps = tl.load(command + layout.FIELD_MOVE), real(command, layout.FIELD_EPS)
        sample_slot = state + tl.load(command + layout.FIELD_SEAT).to(tl.int64) * LENGTH
        sample_slots = tl.load(command + layout.FIELD_SEATS).to(tl.int64)
        apart = tl.where(sample_slots > 0, sample_slots * LENGTH, stride)
        first_shelf = sample_slot + layout.PLANE_SHELF * stride
        shelf = first_shelf + tl.load(command + layout.FIELD_SHELF) * apart
        origin = first_shelf + tl.load(command + layout.FIELD_ORIGIN) * apart
        from_probe = has(command, layout.FLAG_FROM_PROBE)
        accept = has(command, layout.FLAG_ACCEPT)
        gain, slope = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for offset in range(0, CHUNK, BLOCK):
            at = first + offset + tl.arange(0, BLOCK)
            block, live = slot + at, at < LENGTH
            clean = tl.load(sample_slot + layout.PLANE_CLEAN * stride + at, live, 0.0)
            point = tl.load(block + layout.PLANE_POINT * stride, live, 0.0)
            probe = tl.load(block + layout.PLANE_PROBE * stride, live & (from_probe | accept), 0.0)
            judged = tl.where(from_probe, probe, point)
            if move == layout.MOVE_ASCEND:
                point, gained, sloped = ascend(
                    command, block, stride, shelf, gradient, seed, at, live, clean, point, beta
                )
                gain += tl.where(live, gained, 0.0)
                slope += tl.where(live & has(command, layout.FLAG_SLOPE), sloped, 0.0)
            elif move == layout.MOVE_SQUARE:
                point = tl.where(accept, probe, point)
            elif move != layout.MOVE_STAY:
                point = start(command, origin, seed, at, live, clean, peak)
            keep, save = has(command, layout.FLAG_KEEP), has(command, layout.FLAG_SAVE)
            tl.store(block + layout.PLANE_FOUND * stride, judged, live & keep)
            tl.store(shelf + at, judged, live & save)
            tl.store(block + layout.PLANE_POINT * stride, point, live & (move != layout.MOVE_STAY))
            if move == layout.MOVE_SQUARE:
                proposal = propose_square(command, seed, at, clean, point)
                tl.store(block + layout.PLANE_PROBE * stride, proposal, live)
            elif has(command, layout.FLAG_PROBE):
                clipped = project(command, point, clean, eps)
                tl.store(block + layout.PLANE_PROBE * stride, clipped, live)

        # Chunks' stats are added up by the caller, so only the first reports the row's own.
        cosine = tl.div_rn(gg + gu, tl.sqrt_rn(gg) * tl.sqrt_rn(hh))
        out = stats + (index * CHUNKS + chunk) * layout.COLUMNS
        tl.store(out + layout.STAT_BETA, tl.where(chunk == 0, beta, 0.0))
        tl.store(out + layout.STAT_COSINE, tl.where((chunk == 0) & is_finite(cosine), cosine, 0.0))
        tl.store(out + layout.STAT_GAIN, tl.sum(gain))
        tl.store(out + layout.MEASURE_SLOPE, tl.sum(slope))
        tl.store(out + layout.MEASURE_SUPPORT, 0.0)
        tl.store(out + layout.MEASURE_LENGTH, 0.0)

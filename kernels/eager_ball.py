"""The moves in L2 and L1. Each makes a change from the clean image, and projects it. All the rows
that a function is given have one norm."""

import torch
from torch import Tensor

from robfast._core import Flag, Move, Norm, Plane
from robfast.kernels.eager_rows import Rows, coordinates
from robfast.kernels.eager_threshold import (
    L1_BALL,
    L2_BALL,
    LARGEST,
    LARGEST_PULL,
    LEAST_PEAK,
    fit,
    peak_of,
    total,
)

INSIDE = 1 - 2**-18  # the ball is this much smaller, which is more than a sum can err


def is_l2(rows: Rows) -> bool:
    return bool(rows.commands["norm"][0] == Norm.L2)


def mass(rows: Rows, x: Tensor) -> Tensor:
    """What adds up over pixels."""
    return x * x if is_l2(rows) else x.abs()


def length_of(rows: Rows, masses: Tensor) -> Tensor:
    return (masses.sqrt() if is_l2(rows) else masses).float().clamp(min=1e-12)


def norm_of(rows: Rows, x: Tensor) -> Tensor:
    return length_of(rows, total(mass(rows, x)))


def project(rows: Rows, change: Tensor, radius: Tensor) -> Tensor:
    """The nearest point to clean + change in the ball and the pixel range."""
    room, budget = rows.room(rows.read(Plane.CLEAN), change), mass(rows, INSIDE * radius)
    low, high = rows.feasible(fit(L2_BALL if is_l2(rows) else L1_BALL, change, room, budget))
    return rows.clip(torch.where(change > 0, high, low))


def noise(rows: Rows, size: Tensor) -> Tensor:
    """In L2, of about this length. In L1, a few pixels get up to this much, most next to none."""
    uniform = rows.noise()
    if is_l2(rows):
        return size * float((3 / uniform.shape[1]) ** 0.5) * uniform
    cube = uniform * uniform * uniform
    return size * (cube * cube * cube)


def unit_move(rows: Rows, x: Tensor, s: Tensor) -> Tensor:
    s = s.clamp(-LARGEST_PULL, LARGEST_PULL)
    move = s * peak_of(s).clamp(min=LEAST_PEAK).reciprocal()
    if is_l2(rows):
        return move / norm_of(rows, move)
    for part, at in rows.having(Flag.SPARSE):
        own = ((x[at] != part.read(Plane.CLEAN)).sum(1, keepdim=True) / 1.5).ceil().clamp(min=1)
        count = own.where(part.field("support") == 0, part.field("support"))
        chosen = fit(LARGEST, s[at], torch.ones_like(s[at]), count)
        move[at] = chosen.copysign(s[at]) / norm_of(rows, chosen)
    return move


def stride(rows: Rows, x: Tensor, s: Tensor) -> Tensor:
    clean, radius = rows.read(Plane.CLEAN), rows.field("radius")
    new = project(rows, x - clean + rows.field("size") * unit_move(rows, x, s), radius)
    for part, at in rows.groups(rows.commands["inertia"] != 0):
        inertia, trail = part.field("inertia"), part.read(Plane.TRAIL)
        blend = x[at] + (1 - inertia) * (new[at] - x[at]) + inertia * (x[at] - trail)
        new[at] = project(part, blend - clean[at], radius[at])
    is_noisy = rows.commands["noise"] != 0
    for part, at in rows.groups(is_noisy & (rows.commands["shrink"] != 0)):
        new[at] = project(part, new[at] - clean[at], radius[at] - part.field("shrink"))
    for part, at in rows.groups(is_noisy):
        new[at] = project(part, new[at] - clean[at] + noise(part, part.field("noise")), radius[at])
    return new


def lobes(rows: Rows, y: Tensor, x: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Square's pattern in a window: two lobes of opposite sign, each peaked in its middle."""

    def falloff(ring: Tensor) -> Tensor:
        return (ring + 0.6) ** (-1 if is_l2(rows) else -3)

    turned = rows.field("flags") & int(Flag.TURN) != 0
    y, x = x.where(turned, y), y.where(turned, x)
    height, width = width.where(turned, height), height.where(turned, width)
    is_upper = y < height // 2
    high, down = (height + ~is_upper) // 2, y - height // 2 * ~is_upper
    ring = (down - high // 2).abs().maximum((x - width // 2).abs())
    value = falloff(ring) - falloff(high.maximum(width) // 2 + 1)
    return value.where(is_upper, -value)


def signs(rows: Rows, noise_index: Tensor) -> Tensor:
    return torch.where(rows.noise().gather(1, noise_index) < 0, -1.0, 1.0)


def tiles(rows: Rows) -> Tensor:
    (channel, y, x), height, width = coordinates(rows), rows.field("height"), rows.field("width")
    side = (height.maximum(width) // 5).clamp(min=1)
    corner = (channel * height + y - y % side) * width + x - x % side
    pattern = lobes(rows, y % side, x % side, side, side) * signs(rows, corner)
    return pattern * (rows.field("eps") * (1 if is_l2(rows) else 4) / norm_of(rows, pattern))


def propose_square(rows: Rows) -> Tensor:
    """The window gets the pattern, with the mass of both windows and the unspent budget."""
    (channel, y, x), eps = coordinates(rows), rows.field("eps")
    top, left = rows.field("top"), rows.field("left")
    height, width = rows.field("bottom") - top, rows.field("right") - left

    def window(top: Tensor, left: Tensor) -> Tensor:
        return (top <= y) & (y < top + height) & (left <= x) & (x < left + width)

    inside, change = window(top, left), rows.read(Plane.POINT) - rows.read(Plane.CLEAN)
    pattern = (lobes(rows, y - top, x - left, height, width) * signs(rows, channel)) * inside
    mixed = pattern / norm_of(rows, pattern) + change * inside / norm_of(rows, change * inside)
    rest = change * ~(inside | window(rows.field("emptied_top"), rows.field("emptied_left")))
    spare = length_of(rows, (mass(rows, eps) - total(mass(rows, rest))).clamp(min=0))
    boost = 1 if is_l2(rows) else channel[:, -1:] + 1  # the projection then makes it sparser
    return project(rows, rest + mixed * (spare * boost / norm_of(rows, mixed)), eps)


def start(rows: Rows, move: Move) -> Tensor:
    clean, eps = rows.read(Plane.CLEAN), rows.field("eps")
    if move in (Move.CLEAN, Move.CENTRE):
        return clean
    if move == Move.SHELF:
        return project(rows, rows.read(rows.shelf("origin")) - clean, eps)
    if move == Move.STRIPES:
        return project(rows, tiles(rows), eps)
    span = rows.field("high") - rows.field("low")
    return project(rows, noise(rows, eps if is_l2(rows) else 3 * span), eps)

"""The step in plain PyTorch: the reference for the other back ends, and the fallback."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from robfast._core import Flag, Measure, Move, Norm, Plane, Rule, Stat
from robfast.kernels import eager_ball, eager_boundary
from robfast.kernels.eager_rows import Rows, coordinates, dot
from robfast.kernels.table import COLUMNS, Commands, column

# g is the gradient, h the last gradient, s the last direction, and u = h − g.
BETA: dict[Rule, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    Rule.MOMENTUM: lambda g, h, s, u: torch.ones_like(g[:, :1]),
    Rule.HS: lambda g, h, s, u: -dot(g, u) / dot(s, u),
    Rule.FR: lambda g, h, s, u: dot(g, g) / dot(h, h),
    Rule.PR: lambda g, h, s, u: -dot(g, u) / dot(h, h),
    Rule.DY: lambda g, h, s, u: dot(g, g) / dot(s, u),
    Rule.HZ: lambda g, h, s, u: -(dot(g, u) - 2 * dot(u, u) * (dot(g, s) / dot(s, u))) / dot(s, u),
    Rule.DL: lambda g, h, s, u: -(dot(g, u) - dot(g, s)) / dot(s, u),
    Rule.LS: lambda g, h, s, u: -dot(g, u) / dot(s, h),
}


def direction(rows: Rows, g: Tensor, stats: Tensor) -> Tensor:
    s = g.clone()
    for rule, formula in BETA.items():
        for part, at in rows.groups(rows.commands["rule"] == rule):
            now, h, last = g[at], part.read(Plane.GRADIENT), part.read(Plane.DIRECTION)
            beta = formula(now, h, last, h - now) * part.field("beta_scale")
            beta = torch.where(beta.isfinite(), beta.clamp(min=part.field("beta_floor")), 0)
            s[at] = torch.where(beta == 0, now, now + beta * last)
            cosine = dot(now, h) / (dot(now, now).sqrt() * dot(h, h).sqrt())
            stats[at, Stat.BETA] = beta[:, 0]
            stats[at, Stat.COSINE] = cosine[:, 0].nan_to_num(0, 0, 0)
    return s.nan_to_num_(0, torch.inf, -torch.inf)


def sign_step(rows: Rows, x: Tensor, s: Tensor) -> Tensor:
    low, high = rows.feasible(rows.field("radius"))
    new = (x + rows.field("size") * s.sign()).clamp_(low, high)
    for part, at in rows.groups(rows.commands["inertia"] != 0):
        inertia, trail = part.field("inertia"), part.read(Plane.TRAIL)
        blend = x[at] + (1 - inertia) * (new[at] - x[at]) + inertia * (x[at] - trail)
        new[at] = blend.clamp_(low[at], high[at])
    for part, at in rows.groups(rows.commands["noise"] != 0):
        inner = new[at].clamp(*part.feasible(part.field("radius") - part.field("shrink")))
        new[at] = (inner + part.field("noise") * part.noise()).clamp_(low[at], high[at])
    return new


def ascend(rows: Rows, gradient: Tensor, norm: Norm) -> Tensor:
    stats = gradient.new_zeros(len(rows.commands), COLUMNS)
    x, g = rows.read(Plane.POINT), gradient.index_select(0, rows.field("row")[:, 0])
    s = direction(rows, g, stats)
    for part, at in rows.having(Flag.SNAPSHOT):
        part.write(Plane.BEST_GRADIENT, g[at])
        part.write(Plane.BEST_DIRECTION, s[at])
    for part, at in rows.having(Flag.RESTORE):
        x[at] = part.read(part.shelf("shelf"))
        g[at], s[at] = part.read(Plane.BEST_GRADIENT), part.read(Plane.BEST_DIRECTION)
    for part, at in rows.groups(
        (rows.commands["flags"] & Flag.REMEMBER != 0) | (norm != Norm.LINF)
    ):
        part.write(Plane.GRADIENT, g[at])
        part.write(Plane.DIRECTION, s[at])

    new = sign_step(rows, x, s) if norm == Norm.LINF else eager_ball.stride(rows, x, s)
    stats[:, Stat.GAIN] = dot(g, new - x)[:, 0]
    for part, at in rows.having(Flag.SLOPE):
        stats[at, column(Measure.SLOPE)] = dot(g[at], new[at] - part.read(Plane.CLEAN))[:, 0]
    for part, at in rows.having(Flag.SPARSE) if norm != Norm.LINF else ():
        stats[at, column(Measure.SUPPORT)] = (new[at] != part.read(Plane.CLEAN)).float().sum(1)
    for part, at in rows.having(Flag.TRAIL):
        part.write(Plane.TRAIL, x[at])
    rows.write(Plane.POINT, new)
    return stats


def extremes(rows: Rows, noise_index: Tensor) -> Tensor:
    """For each element, the end of its feasible range that the sign of its noise picks."""
    return torch.where(rows.noise().gather(1, noise_index) < 0, *rows.feasible(rows.field("eps")))


def propose_square(rows: Rows) -> Tensor:
    channel, y, x = coordinates(rows)
    top, bottom, left, right = map(rows.field, ("top", "bottom", "left", "right"))
    inside = (top <= y) & (y < bottom) & (left <= x) & (x < right)
    return torch.where(inside, extremes(rows, channel), rows.read(Plane.POINT))


def start(rows: Rows, move: Move) -> Tensor:
    if move == Move.CLEAN:
        return rows.read(Plane.CLEAN)
    if move == Move.SHELF:
        return rows.read(rows.shelf("origin"))
    if move == Move.STRIPES:
        channel, _, x = coordinates(rows)
        return extremes(rows, channel * rows.field("width") + x)
    eps = rows.field("eps")
    low, high = rows.feasible(eps)
    if move == Move.CENTRE:
        return (0.5 * (low + high)).clamp_(low, high)
    noise = rows.noise()
    if move == Move.BOX:
        return (0.5 * (low + high) + 0.5 * (high - low) * noise).clamp_(low, high)
    if move == Move.SURFACE:
        eps = eps / noise.abs().amax(1, keepdim=True).clamp(min=2**-23)
    return (rows.read(Plane.CLEAN) + eps * noise).clamp_(low, high)


def carry_out(rows: Rows, gradient: Tensor, move: Move, norm: Norm) -> Tensor | float:
    """Returns the stats."""
    is_linf, stats = norm == Norm.LINF, None
    if move >= Move.LINEARISE:
        return eager_boundary.carry_out(rows, gradient, move, norm)
    if move == Move.SQUARE:
        for part, _ in rows.having(Flag.ACCEPT):
            part.write(Plane.POINT, part.read(Plane.PROBE))
        rows.write(Plane.PROBE, (propose_square if is_linf else eager_ball.propose_square)(rows))
        return 0
    if move == Move.ASCEND:
        stats = ascend(rows, gradient, norm)
    elif move != Move.STAY:
        rows.write(Plane.POINT, (start if is_linf else eager_ball.start)(rows, move))
    for part, _ in rows.having(Flag.PROBE):
        point, eps = part.read(Plane.POINT), part.field("eps")
        if is_linf:
            part.write(Plane.PROBE, point.clamp_(*part.feasible(eps)))
        else:
            part.write(Plane.PROBE, eager_ball.project(part, point - part.read(Plane.CLEAN), eps))
    return 0 if stats is None else stats


def step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    rows = Rows(state, commands, seed)
    stats = state.new_zeros(len(commands), COLUMNS)
    for part, _ in rows.having(Flag.KEEP):
        part.write(Plane.FOUND, part.judged())
    for part, _ in rows.having(Flag.SAVE):
        part.write(part.shelf("shelf"), part.judged())
    for move, norm in np.unique(commands[["move", "norm"]]).tolist():
        for part, at in rows.groups((commands["move"] == move) & (commands["norm"] == norm)):
            stats[at] = carry_out(part, gradient, Move(move), Norm(norm))
    return stats

"""The step in plain PyTorch: the reference for the other back ends, and the fallback."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from robfast._core import Flag, Measure, Move, Norm, Plane, Rule, Stat
from robfast.core.errors import InputError
from robfast.kernels.steps import eager_boundary
from robfast.kernels.steps.eager_ball import L1Moves, L2Moves
from robfast.kernels.steps.eager_moves import LinfMoves, Moves
from robfast.kernels.steps.eager_rows import Rows, dot
from robfast.kernels.table import COLUMNS, Commands, column

MOVES: dict[Norm, Moves] = {Norm.LINF: LinfMoves(), Norm.L2: L2Moves(), Norm.L1: L1Moves()}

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


def ascend(rows: Rows, gradient: Tensor, moves: Moves) -> Tensor:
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
        (rows.commands["flags"] & Flag.REMEMBER != 0) | moves.always_remembers
    ):
        part.write(Plane.GRADIENT, g[at])
        part.write(Plane.DIRECTION, s[at])

    new = moves.ascend(rows, x, s)
    stats[:, Stat.GAIN] = dot(g, new - x)[:, 0]
    for part, at in rows.having(Flag.SLOPE):
        stats[at, column(Measure.SLOPE)] = dot(g[at], new[at] - part.read(Plane.CLEAN))[:, 0]
    for part, at in rows.having(Flag.SPARSE) if moves.measures_support else ():
        stats[at, column(Measure.SUPPORT)] = (new[at] != part.read(Plane.CLEAN)).float().sum(1)
    for part, at in rows.having(Flag.TRAIL):
        part.write(Plane.TRAIL, x[at])
    rows.write(Plane.POINT, new)
    return stats


def carry_out(rows: Rows, gradient: Tensor, move: Move, moves: Moves) -> Tensor | float:
    """Any move but FAB's. Returns the stats."""
    stats = None
    if move == Move.SQUARE:
        for part, _ in rows.having(Flag.ACCEPT):
            part.write(Plane.POINT, part.read(Plane.PROBE))
        rows.write(Plane.PROBE, moves.propose_square(rows))
        return 0
    if move == Move.ASCEND:
        stats = ascend(rows, gradient, moves)
    elif move != Move.STAY:
        rows.write(Plane.POINT, moves.start(rows, move))
    for part, _ in rows.having(Flag.PROBE):
        point, clean = part.read(Plane.POINT), part.read(Plane.CLEAN)
        part.write(Plane.PROBE, moves.project(part, point, clean, part.field("eps")))
    return 0 if stats is None else stats


def step(
    state: Tensor, gradient: Tensor, commands: Commands, seed: int, moves: Moves | None = None
) -> Tensor:
    """With `moves`, they take the place of each command's norm."""
    kinds = np.unique(commands[["move", "norm"]]).tolist()
    if any(norm not in MOVES for _, norm in kinds):
        raise InputError("the eager step has no such norm; use Linf, L2 or L1")
    if moves and any(move >= Move.LINEARISE for move, _ in kinds):
        raise InputError("FAB needs the norm Linf, L2 or L1; use another attack")
    rows = Rows(state, commands, seed)
    stats = state.new_zeros(len(commands), COLUMNS)
    for part, _ in rows.having(Flag.KEEP):
        part.write(Plane.FOUND, part.judged())
    for part, _ in rows.having(Flag.SAVE):
        part.write(part.shelf("shelf"), part.judged())
    for move, norm in kinds:
        for part, at in rows.groups((commands["move"] == move) & (commands["norm"] == norm)):
            if move >= Move.LINEARISE:
                stats[at] = eager_boundary.carry_out(part, gradient, Move(move), Norm(norm))
            else:
                stats[at] = carry_out(part, gradient, Move(move), moves or MOVES[norm])
    return stats

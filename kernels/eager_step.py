"""The step in plain PyTorch: the reference for the other back ends, and the fallback.

Commands are grouped on the host, so that each operation runs only on the rows that need it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Flag, Move, Plane, Rule, Stat
from robfast.kernels import philox
from robfast.kernels.table import Commands, upload

NUDGE = 2**-24 * (1 + 2**-23)  # x + |x|·NUDGE rounds to the next float32 after x


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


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


@dataclass
class Rows:
    """Some commands, and their slots' parts of the state."""

    state: Tensor
    commands: Commands
    seed: int

    def groups(self, mask: NDArray[np.bool_]) -> list[tuple[Rows, Tensor | slice]]:
        """The rows under the mask, and their places among these rows; nothing if there are none."""
        if not mask.any():
            return []
        places = slice(None) if mask.all() else self.upload(np.flatnonzero(mask))
        return [(Rows(self.state, self.commands[mask], self.seed), places)]

    def having(self, flag: Flag) -> list[tuple[Rows, Tensor | slice]]:
        return self.groups(self.commands["flags"] & int(flag) != 0)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.state.device)

    def field(self, name: str) -> Tensor:
        return self.upload(self.commands[name].copy())[:, None]

    def index(self, plane: int | NDArray[np.int64]) -> Tensor:
        """A plane from SHELF on stands for a shelf."""
        slots, shelf = np.int64(self.state.shape[1]), np.maximum(plane - np.int64(Plane.SHELF), 0)
        of_sample = (plane == Plane.CLEAN) | (plane >= Plane.SHELF)
        place = np.where(of_sample, self.commands["seat"], self.commands["slot"])
        seats = np.where(self.commands["seats"], self.commands["seats"], slots)
        return self.upload(slots * (plane - shelf) + seats * shelf + place)

    def shelf(self, field: str) -> NDArray[np.int64]:
        return np.asarray(self.commands[field] + int(Plane.SHELF), np.int64)

    def read(self, plane: int | NDArray[np.int64]) -> Tensor:
        return self.state.flatten(0, 1).index_select(0, self.index(plane))

    def write(self, plane: int | NDArray[np.int64], values: Tensor) -> None:
        self.state.flatten(0, 1).index_copy_(0, self.index(plane), values)

    def judged(self) -> Tensor:
        from_probe = self.commands["flags"] & int(Flag.FROM_PROBE)
        return self.read(np.where(from_probe, Plane.PROBE, Plane.POINT))

    def noise(self) -> Tensor:
        return self.upload(philox.noise(self.seed, self.commands, self.state.shape[2]))

    def feasible(self, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The ball's part of the pixel range, with its ends rounded towards the clean image."""
        clean = self.read(Plane.CLEAN)
        low, high = clean - radius, clean + radius
        # Of each pair of tests one is exact, whichever of pixel and radius is larger.
        low += ((clean - low > radius) | (low + radius < clean)) * low.abs().mul_(NUDGE)
        high -= ((high - clean > radius) | (high - radius > clean)) * high.abs().mul_(NUDGE)
        return low.clamp_(min=self.field("low")), high.clamp_(max=self.field("high"))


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


def ascend(rows: Rows, gradient: Tensor) -> Tensor:
    stats = gradient.new_zeros(len(rows.commands), len(Stat))
    x, g = rows.read(Plane.POINT), gradient.index_select(0, rows.field("row")[:, 0])
    s = direction(rows, g, stats)
    for part, at in rows.having(Flag.SNAPSHOT):
        part.write(Plane.BEST_GRADIENT, g[at])
        part.write(Plane.BEST_DIRECTION, s[at])
    for part, at in rows.having(Flag.RESTORE):
        x[at] = part.read(part.shelf("shelf"))
        g[at], s[at] = part.read(Plane.BEST_GRADIENT), part.read(Plane.BEST_DIRECTION)
    for part, at in rows.having(Flag.REMEMBER):
        part.write(Plane.GRADIENT, g[at])
        part.write(Plane.DIRECTION, s[at])

    low, high = rows.feasible(rows.field("radius"))
    new = (x + rows.field("size") * s.sign()).clamp_(low, high)
    for part, at in rows.groups(rows.commands["inertia"] != 0):
        inertia, trail = part.field("inertia"), part.read(Plane.TRAIL)
        blend = x[at] + (1 - inertia) * (new[at] - x[at]) + inertia * (x[at] - trail)
        new[at] = blend.clamp_(low[at], high[at])
    for part, at in rows.groups(rows.commands["noise"] != 0):
        inner = new[at].clamp(*part.feasible(part.field("radius") - part.field("shrink")))
        new[at] = (inner + part.field("noise") * part.noise()).clamp_(low[at], high[at])

    stats[:, Stat.GAIN] = dot(g, new - x)[:, 0]
    for part, at in rows.having(Flag.TRAIL):
        part.write(Plane.TRAIL, x[at])
    rows.write(Plane.POINT, new)
    return stats


def coordinates(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's channel, y and x."""
    at = torch.arange(rows.state.shape[2], device=rows.state.device)
    height, width = rows.field("height"), rows.field("width")
    return at // (height * width), at // width % height, at % width


def extremes(rows: Rows, noise_index: Tensor) -> Tensor:
    """For each element, the end of its feasible range that the sign of its noise picks."""
    return torch.where(rows.noise().gather(1, noise_index) < 0, *rows.feasible(rows.field("eps")))


def propose_square(rows: Rows) -> None:
    for part, _ in rows.having(Flag.ACCEPT):
        part.write(Plane.POINT, part.read(Plane.PROBE))
    channel, y, x = coordinates(rows)
    top, bottom, left, right = map(rows.field, ("top", "bottom", "left", "right"))
    inside = (top <= y) & (y < bottom) & (left <= x) & (x < right)
    rows.write(Plane.PROBE, torch.where(inside, extremes(rows, channel), rows.read(Plane.POINT)))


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


def step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    rows = Rows(state, commands, seed)
    stats = state.new_zeros(len(commands), len(Stat))
    for part, _ in rows.having(Flag.KEEP):
        part.write(Plane.FOUND, part.judged())
    for part, _ in rows.having(Flag.SAVE):
        part.write(part.shelf("shelf"), part.judged())
    for move in map(Move, np.unique(commands["move"]).tolist()):
        for part, at in rows.groups(commands["move"] == move):
            if move == Move.ASCEND:
                stats[at] = ascend(part, gradient)
            elif move == Move.SQUARE:
                propose_square(part)
            elif move != Move.STAY:
                part.write(Plane.POINT, start(part, move))
    for part, _ in rows.groups(
        (commands["flags"] & Flag.PROBE != 0) & (commands["move"] != Move.SQUARE)
    ):
        part.write(Plane.PROBE, part.read(Plane.POINT).clamp_(*part.feasible(part.field("eps"))))
    return stats

"""Writes a row about every pass of a search. docs/studies.md has the columns."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Flag, Move, Plane, Scheduler, Stat
from robfast.engine.diversity import RecentPoints
from robfast.engine.pool import Pool
from robfast.kernels.table import COMMAND, Commands

MOVE_FIELDS = "size", "radius", "beta", "moved", "cut"
ROW = np.dtype(
    [(name, np.int32) for name in ("sample", "run", "step", "rival")]
    + [("probe", np.bool_)]
    + [(name, np.float32) for name in ("loss", "best_loss", "margin", "diversity", *MOVE_FIELDS)]
)
Trace: TypeAlias = NDArray[Any]  # one ROW each
FAR = 1e30  # the kernels want finite bounds


def in_order(parts: list[Trace]) -> Trace:
    """By sample and run. A run's rows came in order."""
    rows = np.concatenate([np.empty(0, ROW), *parts])
    return rows[np.lexsort((rows["run"], rows["sample"]))]


class Seen(NamedTuple):
    """An engine step's batch, and what the model made of it."""

    rows: NDArray[np.int64]  # of the pool's points
    labels: NDArray[np.int64]
    logits: NDArray[np.float32]
    losses: NDArray[np.float32]


class Tracer:
    """Takes the pool's steps in the engine's place, and looks before and after."""

    def __init__(self, pool: Pool) -> None:
        _, slots, length = pool.state.shape
        self.pool, self.parts = pool, list[Trace]()
        self.recent = RecentPoints(slots, length, pool.device)
        self.steps = np.zeros(slots, np.int32)

    def start(self, words: NDArray[np.int32]) -> None:
        slots = words.view(COMMAND)[:, 0]["slot"].tolist()
        self.recent.counts[slots] = self.steps[slots] = 0

    def step(
        self, scheduler: Scheduler, seen: Seen, words: NDArray[np.int32], gradient: Tensor | None
    ) -> Tensor:
        commands, (places, labels, logits, losses) = words.view(COMMAND)[:, 0], seen
        rows, slots, each = np.zeros(len(words), ROW), commands["slot"], np.arange(len(words))
        rows["sample"], rows["run"], rows["loss"] = commands["sample"], commands["run"], losses
        rows["step"], rows["probe"] = self.steps[slots], commands["flags"] & Flag.FROM_PROBE
        rows["best_loss"] = list(map(scheduler.best_loss, slots.tolist()))
        self.steps[slots] += commands["move"] != Move.STAY

        wrong = logits.copy()
        wrong[each, labels] = -np.inf
        rows["rival"] = wrong.argmax(1)
        with np.errstate(invalid="ignore"):  # the model's output may be infinite
            rows["margin"] = logits[each, labels] - wrong.max(1)

        points = self.pool.points[places.tolist()].flatten(1)
        low, high = self.box(commands, "eps")
        rows["diversity"] = self.recent.add(
            torch.tensor(slots, device="cpu"), points, (high - low).norm(dim=1)
        )

        cut = np.nan if gradient is None else self.cut(commands, gradient)
        stats = self.pool.step(words, gradient)
        moved = (self.pool.state[Plane.POINT, slots.tolist()] - points).norm(dim=1).cpu()
        found = commands["size"], commands["radius"], stats[:, Stat.BETA].cpu(), moved, cut
        for name, values in zip(MOVE_FIELDS, found, strict=True):
            rows[name] = np.where(commands["move"] == Move.ASCEND, np.asarray(values), np.nan)
        self.parts.append(rows)
        return stats

    def box(self, commands: Commands, radius_field: str) -> tuple[Tensor, Tensor]:
        clean = self.pool.state[Plane.CLEAN, commands["seat"].tolist()]
        radius, low, high = (
            torch.tensor(commands[name], device=clean.device)[:, None]
            for name in (radius_field, "low", "high")
        )
        return (clean - radius).maximum(low), (clean + radius).minimum(high)

    def cut(self, commands: Commands, gradient: Tensor) -> Tensor:
        """How far projection takes the sign step back. The kernel never stores the point before
        projection, so the step is taken once more, on a copy and without bounds."""
        state, shelf = self.pool.state, commands["shelf"] * commands["seats"] + commands["seat"]
        copy = state[: Plane.SHELF + 1, commands["slot"].tolist()].contiguous()
        copy[Plane.CLEAN] = state[Plane.CLEAN, commands["seat"].tolist()]
        copy[Plane.SHELF] = state[Plane.SHELF :].flatten(0, 1)[shelf.tolist()]
        free = commands.copy()
        free["slot"] = free["seat"] = np.arange(len(free))
        free["shelf"] = free["origin"] = free["seats"] = 0
        free["radius"], free["low"], free["high"] = FAR, -FAR, FAR
        free["inertia"] = free["noise"] = 0
        self.pool.ball.step(copy, gradient.flatten(1).contiguous(), free, self.pool.seed)
        unclipped = copy[Plane.POINT]
        outside = unclipped - unclipped.clamp(*self.box(commands, "radius"))
        return outside.square().sum(1).sqrt().cpu()

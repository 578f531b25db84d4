"""Writes a row about every pass of a search. docs/formats.md has the columns."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Flag, Move, Plane, Scheduler, Stat
from robfast.engine.diversity import RecentPoints
from robfast.engine.pool import Pool
from robfast.kernels.table import COMMAND, Commands

MOVE_FIELDS = ("size", "radius", "beta", "moved", "cut")  # NaN unless the step is an ascent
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


def rivals_and_margins(
    logits: NDArray[np.float32], labels: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each row's highest wrong class, and the label's lead over it."""
    rows = np.arange(len(logits))
    wrong_logits = logits.copy()
    wrong_logits[rows, labels] = -np.inf
    with np.errstate(invalid="ignore"):  # the model's output may be infinite
        margins = logits[rows, labels] - wrong_logits.max(1)
    return wrong_logits.argmax(1), margins


class Tracer:
    """Takes the pool's steps in the engine's place, and looks before and after."""

    def __init__(self, pool: Pool) -> None:
        _, slots, length = pool.state.shape
        self.pool = pool
        self.parts: list[Trace] = []
        self.recent = RecentPoints(slots, length, pool.device)
        self.steps = np.zeros(slots, np.int32)

    def start(self, words: NDArray[np.int32]) -> None:
        slots = words.view(COMMAND)[:, 0]["slot"].tolist()
        self.recent.counts[slots] = 0
        self.steps[slots] = 0

    def step(
        self, scheduler: Scheduler, seen: Seen, words: NDArray[np.int32], gradient: Tensor | None
    ) -> Tensor:
        commands = words.view(COMMAND)[:, 0]
        slots = commands["slot"]
        rows = np.zeros(len(commands), ROW)
        rows["sample"] = commands["sample"]
        rows["run"] = commands["run"]
        rows["step"] = self.steps[slots]
        rows["probe"] = (commands["flags"] & Flag.FROM_PROBE) != 0
        rows["loss"] = seen.losses
        rows["best_loss"] = [scheduler.best_loss(slot) for slot in slots.tolist()]
        rows["rival"], rows["margin"] = rivals_and_margins(seen.logits, seen.labels)
        self.steps[slots[commands["move"] != Move.STAY]] += 1

        points = self.pool.points[seen.rows.tolist()].flatten(1)
        low, high = self.box(commands, "eps")
        diameter = (high - low).norm(dim=1)
        rows["diversity"] = self.recent.add(torch.tensor(slots, device="cpu"), points, diameter)

        rows["size"] = commands["size"]
        rows["radius"] = commands["radius"]
        rows["cut"] = np.nan if gradient is None else self.cut(commands, gradient).numpy()
        stats = self.pool.step(words, gradient)
        new_points = self.pool.state[Plane.POINT, slots.tolist()]
        rows["beta"] = stats[:, Stat.BETA].cpu().numpy()
        rows["moved"] = (new_points - points).norm(dim=1).cpu().numpy()
        for name in MOVE_FIELDS:
            rows[name][commands["move"] != Move.ASCEND] = np.nan
        self.parts.append(rows)
        return stats

    def box(self, commands: Commands, radius_field: str) -> tuple[Tensor, Tensor]:
        """The lowest and highest values that each element may take."""
        clean = self.pool.state[Plane.CLEAN, commands["seat"].tolist()]

        def column(name: str) -> Tensor:
            return torch.tensor(commands[name], device=clean.device)[:, None]

        radius = column(radius_field)
        return (clean - radius).maximum(column("low")), (clean + radius).minimum(column("high"))

    def cut(self, commands: Commands, gradient: Tensor) -> Tensor:
        """How far projection takes the sign step back. The kernel never stores the point before
        projection, so the step is taken once more, on a copy and without bounds."""
        state = self.pool.state
        shelf_rows = commands["shelf"] * commands["seats"] + commands["seat"]
        copy = state[: Plane.SHELF + 1, commands["slot"].tolist()].contiguous()
        copy[Plane.CLEAN] = state[Plane.CLEAN, commands["seat"].tolist()]
        copy[Plane.SHELF] = state[Plane.SHELF :].flatten(0, 1)[shelf_rows.tolist()]

        # In the copy, each row is its own run slot and sample slot, with one shelf.
        unbounded = commands.copy()
        unbounded["slot"] = np.arange(len(commands))
        unbounded["seat"] = np.arange(len(commands))
        for name in ("shelf", "origin", "seats", "inertia", "noise"):
            unbounded[name] = 0
        unbounded["radius"] = FAR
        unbounded["low"] = -FAR
        unbounded["high"] = FAR
        self.pool.ball.step(copy, gradient.flatten(1).contiguous(), unbounded, self.pool.seed)

        unclipped = copy[Plane.POINT]
        low, high = self.box(commands, "radius")
        outside = unclipped - unclipped.clamp(low, high)
        return outside.square().sum(1).sqrt().cpu()

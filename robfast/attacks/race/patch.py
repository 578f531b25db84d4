"""The race for a patch: successive halving over its positions, from a coarse grid to a fine one.

Untargeted runs come first. They follow whichever wrong class leads, and so miss a position that
serves only another. So the closest targets then get a race of their own.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from robfast.attacks.race.efforts import Effort
from robfast.attacks.race.targets import clean_margin
from robfast.attacks.run import (
    Move,
    Outcome,
    Plan,
    Rule,
    Run,
    Sample,
    Search,
    Step,
    judged_to_the_end,
)
from robfast.core import losses

WAVE = 64  # positions that are tried side by side
MOST_POSITIONS = 1024  # in the finest grid
SPARSE_GRID = 5  # one position in so many, a knight's move apart, is next to every position
WORTH_REFINING = 4.0  # the largest gap at which the search goes beyond its coarse grid
SETTLED_GAP = 2.0  # stands in for the gap after a success, when only a worse point is to be had
NEAR_MISS = 0.25  # a gap that is worth more runs even at the lowest effort
LONG_RUN = 40  # steps


class Position(NamedTuple):
    """Of the patch's top left pixel."""

    top: int
    left: int


class PatchRound(NamedTuple):
    """For each of the best `targets` whose gap is below `gap`, one position in every `period`
    gets two steps. Then the best `positions` get fresh runs."""

    gap: float
    targets: int
    positions: int
    steps: int
    restarts: int = 1
    period: int | None = None


ROUNDS = (
    PatchRound(gap=WORTH_REFINING, targets=3, period=SPARSE_GRID, positions=10, steps=6),
    PatchRound(gap=0.7, targets=1, period=1, positions=20, steps=6, restarts=2),
    PatchRound(gap=0.3, targets=3, period=1, positions=15, steps=6, restarts=2),
    PatchRound(gap=0.15, targets=2, positions=25, steps=8, restarts=3),
    # Within one position, too, few starts lead to the best content.
    PatchRound(gap=0.06, targets=1, positions=4, steps=12, restarts=16),
)


@cache
def patch_plan(count: int, is_targeted: bool) -> Plan:
    """`count` steps on true gradients, which did better than soft ones."""
    steps = [Step(1.05 - i / count) for i in range(count)]
    return Plan(
        judged_to_the_end(steps),
        losses.targeted_margin if is_targeted else losses.margin,
        start=Move.BALL,
        rule=Rule.MOMENTUM,
        beta_scale=0.5,
        unsquashed=True,
    )


def offsets(last: int, stride: int) -> list[int]:
    """Along one axis, from 0 to `last`, both included."""
    return [*range(0, last, stride), last]


@dataclass
class Positions:
    """Where one sample's patch can go, and one target's best loss at each position tried."""

    sample: Sample
    effort: Effort
    target: int | None = None  # or, with none, whichever wrong class leads
    best_losses: dict[Position, float] = field(default_factory=dict)
    changes: dict[Position, float] = field(default_factory=dict)  # the largest of any logit

    @property
    def side(self) -> int:
        return int(self.sample.eps)

    @property
    def finest_stride(self) -> int:
        return math.ceil(math.sqrt(math.prod(self.sample.size) / MOST_POSITIONS))

    def grid(self, stride: int) -> list[Position]:
        height, width = self.sample.size
        tops = offsets(max(height - self.side, 0), stride)
        lefts = offsets(max(width - self.side, 0), stride)
        return [Position(top, left) for top, left in product(tops, lefts)]

    def around(self, centres: Iterable[Position], stride: int) -> list[Position]:
        """The centres and their eight neighbours, where the patch fits in the image."""
        height, width = self.sample.size
        shifts = (-stride, 0, stride)
        nearby = {
            Position(centre.top + down, centre.left + across)
            for centre, down, across in product(centres, shifts, shifts)
        }
        return sorted(
            position
            for position in nearby
            if 0 <= position.top <= height - self.side and 0 <= position.left <= width - self.side
        )

    def leaders(self, count: int) -> list[Position]:
        """The best `count`, or more or fewer by the effort."""
        best_first = sorted(self.best_losses, key=self.best_losses.__getitem__, reverse=True)
        return best_first[: math.ceil(count * self.effort.length)]

    def most_sensitive(self, count: int) -> list[Position]:
        """Where the logits moved most. They suit any target, whereas the leaders suit one."""
        return sorted(self.changes, key=self.changes.__getitem__, reverse=True)[:count]

    def note(self, position: Position, outcome: Outcome) -> None:
        self.best_losses[position] = max(self.best_losses.get(position, -math.inf), outcome.loss)
        if self.target is None:
            pairs = zip(outcome.logits, self.sample.logits, strict=False)
            changes = [abs(now - clean) for now, clean in pairs if math.isfinite(now - clean)]
            self.changes[position] = max([self.changes.get(position, 0), *changes])

    @property
    def loss(self) -> float:
        return max(self.best_losses.values())

    @property
    def gap(self) -> float:
        """As a candidate's: the margin left, in units of the margin removed."""
        if self.loss >= 0:
            return SETTLED_GAP if self.sample.is_graded else 0
        scores = self.sample.scores
        margin = clean_margin(self.sample)
        if self.target is not None:
            margin = scores[self.sample.label] - scores[self.target]
        gain = margin + self.loss
        return -self.loss / gain if gain > 0 else math.inf

    def attempt(self, positions: Iterable[Position], steps: int) -> Search:
        return side_by_side([(self, position) for position in positions], steps)

    def sweep(self, period: int, steps: int) -> Search:
        """Tries one new position in every `period`, odd and even ones alike for a strided
        network. Then it tries those around the best, until no position between is skipped."""
        stride = self.finest_stride
        chosen = [
            position
            for position in self.grid(stride)
            if (position.top + 2 * position.left) // stride % period == 0
        ]
        yield from self.attempt(self.untried(chosen), steps)
        yield from self.close_in(stride, steps)

    def close_in(self, stride: int, steps: int) -> Search:
        while stride >= 1:
            yield from self.attempt(self.untried(self.around(self.leaders(6), stride)), steps)
            stride //= 2

    def untried(self, positions: Iterable[Position]) -> list[Position]:
        return [position for position in positions if position not in self.best_losses]


Trial: TypeAlias = tuple[Positions, Position]


def side_by_side(trials: Sequence[Trial], steps: int) -> Search:
    """A run for each trial, whose loss is noted in its `Positions`."""
    for first in range(0, len(trials), WAVE):
        wave = trials[first : first + WAVE]
        runs = []
        for shelf, (positions, position) in enumerate(wave):
            plan = patch_plan(steps, is_targeted=positions.target is not None)
            _, width = positions.sample.size
            place = 1 + position.top * width + position.left
            runs.append(Run(plan, positions.target or 0, shelf, place=place))
        outcomes = yield runs
        for (positions, position), outcome in zip(wave, outcomes, strict=True):
            positions.note(position, outcome)


def try_targets(by_target: Sequence[Positions], chosen: Sequence[Position], steps: int) -> Search:
    return side_by_side(list(product(by_target, chosen)), steps)


def race_targets(by_target: list[Positions], effort: Effort) -> Search:
    for round in ROUNDS:
        limit = round.gap * math.sqrt(effort.length)
        close = [positions for positions in by_target if positions.gap <= limit]
        close.sort(key=attrgetter("loss"), reverse=True)
        for positions in close[: math.ceil(round.targets * effort.length)]:
            if round.period:
                yield from positions.sweep(round.period, steps=2)
            starts = positions.leaders(round.positions) * round.restarts
            yield from positions.attempt(starts, round.steps)


def refine_quickly(untargeted: Positions, by_target: list[Positions]) -> Search:
    """With no finer grid: only the best coarse positions, and their neighbours."""
    yield from untargeted.attempt(untargeted.leaders(60), steps=4)
    yield from try_targets(by_target, untargeted.leaders(3), steps=5)
    closest = max(by_target, key=attrgetter("loss"))
    yield from closest.attempt(untargeted.leaders(30), steps=6)
    yield from closest.close_in(closest.finest_stride, steps=5)
    if closest.gap <= NEAR_MISS:
        yield from untargeted.attempt(untargeted.leaders(250), steps=3)
        yield from closest.attempt(closest.leaders(12) * 2 + untargeted.leaders(12), steps=10)
        yield from try_targets(by_target, untargeted.leaders(6), steps=5)


def search(sample: Sample, targets: Sequence[int], effort: Effort) -> Search:
    """`targets` come best first."""
    untargeted = Positions(sample, effort)
    by_target = [Positions(sample, effort, target) for target in targets]
    stride = untargeted.finest_stride

    coarse_stride = max(3 * stride, untargeted.side // 2)
    yield from untargeted.attempt(untargeted.grid(coarse_stride), steps=2)
    opened = by_target[:3]
    yield from try_targets(opened, untargeted.leaders(3) + untargeted.most_sensitive(2), steps=4)
    gap = min(positions.gap for positions in [untargeted, *opened])

    if effort.length < 1:
        if gap <= 1:
            opened = by_target
            yield from refine_quickly(untargeted, opened)
    elif gap <= WORTH_REFINING * effort.length:
        yield from untargeted.sweep(SPARSE_GRID, steps=1)
        yield from untargeted.attempt(untargeted.leaders(10), steps=4)
        opened = by_target
        yield from try_targets(
            opened, untargeted.leaders(3) + untargeted.most_sensitive(7), steps=3
        )
        yield from race_targets(opened, effort)

    # A large patch has many pixels to settle, which the short runs leave undone.
    best = max(opened, key=attrgetter("loss"))
    if sample.is_graded or best.gap <= 1:
        yield from best.attempt(best.leaders(1), LONG_RUN)

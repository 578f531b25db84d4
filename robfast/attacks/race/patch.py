"""The race for a patch: successive halving over its positions, from a coarse grid to a fine one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import NamedTuple

from robfast.attacks.race.efforts import Effort
from robfast.attacks.race.targets import clean_margin
from robfast.attacks.run import Move, Plan, Rule, Run, Sample, Search, Step, judged_to_the_end
from robfast.core import losses

WAVE = 64  # positions that are tried side by side
MOST_POSITIONS = 1024  # in the finest grid


class Position(NamedTuple):
    """Of the patch's top left pixel."""

    top: int
    left: int


class FinerGrid(NamedTuple):
    """While the gap is below `gap`, one position in every `period` gets a step."""

    gap: float
    period: int

    def includes(self, position: Position, stride: int) -> bool:
        """One in five, a knight's move apart, is next to every position, and has odd and even
        ones for a strided network."""
        return (position.top + 2 * position.left) // stride % self.period == 0


class PatchRound(NamedTuple):
    """While the gap is below `gap`, the best `positions` get fresh runs."""

    gap: float
    positions: int
    steps: int
    targets: int = 0  # or, with none, whichever wrong class leads
    restarts: int = 1


FINER_GRIDS = (FinerGrid(gap=4.0, period=5), FinerGrid(gap=1.0, period=1))
ROUNDS = (
    PatchRound(gap=1.5, positions=60, steps=4),
    PatchRound(gap=1.0, positions=12, steps=6, restarts=3),
    PatchRound(gap=1.0, positions=2, steps=5, targets=9),
    PatchRound(gap=0.6, positions=15, steps=6, targets=3),
    # One noisy step ranks a position poorly, so the closest samples get a second look at many.
    PatchRound(gap=0.25, positions=250, steps=3),
    PatchRound(gap=0.25, positions=25, steps=10, restarts=2),
    PatchRound(gap=0.15, positions=8, steps=5, targets=9),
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
    """Where one sample's patch can go, and the best loss at each position tried."""

    sample: Sample
    side: int
    effort: Effort
    best_losses: dict[Position, float] = field(default_factory=dict)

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

    @property
    def gap(self) -> float:
        """As a candidate's: the margin left, in units of the margin removed."""
        loss = max(self.best_losses.values())
        gain = clean_margin(self.sample) + loss
        return -loss / gain if gain > 0 else math.inf

    def attempt(
        self, positions: Sequence[Position], steps: int, targets: Sequence[int] = ()
    ) -> Search:
        """A run at each position for each target, or else one untargeted run."""
        plan = patch_plan(steps, is_targeted=bool(targets))
        trials = list(product(positions, targets or [0]))
        _, width = self.sample.size
        for first in range(0, len(trials), WAVE):
            wave = trials[first : first + WAVE]
            outcomes = yield [
                Run(plan, target, shelf, place=1 + position.top * width + position.left)
                for shelf, (position, target) in enumerate(wave)
            ]
            for (position, _), outcome in zip(wave, outcomes, strict=True):
                best_loss = self.best_losses.get(position, -math.inf)
                self.best_losses[position] = max(best_loss, outcome.loss)


def search(sample: Sample, targets: Sequence[int], effort: Effort) -> Search:
    side = int(sample.eps)
    positions = Positions(sample, side, effort)
    stride = max(math.ceil(math.sqrt(math.prod(sample.size) / MOST_POSITIONS)), 1)

    coarse_stride = max(3 * stride, side // 2)
    yield from positions.attempt(positions.grid(coarse_stride), steps=2)
    yield from positions.attempt(positions.leaders(4), steps=5, targets=targets[:3])

    for finer in FINER_GRIDS:
        if effort.length < 1 or positions.gap > finer.gap * effort.length:
            break
        untried = [
            position
            for position in positions.grid(stride)
            if position not in positions.best_losses and finer.includes(position, stride)
        ]
        yield from positions.attempt(untried, steps=1)
        yield from positions.attempt(positions.leaders(10), steps=4)

    while stride > 1:  # in a large image, even the finest grid skips positions
        stride //= 2
        yield from positions.attempt(positions.around(positions.leaders(8), stride), steps=2)

    for round in ROUNDS:
        if positions.gap <= round.gap:
            starts = positions.leaders(round.positions) * round.restarts
            yield from positions.attempt(starts, round.steps, targets[: round.targets])

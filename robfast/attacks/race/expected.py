"""The race on a random model. Each step sees a new draw, and momentum averages them. A run leaves
its last point, not its luckiest, and points are ranked by their mean margin on further draws."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from robfast.attacks.race.cooling import Cooling, cooling_plan
from robfast.attacks.run import Judge, Move, Outcome, Plan, Run, Sample, Search
from robfast.core import losses


class Leg(NamedTuple):
    """The best `arms` arms get a run and then `looks` draws, unless the outcome is settled: the
    margin is far below 0, or would stay far above it if its gain so far grew by the share `gap`."""

    gap: float
    arms: int
    run: Cooling
    looks: int
    is_targeted: bool = True


FAR = 2.5  # standard deviations of one draw's margin
LEGS = (
    Leg(math.inf, 5, Cooling(3, 1.5, 0.6, 0, start=Move.CLEAN, momentum=0.8), 2),
    Leg(1.0, 2, Cooling(14, 1.0, 0.5, 0, momentum=0.8), 4),
    Leg(0.3, 1, Cooling(50, 0.5, 0.4, 0, momentum=0.85), 6, is_targeted=False),
    Leg(0.1, 1, Cooling(200, 0.4, 0.2, 0, momentum=0.95), 0, is_targeted=False),
)
SHELVES = LEGS[0].arms
LOOK = Plan([], losses.margin, Move.SHELF, squares=True, unsquashed=True)


@dataclass(slots=True)
class Arm:
    target: int
    shelf: int
    margin: float  # the mean at its point


@cache
def leg_plan(leg: Leg, has_kinks: bool, norm: str, length: float) -> Plan:
    plan = cooling_plan(leg.run._replace(steps=math.ceil(length * leg.run.steps)), has_kinks, norm)
    steps = [step._replace(judge=Judge.NONE, radius=1) for step in plan.steps]
    loss = losses.targeted_margin if leg.is_targeted else losses.margin
    return replace(plan, steps=steps, loss=loss, quiet=True)


def look(arms: Sequence[Arm], draws: int) -> Generator[list[Run], list[Outcome], None]:
    """One after another, since some models draw once for a whole batch."""
    totals = [0.0] * len(arms)
    for _ in range(draws):
        outcomes = yield [Run(LOOK.quietly, 0, arm.shelf, arm.shelf, math.inf) for arm in arms]
        totals = [total - outcome.loss for total, outcome in zip(totals, outcomes, strict=True)]
    for arm, total in zip(arms, totals, strict=True) if draws else ():
        arm.margin = total / draws


def search(sample: Sample, targets: Sequence[int], noise: float, length: float) -> Search:
    """`length` stretches every run. Only the last look is not quiet, so its point is the result."""
    scores = sample.scores
    clean = scores[sample.label] - scores[sample.rivals(scores)[0]]
    arms = [Arm(target, shelf, clean) for shelf, target in enumerate(targets[:SHELVES])]
    for leg in LEGS:
        if leg is LEGS[0]:
            arms = arms[:1] if clean < -FAR * noise else arms
        elif arms[0].margin < -FAR * noise:
            break
        elif close := [a for a in arms if a.margin - leg.gap * (clean - a.margin) < FAR * noise]:
            arms = close[: leg.arms]
        else:
            break
        plan = leg_plan(leg, sample.has_kinks, sample.norm, length)
        yield [Run(plan, arm.target, arm.shelf, arm.shelf) for arm in arms]
        yield from look(arms, leg.looks)
        arms.sort(key=attrgetter("margin"))
    yield [Run(LOOK, 0, arms[0].shelf, arms[0].shelf)]

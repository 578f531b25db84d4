"""What a curve spends at each effort, and its kinds of run: the race's, with a moving radius."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from robfast.attacks.race.cooling import Cooling, cooling_plan
from robfast.attacks.race.efforts import HOPS
from robfast.attacks.run import Judge, Move, Plan, Step
from robfast.attacks.square import Square, square_plan
from robfast.core import losses


class Round(NamedTuple):
    """The closest `arms` arms get all the `runs`, if they are within this share of the leader."""

    within: float
    arms: int
    runs: tuple[Cooling, ...]


class Effort(NamedTuple):
    targets: int  # the nearest wrong classes that may become arms
    reach: float  # a target is opened if the survey puts it within so many times the nearest
    rounds: tuple[Round, ...]
    queries: int  # of Square at each radius, if the gradients fail


SCOUT = Cooling(6, noise=0, start=Move.CLEAN)
OPENING = Cooling(2, soft=0.6, noise=0, start=Move.CLEAN)
POLISH = Cooling(5, size=1.2, soft=0.6, noise=0)
ANNEAL = Cooling(14, finish=3)
HOP = Cooling(20, size=1.5, soft=0.3, noise=2.5, finish=10)

EFFORTS = {
    "fast": Effort(9, 2, (Round(0.2, 2, (POLISH,)), Round(0, 1, (ANNEAL,))), 100),
    "standard": Effort(
        9, 2.5, (Round(0.4, 3, (POLISH,)), Round(0.1, 2, (ANNEAL,)), Round(0, 1, (HOP,))), 500
    ),
    "thorough": Effort(
        20, 100, (Round(2, 9, (POLISH,)), Round(0.5, 4, (ANNEAL,)), Round(0.05, 2, HOPS[:3])), 2000
    ),
}

PACE = 0.3  # the share by which a run's first step may change its radius
SCOUTING_PACE = 2.0
SLOWEST = 0.1  # of that, in its last steps
HOT = 0.5  # the share of a run with noise in which its radius is held

# From the best point, outwards by ever larger shares, until the model itself is fooled.
LANDING = Plan(
    [
        Step(min(0.002 + 2 * share, 1), track=max(2 * share, 0.01), grow=share)
        for share in (5e-5 * 2**i for i in range(20))
    ],
    losses.targeted_margin,
    Move.SHELF,
    unsquashed=True,
)


@cache
def tracking_plan(kind: Cooling, has_kinks: bool, norm: str, pace: float = PACE) -> Plan:
    """The radius may move less as the steps shrink. No ball is relaxed: that hides the boundary."""
    plan, steps = cooling_plan(kind, has_kinks, norm), list[Step]()
    for i, step in enumerate(plan.steps):
        is_hot = kind.noise > 0 and 0 < i < HOT * kind.steps
        share = max(step.size / plan.steps[0].size, SLOWEST)
        steps.append(
            step._replace(radius=1, judge=Judge.MARGIN, track=0 if is_hot else pace * share)
        )
    steps[0] = steps[0]._replace(judge=Judge.NONE)  # its point may be of another radius
    return replace(plan, steps=steps, quiet=True)


@cache
def query_plan(queries: int) -> Plan:
    pace = Square.queries / queries
    return square_plan(queries, losses.margin, pace, unsquashed=True).quietly

"""What a curve spends at each effort, and its kinds of run: the race's, with a moving radius."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.efforts import RESTARTS
from robfast.attacks.run import Judge, Move, Plan, Step
from robfast.attacks.square import Square, square_plan
from robfast.core import losses


class Round(NamedTuple):
    """The closest `candidates` targets get the `runs`, if within this share of the leader."""

    within: float
    candidates: int
    runs: tuple[Annealing, ...]


class Effort(NamedTuple):
    targets: int  # the nearest wrong classes that may be attacked
    reach: float  # a target gets an opening run if it is within so many times the nearest
    rounds: tuple[Round, ...]
    queries: int  # of Square at each radius, if the gradients fail
    inside: float  # the race is run at a radius this share below the closest point's


FIRST_SEARCH = Annealing(6, noise=0, start=Move.CLEAN)
OPENING = Annealing(2, soft=0.6, noise=0, start=Move.CLEAN)
POLISH = Annealing(5, size=1.2, soft=0.6, noise=0)
ANNEAL = Annealing(14, finish=3)
RESTART = Annealing(20, size=1.5, soft=0.3, noise=2.5, finish=10)

EFFORTS = {
    "fast": Effort(9, 2, (Round(0.2, 2, (POLISH,)), Round(0, 1, (ANNEAL,))), 100, 0.15),
    "standard": Effort(
        9,
        2.5,
        (Round(0.4, 3, (POLISH,)), Round(0.1, 2, (ANNEAL,)), Round(0, 1, (RESTART,))),
        500,
        0.06,
    ),
    "thorough": Effort(
        20,
        100,
        (Round(2, 9, (POLISH,)), Round(0.5, 4, (ANNEAL,)), Round(0.05, 2, RESTARTS[:3])),
        2000,
        0.06,
    ),
}

PACE = 0.3  # the share by which a run's first step may change its radius
FIRST_PACE = 2.0
SLOWEST = 0.1  # of that, in its last steps
HELD = 0.5  # the share of a run with noise in which its radius is held

OFFER = Plan([], losses.margin, Move.SHELF, squares=True, unsquashed=True)  # for verification
COPY = OFFER.quietly

# From the best point, outwards by ever larger shares, until the model itself is clearly fooled.
LANDING = Plan(
    [
        Step(min(0.002 + 2 * share, 1), track=max(2 * share, 0.01), grow=share)
        for share in (8e-4 * 2**i for i in range(16))
    ],
    losses.targeted_margin,
    Move.SHELF,
    unsquashed=True,
)


@cache
def tracking_plan(
    schedule: Annealing, has_soft_slopes: bool, norm: str, pace: float = PACE
) -> Plan:
    """The radius may move less as the steps shrink. No ball is relaxed: that hides the boundary."""
    plan, steps = annealing_plan(schedule, has_soft_slopes, norm), list[Step]()
    for i, step in enumerate(plan.steps):
        is_held = schedule.noise > 0 and 0 < i < HELD * schedule.steps
        share = max(step.size / plan.steps[0].size, SLOWEST)
        steps.append(
            step._replace(radius=1, judge=Judge.MARGIN, track=0 if is_held else pace * share)
        )
    steps[0] = steps[0]._replace(judge=Judge.NONE)  # its point may be of another radius
    return replace(plan, steps=steps, quiet=True)


@cache
def query_plan(queries: int) -> Plan:
    pace = Square.queries / queries
    return square_plan(queries, losses.margin, pace, unsquashed=True).quietly

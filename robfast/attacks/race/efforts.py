"""What the race spends at each effort. docs/race.md explains the terms."""

import math
from typing import NamedTuple

from robfast.attacks.race.cooling import Cooling
from robfast.attacks.run import Move


class Heat(NamedTuple):
    """The closest `arms` arms with a gap below `gap + slack · roughness` get all of the `runs`.
    In the nth of several rounds, `gap` is divided by n², and `slack` by n: a smooth model has few
    basins, so its later rounds find little."""

    gap: float
    slack: float
    arms: int
    runs: tuple[Cooling, ...]
    rounds: int = 1


class Effort(NamedTuple):
    targets: int  # the nearest wrong classes that may become arms
    reach: float  # a target is opened if it is no further than this many of the largest gain
    heats: tuple[Heat, ...]
    audited: float  # the share of the samples given up on
    audit: Heat  # the audit's last
    usual_gradients: int
    length: float = 1.0  # of the runs on a random model


OPENING = Cooling(1, soft=0.6, noise=0, start=Move.CLEAN)
SOUNDING = Cooling(2, soft=0, noise=0, start=Move.CLEAN)  # true gradients, to measure the model
VERTEX = Cooling(1, size=1e4, soft=0, noise=0, start=Move.CLEAN)  # a linear model's worst point
REOPENING = Cooling(6, start=Move.BALL)
POLISH = (Cooling(4, size=1.2, soft=0.6, noise=0),)
ANNEAL = (Cooling(16, relaxation=0.1, finish=4),)
# Each melts the best point, which may set in a better basin. The relaxed ones, wide or narrow, win
# on smoother models, the noisy one on rugged ones, and the last finds the basins next door.
HOPS = (
    Cooling(30, soft=1.1, relaxation=0.25, finish=10),
    Cooling(40, size=1, soft=0.3, noise=1, relaxation=0.25, momentum=0.6, finish=12),
    Cooling(30, soft=0.6, noise=2, finish=30),
    Cooling(30, size=0.2, soft=0, noise=0.3, momentum=0.7, finish=30),
)

EFFORTS = {
    "fast": Effort(
        targets=9,
        reach=1.5,
        heats=(Heat(0.15, 0.1, 2, POLISH), Heat(0.025, 0.01, 1, ANNEAL)),
        audited=1 / 100,
        audit=Heat(0.03, 0.01, 2, HOPS, rounds=3),
        usual_gradients=6,
        length=0.3,
    ),
    "standard": Effort(
        targets=12,
        reach=2.25,
        heats=(
            Heat(0.3, 0.5, 4, POLISH),
            Heat(0.06, 0.04, 2, ANNEAL),
            Heat(0.022, 0.007, 2, HOPS, rounds=3),
        ),
        audited=1 / 50,
        audit=Heat(0.08, 0.016, 2, HOPS, rounds=6),
        usual_gradients=12,
    ),
    "thorough": Effort(
        targets=20,
        reach=6,
        heats=(
            Heat(0.8, 1.5, 9, POLISH),
            Heat(0.15, 0.08, 4, ANNEAL),
            Heat(0.12, 0.02, 2, HOPS, rounds=20),
        ),
        audited=1 / 25,
        audit=Heat(0.3, 0.05, 2, HOPS, rounds=40),
        usual_gradients=45,
        length=4,
    ),
}

# The audit's first heats drop no arm for its gap.
AUDIT_TARGETS = 12
AUDIT_HEATS = Heat(math.inf, 0, AUDIT_TARGETS, (REOPENING,)), Heat(math.inf, 0, 2, ANNEAL)


class Course(NamedTuple):
    """How a norm changes any effort's opening, and each of its three heats."""

    opening: Cooling = OPENING
    leeway: tuple[float, ...] = (1, 1, 1)  # multiplies the gap
    more_runs: tuple[tuple[Cooling, ...], ...] = ((), (), ())

    def heats(self, effort: Effort) -> list[Heat]:
        return [
            heat._replace(gap=leeway * heat.gap, runs=heat.runs + more)
            for heat, leeway, more in zip(effort.heats, self.leeway, self.more_runs, strict=False)
        ]


# In L∞ one step takes every pixel as far as it can go. Elsewhere it takes a few to find the pixels
# worth the budget. L1 has many basins, so it also starts afresh, in a wide ball with narrow slopes.
AFRESH = Cooling(8, size=4, soft=0.1, noise=0, relaxation=0.3, start=Move.CLEAN)
# Without soft slopes, nothing at the clean image shows what a few large changes can do, as they do
# to attention. So every target also starts at random, and the model counts as at least this rough.
SCATTER, SCATTERED = AFRESH._replace(steps=6, relaxation=1.0, start=Move.BALL), 2.0
COURSES = {
    "Linf": Course(),
    "L2": Course(OPENING._replace(steps=3), (2, 4, 1)),
    "L1": Course(
        OPENING._replace(steps=3),
        (3, 4, 2),
        ((AFRESH,), (AFRESH._replace(steps=16, noise=1.5, start=Move.BALL, finish=4),), ()),
    ),
}

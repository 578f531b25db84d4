"""What the race spends at each effort. docs/race.md explains the terms."""

import math
from typing import NamedTuple

from robfast.attacks.race.annealing import Annealing
from robfast.attacks.run import Move

ROUGH = 3.0  # from this roughness, a fresh start seldom climbs as high as the best point so far


class Round(NamedTuple):
    """A round of successive halving. The closest `candidates` targets whose gap is below
    `gap + slack · roughness` get all of the `runs`. At the nth repeat, `gap` is divided by n² and
    `slack` by n, since a smooth model has few local maxima for restarts to find."""

    gap: float
    slack: float
    candidates: int
    runs: tuple[Annealing, ...]
    repeats: int = 1
    rough_runs: tuple[Annealing, ...] = ()  # in place of `runs`, on a rough sample

    def runs_at(self, roughness: float) -> tuple[Annealing, ...]:
        return self.rough_runs if self.rough_runs and roughness >= ROUGH else self.runs

    def limit(self, roughness: float, repeat: int = 1) -> float:
        return self.gap / repeat**2 + self.slack * roughness / repeat


class Effort(NamedTuple):
    targets: int  # the nearest wrong classes that may be attacked
    reach: float  # a target gets an opening run if it is within so many times the largest gain
    sweep: float  # one that is within so many times gets at least one true step
    rounds: tuple[Round, ...]
    audited: float  # the share of the close survivors; see audit.py
    audit: Round  # the audit's last. Its limit says which survivors are close.
    usual_gradients: int
    length: float = 1.0  # of the runs on a random model, for a sparse threat or for a graded task
    outlasts_audit: bool = True  # its last round is longer than the audit's, so replaces it
    escalates: bool = True  # if the audit breaks a sample, all like it get the audit's search


OPENING = Annealing(1, soft=0.6, noise=0, start=Move.CLEAN)
PROBE = Annealing(2, soft=0, noise=0, start=Move.CLEAN)  # true gradients, to measure the model
VERTEX = Annealing(1, size=1e4, soft=0, noise=0, start=Move.CLEAN)  # a linear model's worst point
REOPENING = Annealing(6, start=Move.BALL)
POLISH = (Annealing(4, size=1.2, soft=0.6, noise=0),)
ANNEAL = (Annealing(16, relaxation=0.1, finish=4),)
# Each restart perturbs the best point and anneals again, to reach another local maximum. Relaxed
# ones win on smoother models, and the noisy one on rugged models. The last searches close by.
RESTARTS = (
    Annealing(30, soft=1.1, relaxation=0.25, finish=10),
    Annealing(40, size=1, soft=0.3, noise=1, relaxation=0.25, momentum=0.6, finish=12),
    Annealing(30, soft=0.6, noise=2, finish=30),
    Annealing(30, size=0.2, soft=0, noise=0.3, momentum=0.7, finish=30),
)
# For the last fraction of a per cent: slower annealing, and a noisy run on true gradients.
LONG_RESTARTS = (
    Annealing(100, size=1, soft=0.3, noise=1, relaxation=0.25, momentum=0.6, finish=20),
    Annealing(60, soft=0, noise=2, relaxation=0.25, start=Move.BALL, finish=20),
)
# Restarts from the best point tend to return to it, whereas each of these is a new draw.
FRESH_STARTS = LONG_RESTARTS[1:] * 3

EFFORTS = {
    "fast": Effort(
        targets=9,
        reach=1.5,
        sweep=0,
        rounds=(
            Round(gap=0.15, slack=0.1, candidates=2, runs=POLISH),
            Round(gap=0.025, slack=0.01, candidates=1, runs=ANNEAL),
        ),
        audited=1 / 50,
        audit=Round(gap=0.08, slack=0.02, candidates=1, runs=RESTARTS),
        usual_gradients=6,
        length=0.3,
        outlasts_audit=False,
        escalates=False,
    ),
    "standard": Effort(
        targets=12,
        reach=2.25,
        sweep=12,
        rounds=(
            Round(gap=0.3, slack=0.5, candidates=4, runs=POLISH),
            Round(gap=0.06, slack=0.04, candidates=2, runs=ANNEAL),
            Round(gap=0.022, slack=0.007, candidates=2, runs=RESTARTS, repeats=2),
            Round(
                gap=0.002,
                slack=0.003,
                candidates=1,
                runs=RESTARTS[:3] + LONG_RESTARTS + FRESH_STARTS,
                rough_runs=RESTARTS + LONG_RESTARTS * 2,
            ),
        ),
        audited=1 / 50,
        audit=Round(gap=0.12, slack=0.03, candidates=1, runs=RESTARTS * 2),
        usual_gradients=14,
    ),
    "thorough": Effort(
        targets=20,
        reach=6,
        sweep=math.inf,
        rounds=(
            Round(gap=0.8, slack=1.5, candidates=9, runs=POLISH),
            Round(gap=0.15, slack=0.08, candidates=4, runs=ANNEAL),
            Round(gap=0.12, slack=0.02, candidates=2, runs=RESTARTS, repeats=20),
            Round(gap=0.03, slack=0.005, candidates=2, runs=LONG_RESTARTS * 2, repeats=3),
        ),
        audited=1 / 8,
        audit=Round(gap=0.3, slack=0.05, candidates=2, runs=RESTARTS + LONG_RESTARTS, repeats=8),
        usual_gradients=45,
        length=4,
    ),
}

# The audit's first round drops no target for its gap.
AUDIT_TARGETS = 12
AUDIT_ROUNDS = (
    Round(gap=math.inf, slack=0, candidates=AUDIT_TARGETS, runs=(REOPENING._replace(steps=3),)),
    Round(gap=0.5, slack=0.5, candidates=2, runs=ANNEAL),
)


class NormSettings(NamedTuple):
    """How a norm changes any effort's opening, and each of its rounds."""

    opening: Annealing = OPENING
    leeway: tuple[float, ...] = (1, 1, 1, 1)  # multiplies each round's gap
    more_runs: tuple[tuple[Annealing, ...], ...] = ((), (), (), ())  # added to each round

    def rounds(self, effort: Effort) -> list[Round]:
        return [
            round._replace(
                gap=leeway * round.gap,
                runs=round.runs + more,
                rough_runs=round.rough_runs + more if round.rough_runs else (),
            )
            for round, leeway, more in zip(effort.rounds, self.leeway, self.more_runs, strict=False)
        ]


# In L∞ one step takes every pixel as far as it can go. Elsewhere it takes a few to find the pixels
# worth the budget. L1 has many local maxima, so it also starts afresh, in a wide ball, with narrow
# slopes and with wide ones.
AFRESH = Annealing(8, size=4, soft=0.1, noise=0, relaxation=0.3, start=Move.CLEAN)
# Without soft slopes, nothing at the clean image shows what a few large changes can do, as they do
# to attention. So every target also starts at random, and the model counts as at least this rough.
SCATTER = AFRESH._replace(steps=6, relaxation=1.0, start=Move.BALL)
SCATTER_ROUGHNESS = 2.0
WIDE = Annealing(8, size=4, soft=0.5, noise=0, relaxation=0.5, start=Move.BALL)
LONG_WIDE = WIDE._replace(steps=20, finish=4)
LONG_AFRESH = AFRESH._replace(steps=16, noise=1.5, start=Move.BALL, finish=4)
BY_NORM = {
    "Linf": NormSettings(),
    "L2": NormSettings(opening=OPENING._replace(steps=3), leeway=(2, 4, 1, 1)),
    "L1": NormSettings(
        opening=OPENING._replace(steps=3),
        leeway=(3, 4, 2, 1),
        more_runs=((AFRESH, WIDE, WIDE), (LONG_AFRESH, LONG_WIDE, LONG_WIDE), (LONG_WIDE,), ()),
    ),
}

# Soft slopes see past the nearest local maximum. Without them, only other starts do.
CORNER = Annealing(16, size=1, noise=0, start=Move.CLEAN, finish=4, from_corner=True)
# In L1 few starts lead to the best pixels. A wide ball and strong noise let a run change them.
SHAKEN = LONG_WIDE._replace(relaxation=1.0, noise=4)
WITHOUT_SOFT_SLOPES = {
    "Linf": NormSettings(leeway=(1.5, 2.5, 1, 1), more_runs=((), (CORNER,), (CORNER,), ())),
    "L1": BY_NORM["L1"]._replace(
        more_runs=((AFRESH, SHAKEN, SHAKEN), (LONG_AFRESH, SHAKEN, SHAKEN), (SHAKEN,), ())
    ),
}


def settings_for(norm: str, has_soft_slopes: bool = True) -> NormSettings:
    """A threat of the caller's own gets those of L2."""
    if not has_soft_slopes and norm in WITHOUT_SOFT_SLOPES:
        return WITHOUT_SOFT_SLOPES[norm]
    return BY_NORM.get(norm, BY_NORM["L2"])

"""The race on a random model (EOT). Each step sees a new draw, and momentum averages them. A run
leaves its last point, not its luckiest. Points are ranked by their mean margin on further draws."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.candidates import Candidate
from robfast.attacks.run import Judge, Move, Outcome, Plan, Run, Sample, Search
from robfast.core import losses


class EotRound(NamedTuple):
    """The best `candidates` targets get a run and then fresh `draws`, unless the outcome is
    settled: the margin is far below 0, or would stay far above it if its gain so far grew by the
    share `gap`."""

    gap: float
    candidates: int
    run: Annealing
    draws: int
    is_targeted: bool = True
    below: float = 4.0  # the best of several noisy estimates looks lower than it is


FAR = 2.5  # above 0. This and `below` are in standard deviations of one draw's margin.
BEHIND = 1.5  # a target is dropped if it would stay so far behind the best
ROUNDS = (
    EotRound(math.inf, 6, Annealing(3, 1.5, 0.6, 0, start=Move.CLEAN, momentum=0.8), 2),
    EotRound(1.0, 3, Annealing(10, 1.0, 0.5, 0, momentum=0.8), 4, below=6),
    EotRound(0.3, 2, Annealing(25, 0.6, 0.4, 0, momentum=0.85), 8),
    EotRound(0.1, 1, Annealing(180, 0.3, 0.1, 0, momentum=0.98), 0, False, below=2.5),
)
SHELVES = ROUNDS[0].candidates
ONE_DRAW = Plan([], losses.margin, Move.SHELF, squares=True, unsquashed=True)


@cache
def round_plan(round: EotRound, has_soft_slopes: bool, norm: str, length: float) -> Plan:
    plan = annealing_plan(
        round.run._replace(steps=math.ceil(length * round.run.steps)), has_soft_slopes, norm
    )
    steps = [step._replace(judge=Judge.NONE, radius=1) for step in plan.steps]
    loss = losses.targeted_margin if round.is_targeted else losses.margin
    return replace(plan, steps=steps, loss=loss, quiet=True)


def estimate_margins(
    candidates: Sequence[Candidate], draws: int
) -> Generator[list[Run], list[Outcome], None]:
    """One after another, since some models draw once for a whole batch."""
    totals = [0.0] * len(candidates)
    for _ in range(draws):
        outcomes = yield [
            Run(ONE_DRAW.quietly, 0, candidate.shelf, candidate.shelf, math.inf)
            for candidate in candidates
        ]
        totals = [total - outcome.loss for total, outcome in zip(totals, outcomes, strict=True)]
    for candidate, total in zip(candidates, totals, strict=True) if draws else ():
        candidate.loss = -total / draws


def search(sample: Sample, targets: Sequence[int], noise: float, length: float) -> Search:
    """`length` stretches every run. Only the last draw is not quiet, so its point is the result."""
    scores = sample.scores
    clean = scores[sample.label] - scores[sample.rivals(scores)[0]]
    candidates = [
        Candidate(target, clean, shelf, -clean) for shelf, target in enumerate(targets[:SHELVES])
    ]
    for round in ROUNDS:
        limit = min(FAR * noise, BEHIND * noise - candidates[0].loss)
        if round is ROUNDS[0]:
            candidates = candidates[:1] if clean < -round.below * noise else candidates
        elif candidates[0].loss > round.below * noise:
            break
        elif close := [c for c in candidates if -c.loss - round.gap * c.gain < limit]:
            candidates = close[: round.candidates]
        else:
            break
        plan = round_plan(round, sample.has_kinks, sample.norm, length)
        yield [
            Run(plan, candidate.target, candidate.shelf, candidate.shelf)
            for candidate in candidates
        ]
        yield from estimate_margins(candidates, round.draws)
        candidates.sort(key=attrgetter("loss"), reverse=True)
    yield [Run(ONE_DRAW, 0, candidates[0].shelf, candidates[0].shelf)]

"""The race on a random model (EOT). Each step sees a new draw, and momentum averages them. A run
leaves its last point, not its luckiest. Points are ranked by their mean margin on further draws."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from robfast.attacks.race import radii, sparse
from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.candidates import Candidate
from robfast.attacks.race.targets import clean_margin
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
    EotRound(
        gap=math.inf,
        candidates=6,
        run=Annealing(3, size=1.5, soft=0.6, noise=0, start=Move.CLEAN, momentum=0.8),
        draws=2,
    ),
    EotRound(
        gap=1.0,
        candidates=3,
        run=Annealing(10, size=1.0, soft=0.5, noise=0, momentum=0.8),
        draws=4,
        below=6,
    ),
    EotRound(
        gap=0.3,
        candidates=2,
        run=Annealing(25, size=0.6, soft=0.4, noise=0, momentum=0.85),
        draws=8,
    ),
    EotRound(
        gap=0.1,
        candidates=1,
        run=Annealing(180, size=0.3, soft=0.1, noise=0, momentum=0.98),
        draws=0,
        is_targeted=False,
        below=2.5,
    ),
)
COMPARING_DRAWS = 8
SHELVES = ROUNDS[0].candidates
ONE_DRAW = Plan([], losses.margin, Move.SHELF, squares=True, unsquashed=True)


@cache
def round_plan(round: EotRound, has_soft_slopes: bool, norm: str, length: float) -> Plan:
    schedule = round.run._replace(steps=math.ceil(length * round.run.steps))
    plan = annealing_plan(schedule, has_soft_slopes, norm)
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
            Run(ONE_DRAW.quietly, shelf=candidate.shelf, origin=candidate.shelf, beat=math.inf)
            for candidate in candidates
        ]
        totals = [total + outcome.loss for total, outcome in zip(totals, outcomes, strict=True)]
    for candidate, total in zip(candidates, totals, strict=True):
        candidate.loss = total / draws


def unsettled(candidates: Sequence[Candidate], round: EotRound, noise: float) -> list[Candidate]:
    """Those that get this round's run. The candidates come best first."""
    best_margin = -candidates[0].loss
    if best_margin < -round.below * noise:
        return []
    limit = min(FAR * noise, best_margin + BEHIND * noise)
    close = [
        candidate
        for candidate in candidates
        if -candidate.loss - round.gap * candidate.gain < limit
    ]
    return close[: round.candidates]


def race(
    sample: Sample, targets: Sequence[int], noise: float, length: float
) -> radii.Steps[Candidate]:
    """Returns the best candidate. `length` stretches every run."""
    margin = clean_margin(sample)
    candidates = [
        Candidate(target, margin, shelf, loss=-margin)
        for shelf, target in enumerate(targets[:SHELVES])
    ]
    if margin < -ROUNDS[0].below * noise:  # clearly misclassified already
        candidates = candidates[:1]
    for round in ROUNDS:
        if round is not ROUNDS[0]:
            contenders = unsettled(candidates, round, noise)
            if not contenders:
                break
            candidates = contenders
        plan = round_plan(round, sample.has_kinks, sample.norm, length)
        yield [
            Run(plan, candidate.target, shelf=candidate.shelf, origin=candidate.shelf)
            for candidate in candidates
        ]
        if round.draws:
            yield from estimate_margins(candidates, round.draws)
        candidates.sort(key=attrgetter("loss"), reverse=True)
    return candidates[0]


def search(sample: Sample, targets: Sequence[int], noise: float, length: float) -> Search:
    """Only the last draw is not quiet, so its point is the result. In a large ball the race is run
    again at ever smaller radii, as in radii.py."""
    best = yield from race(sample, targets, noise, length)
    goes_on = radii.is_large(sample) and sample.norm not in sparse.NORMS
    for halvings in range(1, radii.MOST_HALVINGS + 1):
        if not goes_on:
            break
        yield from estimate_margins([best], COMPARING_DRAWS)
        if best.loss > FAR * noise:
            break
        spare_shelf = len(targets[:SHELVES])
        if best.shelf != spare_shelf:
            yield [Run(ONE_DRAW.quietly, shelf=spare_shelf, origin=best.shelf)]
            best.shelf = spare_shelf
        share = 0.5**halvings
        rival = yield from radii.in_ball(race(sample, targets, noise, length), share)
        yield from estimate_margins([rival], COMPARING_DRAWS)
        is_saturated = best.gain <= 0 or rival.gain > radii.SATURATED * best.gain
        goes_on = is_saturated or radii.is_large(radii.at_radius(sample, share))
        best = max(best, rival, key=attrgetter("loss"))
    yield [Run(ONE_DRAW, shelf=best.shelf, origin=best.shelf)]

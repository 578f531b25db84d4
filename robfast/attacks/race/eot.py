"""The race on a random model (EOT). Each step sees a new draw, and momentum averages them. Short
runs choose a target, and one long run ends the search. A run leaves its last point, not its
luckiest. Points are ranked by the share of further draws that they fool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from robfast.attacks.race import radii, sparse
from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.targets import clean_margin
from robfast.attacks.run import Judge, Move, Plan, Run, Sample, Search, Step
from robfast.core import losses

PASSES_PER_STEP = 2


class EotRound(NamedTuple):
    """The best `candidates` targets get a run, and then fresh `draws` to rank them. A target goes
    no further if its margin would stay far above 0 though its gain grew by the share `gap`."""

    candidates: int
    run: Annealing
    draws: int = 0
    gap: float = math.inf

    @property
    def passes(self) -> int:
        """For one candidate, without the run's last pass."""
        return PASSES_PER_STEP * self.run.steps + self.draws

    def stretched(self, length: float) -> "EotRound":
        return self._replace(run=self.run._replace(steps=math.ceil(length * self.run.steps)))

    def within(self, passes: float) -> "EotRound":
        """Shortened in proportion, so that a candidate takes at most so many passes."""
        if self.passes <= passes:
            return self
        draws = math.ceil(self.draws * passes / self.passes)
        steps = int((passes - draws) // PASSES_PER_STEP)
        return self._replace(run=self.run._replace(steps=steps), draws=draws)


OPENING = Annealing(2, size=2.0, soft=0.6, noise=0, start=Move.CLEAN, momentum=0.8)
CLIMB = Annealing(7, size=1.0, soft=0.5, noise=0, momentum=0.9)
AVERAGING = Annealing(58, size=0.5, soft=0.3, noise=0, momentum=0.98)  # untargeted
ROUNDS = (
    EotRound(candidates=5, run=OPENING, draws=1, gap=3.0),
    EotRound(candidates=2, run=CLIMB, draws=4, gap=1.0),
    EotRound(candidates=1, run=AVERAGING),
)
# One point must fool several members at once, and each target leads to another set of them.
ENSEMBLE_ROUNDS = (
    EotRound(candidates=6, run=OPENING._replace(steps=3), draws=2),
    EotRound(candidates=4, run=CLIMB._replace(steps=14), draws=10),
    EotRound(candidates=2, run=AVERAGING, draws=12),
)
# In standard deviations of one draw's margin:
FAR = 2.5  # above 0
SURE = 4.0  # below 0; the best of several noisy estimates looks lower than it is
BEHIND = 1.5  # a target is dropped if it would stay so far behind the best

CATCHING_UP = 0.3  # of the gain, over the number of draws: a rival may be so far behind
SURE_DRAWS = 10  # of an ensemble, that were all fooled
SETTLING_SHARE = 0.3  # of the last run's steps
AVERAGING_PASSES = 80  # that the rounds before the last must leave it
SHORTEST_RUN = 5  # passes, with its draws; fewer candidates run if there are not so many for each
UNSETTLED_SHARE = 0.8  # of the rounds' passes, that a sample usually takes
SHORTEST_RACE = 40  # passes, in a smaller ball
COMPARING_DRAWS = 8
SHELVES = ENSEMBLE_ROUNDS[0].candidates
ONE_DRAW = Plan([], losses.margin, Move.SHELF, squares=True, unsquashed=True)


def rounds_for(has_few_outcomes: bool) -> tuple[EotRound, ...]:
    return ENSEMBLE_ROUNDS if has_few_outcomes else ROUNDS


def averaging(steps: list[Step]) -> list[Step]:
    """Dual averaging: steps stay long, so the point follows the sum of all the gradients so far,
    and not the path that they took. Only the last steps shrink."""
    first_size = steps[0].size
    settling_steps = SETTLING_SHARE * len(steps)
    return [
        step._replace(size=first_size * min((len(steps) - number) / (settling_steps + 1), 1))
        for number, step in enumerate(steps)
    ]


@lru_cache(256)
def run_plan(schedule: Annealing, is_targeted: bool, has_soft_slopes: bool, norm: str) -> Plan:
    plan = annealing_plan(schedule, has_soft_slopes, norm)
    steps = [step._replace(judge=Judge.NONE, radius=1) for step in plan.steps]
    if not is_targeted:
        steps = averaging(steps)
    loss = losses.targeted_margin if is_targeted else losses.margin
    return replace(plan, steps=steps, loss=loss, quiet=True)


@dataclass(slots=True)
class Candidate:
    """A wrong class under attack. Its latest point is kept on `shelf`."""

    target: int
    shelf: int
    margins: list[float] = field(default_factory=list)  # of the draws at that point

    @property
    def margin(self) -> float:
        return fmean(self.margins)


@dataclass
class EotRace:
    sample: Sample
    targets: Sequence[int]
    noise: float
    length: float  # stretches every run
    passes_left: float

    def gain(self, candidate: Candidate) -> float:
        return clean_margin(self.sample) - candidate.margin

    def accuracy(self, candidate: Candidate) -> float:
        """The share of its draws that are right, from −1 to 1. The fewer they are, the more it
        counts how near each came."""
        width = self.noise / len(candidate.margins) or 1.0
        return fmean(math.atan(margin / width) for margin in candidate.margins) / (math.pi / 2)

    def draw(self, candidates: Sequence[Candidate], draws: int) -> Search:
        """One after another, since some models draw once for a whole batch."""
        self.passes_left -= draws * len(candidates)
        for _ in range(draws):
            outcomes = yield [
                Run(ONE_DRAW.quietly, shelf=candidate.shelf, origin=candidate.shelf, beat=math.inf)
                for candidate in candidates
            ]
            for candidate, outcome in zip(candidates, outcomes, strict=True):
                candidate.margins.append(-outcome.loss)

    def climb(
        self, candidates: list[Candidate], round: EotRound, passes: float, is_targeted: bool
    ) -> Search:
        """Runs the round within so many passes, and sorts the candidates. A run's last pass is its
        first draw."""
        round = round.stretched(self.length).within(passes / len(candidates) - 1)
        schedule = round.run if candidates[0].margins else round.run._replace(start=Move.CLEAN)
        plan = run_plan(schedule, is_targeted, self.sample.has_kinks, self.sample.norm)
        self.passes_left -= (PASSES_PER_STEP * schedule.steps + 1) * len(candidates)
        outcomes = yield [
            Run(plan, candidate.target, shelf=candidate.shelf, origin=candidate.shelf)
            for candidate in candidates
        ]
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            candidate.margins = [-outcome.loss]
        yield from self.draw(candidates, round.draws)
        candidates.sort(key=self.accuracy)

    def unsettled(self, candidates: list[Candidate], gap: float) -> list[Candidate]:
        """Those that are worth another run. The candidates come best first."""
        best = candidates[0]
        if self.sample.has_few_outcomes:  # so a margin's deviation says nothing of the next draw
            is_fooled = len(best.margins) >= SURE_DRAWS and max(best.margins) < 0
            return [] if is_fooled else candidates
        if best.margin < -SURE * self.noise:
            return []
        limit = min(FAR * self.noise, best.margin + BEHIND * self.noise)
        return [
            candidate
            for candidate in candidates
            if candidate.margin - gap * (max(self.gain(candidate), 0) + self.noise) < limit
        ]

    def without_lucky(self, candidates: list[Candidate]) -> list[Candidate]:
        """Without those that may lead the nearest target by luck alone. To follow the luckiest of
        several is worse than to follow the nearest."""
        if self.sample.has_few_outcomes:
            return candidates
        nearest = min(candidates, key=attrgetter("shelf"))
        draws = len(nearest.margins)
        error = self.noise * math.sqrt(2 / draws)
        limit = nearest.margin - error + CATCHING_UP * max(self.gain(nearest), 0) / draws
        return [rival for rival in candidates if rival is nearest or rival.margin < limit]

    def race(self, passes: float) -> radii.Steps[Candidate]:
        """Returns the best candidate, after at most so many passes. What the targeted rounds do
        not need goes to the last."""
        kept_back = self.passes_left - passes if passes < math.inf else 0
        candidates = [Candidate(target, shelf) for shelf, target in enumerate(self.targets)]
        *targeted_rounds, last_round = rounds_for(self.sample.has_few_outcomes)
        skipped_passes = sum(round.candidates * round.passes for round in targeted_rounds)
        for round in targeted_rounds:
            spare = self.passes_left - kept_back - AVERAGING_PASSES
            if spare < 2 * SHORTEST_RUN:  # there would be nothing to choose from
                break
            contenders = candidates[: int(min(spare / SHORTEST_RUN, round.candidates))]
            yield from self.climb(contenders, round, spare, is_targeted=True)
            skipped_passes -= len(contenders) * round.passes
            candidates = self.unsettled(contenders, round.gap)
            if not candidates:
                return contenders[0]
            candidates = self.without_lucky(candidates)
            if len(candidates) == 1:
                break
        spare = self.passes_left - kept_back
        if spare < last_round.candidates * AVERAGING_PASSES:
            last_round = last_round._replace(candidates=1, draws=0)
        contenders = candidates[: last_round.candidates]
        steps = last_round.run.steps + skipped_passes // (PASSES_PER_STEP * len(contenders))
        last_round = last_round._replace(run=last_round.run._replace(steps=steps))
        yield from self.climb(contenders, last_round, spare, is_targeted=False)
        return contenders[0]

    def best_of_all_radii(self) -> radii.Steps[Candidate]:
        """The race is run again at ever smaller radii, as in radii.py."""
        best = yield from self.race(max(self.passes_left / 2, min(self.passes_left, SHORTEST_RACE)))
        spare_shelf = len(self.targets)
        for halvings in range(1, radii.MOST_HALVINGS + 1):
            if self.passes_left < SHORTEST_RACE + 2 * COMPARING_DRAWS + 1:
                break
            yield from self.draw([best], COMPARING_DRAWS)
            if best.margin < -FAR * self.noise:
                break
            if best.shelf != spare_shelf:
                self.passes_left -= 1
                yield [Run(ONE_DRAW.quietly, shelf=spare_shelf, origin=best.shelf)]
                best.shelf = spare_shelf
            share = 0.5**halvings
            passes = max((self.passes_left - COMPARING_DRAWS) / 2, SHORTEST_RACE)
            rival = yield from radii.in_ball(self.race(passes), share)
            yield from self.draw([rival], COMPARING_DRAWS)
            best_gain = self.gain(best)
            is_saturated = best_gain <= 0 or self.gain(rival) > radii.SATURATED * best_gain
            best = min(best, rival, key=attrgetter("margin"))
            if not (is_saturated or radii.is_large(radii.at_radius(self.sample, share))):
                break
        return best


def usual_passes(length: float, has_few_outcomes: bool) -> float:
    rounds = [round.stretched(length) for round in rounds_for(has_few_outcomes)]
    return UNSETTLED_SHARE * sum(round.candidates * (round.passes + 1) for round in rounds)


def search(sample: Sample, targets: Sequence[int], noise: float, length: float) -> Search:
    """Only the last draw is not quiet, so its point is the result."""
    race = EotRace(sample, targets[:SHELVES], noise, length, passes_left=sample.passes - 1)
    if radii.is_large(sample) and sample.norm not in sparse.NORMS:
        best = yield from race.best_of_all_radii()
    else:
        best = yield from race.race(race.passes_left)
    yield [Run(ONE_DRAW, shelf=best.shelf, origin=best.shelf)]

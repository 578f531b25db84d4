"""The race on a random model (EOT). Each step sees a new draw, and momentum averages them. A run
leaves its last point, not its luckiest. Points are ranked by the share of further draws that they
fool."""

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
from robfast.attacks.run import Judge, Move, Plan, Run, Sample, Search
from robfast.core import losses

PASSES_PER_STEP = 2


class EotRound(NamedTuple):
    """The best `candidates` targets get a run and then fresh `draws`, unless the outcome is
    settled: the margin is far below 0, or would stay far above it if its gain so far grew by the
    share `gap`."""

    gap: float
    candidates: int
    run: Annealing
    draws: int
    share: float  # the most that it may take of the passes left
    is_targeted: bool = True
    below: float = 4.0  # the best of several noisy estimates looks lower than it is

    def stretched(self, length: float) -> "EotRound":
        return self._replace(run=self.run._replace(steps=math.ceil(length * self.run.steps)))

    def within(self, passes: float, candidates: int) -> "EotRound":
        """Shortened in proportion, so that so many candidates take at most so many passes."""
        each = passes / candidates
        wanted = PASSES_PER_STEP * self.run.steps + self.draws
        if wanted <= each:
            return self
        draws = math.ceil(self.draws * each / wanted)
        steps = int((each - draws) // PASSES_PER_STEP)
        return self._replace(run=self.run._replace(steps=steps), draws=draws)


FAR = 2.5  # above 0. This and `below` are in standard deviations of one draw's margin.
BEHIND = 1.5  # a target is dropped if it would stay so far behind the best
ROUNDS = (
    EotRound(
        gap=math.inf,
        candidates=5,
        run=Annealing(3, size=1.5, soft=0.6, noise=0, start=Move.CLEAN, momentum=0.8),
        draws=2,
        share=0.2,
    ),
    EotRound(
        gap=1.0,
        candidates=3,
        run=Annealing(16, size=1.0, soft=0.5, noise=0, momentum=0.9),
        draws=8,
        share=0.3,
        below=6,
    ),
    EotRound(
        gap=0.2,
        candidates=1,
        run=Annealing(80, size=0.4, soft=0.2, noise=0, momentum=0.97),
        draws=0,
        share=1.0,
        is_targeted=False,
        below=2.5,
    ),
)
SHORTEST_RUN = 5  # passes, with its draws; fewer candidates run if there are not so many for each
SHORTEST_RACE = 40  # passes, in a smaller ball
COMPARING_DRAWS = 8
SHELVES = ROUNDS[0].candidates
ONE_DRAW = Plan([], losses.margin, Move.SHELF, squares=True, unsquashed=True)


@lru_cache(256)
def run_plan(schedule: Annealing, is_targeted: bool, has_soft_slopes: bool, norm: str) -> Plan:
    plan = annealing_plan(schedule, has_soft_slopes, norm)
    steps = [step._replace(judge=Judge.NONE, radius=1) for step in plan.steps]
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

    def climb(self, candidates: Sequence[Candidate], round: EotRound) -> Search:
        """The run's last pass is the first of its draws."""
        plan = run_plan(round.run, round.is_targeted, self.sample.has_kinks, self.sample.norm)
        self.passes_left -= (PASSES_PER_STEP * round.run.steps + 1) * len(candidates)
        yield [
            Run(plan, candidate.target, shelf=candidate.shelf, origin=candidate.shelf)
            for candidate in candidates
        ]
        for candidate in candidates:
            candidate.margins = []
        yield from self.draw(candidates, round.draws)

    def unsettled(self, candidates: Sequence[Candidate], round: EotRound) -> list[Candidate]:
        """Those that get this round's run. The candidates come best first."""
        best = candidates[0]
        if best.margin < -round.below * self.noise:
            return []
        limit = min(FAR * self.noise, best.margin + BEHIND * self.noise)
        return [
            candidate
            for candidate in candidates
            if candidate.margin - round.gap * self.gain(candidate) < limit
        ]

    def race(self, passes: float) -> radii.Steps[Candidate]:
        """Returns the best candidate, after at most so many passes."""
        reserved = max(self.passes_left - passes, 0) if passes < math.inf else 0
        candidates = [Candidate(target, shelf) for shelf, target in enumerate(self.targets)]
        if clean_margin(self.sample) < -ROUNDS[0].below * self.noise:  # clearly misclassified
            candidates = candidates[:1]
        for round in ROUNDS:
            has_begun = bool(candidates[0].margins)
            contenders = self.unsettled(candidates, round) if has_begun else candidates
            if not contenders:
                break
            allowance = round.share * (self.passes_left - reserved)
            affordable = min(allowance / (SHORTEST_RUN + 1), round.candidates)
            if affordable < 2 and round is not ROUNDS[-1]:  # there would be nothing to choose
                continue
            candidates = contenders[: max(int(affordable), 1)]
            round = round.stretched(self.length)
            round = round.within(allowance - len(candidates), len(candidates))
            if not has_begun:
                round = round._replace(run=round.run._replace(start=Move.CLEAN))
            yield from self.climb(candidates, round)
            if round.draws:
                candidates.sort(key=self.accuracy)
        return candidates[0]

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


def search(sample: Sample, targets: Sequence[int], noise: float, length: float) -> Search:
    """Only the last draw is not quiet, so its point is the result."""
    race = EotRace(sample, targets[:SHELVES], noise, length, passes_left=sample.passes - 1)
    if radii.is_large(sample) and sample.norm not in sparse.NORMS:
        best = yield from race.best_of_all_radii()
    else:
        best = yield from race.race(race.passes_left)
    yield [Run(ONE_DRAW, shelf=best.shelf, origin=best.shelf)]

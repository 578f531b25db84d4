"""One sample's candidate targets, and the successive halving that gives passes to the closest."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, product
from operator import attrgetter
from typing import TypeAlias

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.efforts import Round
from robfast.attacks.run import Move, Outcome, Plan, Run, Sample, Search

Outcomes: TypeAlias = Generator[list[Run], list[Outcome], list[Outcome]]


@dataclass(slots=True)
class Candidate:
    """A wrong class under attack. Its best point so far is kept on `shelf`."""

    target: int
    margin: float  # on the clean image
    shelf: int
    loss: float = -math.inf  # the best so far: minus the margin left

    @property
    def gain(self) -> float:
        """The margin that the runs have removed."""
        return self.margin + self.loss

    @property
    def gap(self) -> float:
        """The margin left, in units of the gain."""
        return -self.loss / self.gain if self.gain > 0 else math.inf


@dataclass(slots=True)
class Candidates:
    sample: Sample
    remaining: list[Candidate] = field(default_factory=list)
    lowest_margin: float = math.inf
    promised_share: float = 0.0  # of a margin: the most that a step from the clean image promised

    def free_shelves(self) -> Iterator[int]:
        taken = {candidate.shelf for candidate in self.remaining}
        return (shelf for shelf in count() if shelf not in taken)

    def keep_best(self, how_many: int) -> None:
        self.remaining = sorted(self.remaining, key=attrgetter("loss"))[-how_many:]

    def enter(self, targets: Iterable[int]) -> list[Candidate]:
        """Adds a candidate for each target, and returns the new ones."""
        scores = self.sample.scores
        label_score = scores[self.sample.label]
        entrants = [
            Candidate(target, margin=label_score - scores[target], shelf=shelf)
            for target, shelf in zip(targets, self.free_shelves(), strict=False)
        ]
        self.remaining += entrants
        return entrants

    @property
    def gap(self) -> float:
        return min(candidate.gap for candidate in self.remaining)

    def __contains__(self, target: int) -> bool:
        return any(candidate.target == target for candidate in self.remaining)

    def attempt(self, chosen: Sequence[Candidate], schedules: Sequence[Annealing]) -> Outcomes:
        """Runs every schedule on every chosen candidate."""
        return self.run(list(product(chosen, schedules)))

    def run(self, pairs: Sequence[tuple[Candidate, Annealing]]) -> Outcomes:
        sample = self.sample
        planned = [
            (candidate, annealing_plan(schedule, sample.has_kinks, sample.norm))
            for candidate, schedule in pairs
        ]
        return self.run_plans(planned)

    def run_plans(self, pairs: Sequence[tuple[Candidate, Plan]]) -> Outcomes:
        """Side by side. A candidate's first run keeps its shelf, and its others take free ones."""
        if not pairs:
            return []
        free_shelves = self.free_shelves()
        runs = []
        previous = None
        for candidate, plan in pairs:
            shelf = next(free_shelves) if candidate is previous else candidate.shelf
            runs.append(
                Run(plan, candidate.target, shelf, origin=candidate.shelf, beat=candidate.loss)
            )
            previous = candidate
        outcomes = yield runs
        for (candidate, _), run, outcome in zip(pairs, runs, outcomes, strict=True):
            self.lowest_margin = min(self.lowest_margin, outcome.margin)
            if run.plan.start == Move.CLEAN and candidate.margin > 0:
                self.promised_share = max(self.promised_share, outcome.promised / candidate.margin)
            if outcome.loss > candidate.loss:
                candidate.loss = outcome.loss
                candidate.shelf = run.shelf
        return outcomes

    def halve(self, rounds: Iterable[Round], roughness: float) -> Search:
        """Successive halving: each round keeps the closest candidates, and gives them its runs."""
        for round in rounds:
            for repeat in range(1, round.repeats + 1):
                limit = round.limit(roughness, repeat)
                close = [candidate for candidate in self.remaining if candidate.gap <= limit]
                if not close:
                    break
                self.remaining = sorted(close, key=attrgetter("gap"))[: round.candidates]
                yield from self.attempt(self.remaining, round.runs_at(roughness))


def shelves_for(rounds: Iterable[Round], classes: int) -> int:
    return max(
        min(round.candidates, classes - 1) * max(len(round.runs), len(round.rough_runs))
        for round in rounds
    )

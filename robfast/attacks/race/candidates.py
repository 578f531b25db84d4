"""One sample's candidate targets, and the successive halving that gives passes to the closest."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, product
from operator import attrgetter
from typing import TypeAlias

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.efforts import Round
from robfast.attacks.run import Outcome, Plan, Run, Sample, Search

Outcomes: TypeAlias = Generator[list[Run], list[Outcome], list[Outcome]]


@dataclass(slots=True)
class Candidate:
    target: int
    margin: float  # on the clean image
    shelf: int
    loss: float = -math.inf  # the best so far: minus the margin left

    @property
    def gain(self) -> float:
        return self.margin + self.loss

    @property
    def gap(self) -> float:
        """The margin left, in units of the margin that the runs have removed."""
        return -self.loss / self.gain if self.gain > 0 else math.inf


@dataclass(slots=True)
class Candidates:
    sample: Sample
    remaining: list[Candidate] = field(default_factory=list)
    lowest_margin: float = math.inf

    def free_shelves(self) -> Iterator[int]:
        taken = {candidate.shelf for candidate in self.remaining}
        return (shelf for shelf in count() if shelf not in taken)

    def keep_best(self, how_many: int) -> None:
        self.remaining = sorted(self.remaining, key=attrgetter("loss"))[-how_many:]

    def enter(self, targets: Iterable[int]) -> list[Candidate]:
        scores, known = self.sample.scores, len(self.remaining)
        own, pairs = (
            scores[self.sample.label],
            zip(list(targets), self.free_shelves(), strict=False),
        )
        self.remaining += [Candidate(t, own - scores[t], shelf) for t, shelf in pairs]
        return self.remaining[known:]

    @property
    def gap(self) -> float:
        return min(candidate.gap for candidate in self.remaining)

    def __contains__(self, target: int) -> bool:
        return any(candidate.target == target for candidate in self.remaining)

    def attempt(self, chosen: Sequence[Candidate], schedules: Sequence[Annealing]) -> Outcomes:
        return self.run(list(product(chosen, schedules)))

    def run(self, pairs: Sequence[tuple[Candidate, Annealing]]) -> Outcomes:
        is_soft, norm = self.sample.has_kinks, self.sample.norm
        return self.run_plans(
            [(c, annealing_plan(schedule, is_soft, norm)) for c, schedule in pairs]
        )

    def run_plans(self, pairs: Sequence[tuple[Candidate, Plan]]) -> Outcomes:
        """Side by side. A candidate's first run keeps its shelf, and its others take free ones."""
        free, runs, last = self.free_shelves(), [], None
        for candidate, plan in pairs:
            shelf, last = next(free) if candidate is last else candidate.shelf, candidate
            runs.append(Run(plan, candidate.target, shelf, candidate.shelf, candidate.loss))
        outcomes = (yield runs) if runs else []
        for (candidate, _), run, outcome in zip(pairs, runs, outcomes, strict=True):
            self.lowest_margin = min(self.lowest_margin, outcome.margin)
            if outcome.loss > candidate.loss:
                candidate.loss, candidate.shelf = outcome.loss, run.shelf
        return outcomes

    def halve(self, rounds: Iterable[Round], roughness: float) -> Search:
        for round in rounds:
            for nth in range(1, round.repeats + 1):
                limit = round.limit(roughness, nth)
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

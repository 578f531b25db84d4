"""One sample's candidate targets, and the successive halving that gives passes to the closest."""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import TypeAlias

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.efforts import Round
from robfast.attacks.run import Outcome, Run, Sample, Search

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

    def enter(self, targets: Iterable[int]) -> list[Candidate]:
        scores, known = self.sample.scores, len(self.remaining)
        own = scores[self.sample.label]
        self.remaining += [
            Candidate(t, own - scores[t], shelf) for shelf, t in enumerate(targets, known)
        ]
        return self.remaining[known:]

    def attempt(self, chosen: Sequence[Candidate], schedules: Sequence[Annealing]) -> Outcomes:
        """Each schedule on each. A candidate's first run keeps its shelf; others take free ones."""
        free = (shelf for shelf in count() if all(shelf != c.shelf for c in self.remaining))
        plans = [
            annealing_plan(schedule, self.sample.has_kinks, self.sample.norm)
            for schedule in schedules
        ]
        runs = [
            Run(
                plan,
                candidate.target,
                next(free) if i else candidate.shelf,
                candidate.shelf,
                candidate.loss,
            )
            for candidate in chosen
            for i, plan in enumerate(plans)
        ]
        outcomes = (yield runs) if runs else []
        for i, outcome in enumerate(outcomes):
            self.lowest_margin = min(self.lowest_margin, outcome.margin)
            if outcome.loss > (candidate := chosen[i // len(plans)]).loss:
                candidate.loss, candidate.shelf = outcome.loss, runs[i].shelf
        return outcomes

    def halve(self, rounds: Iterable[Round], roughness: float) -> Search:
        for round in rounds:
            for nth in range(1, round.repeats + 1):
                limit = round.gap / nth**2 + round.slack * roughness / nth
                close = [candidate for candidate in self.remaining if candidate.gap <= limit]
                if not close:
                    return
                self.remaining = sorted(close, key=attrgetter("gap"))[: round.candidates]
                yield from self.attempt(self.remaining, round.runs)


def shelves_for(rounds: Iterable[Round], classes: int) -> int:
    return max(
        (min(round.candidates, classes - 1) * len(round.runs) for round in rounds), default=1
    )

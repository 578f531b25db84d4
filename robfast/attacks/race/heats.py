"""One sample's arms, and the heats that give its passes to the closest of them."""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import TypeAlias

from robfast.attacks.race.cooling import Cooling, cooling_plan
from robfast.attacks.race.efforts import Heat
from robfast.attacks.run import Outcome, Run, Sample, Search

Outcomes: TypeAlias = Generator[list[Run], list[Outcome], list[Outcome]]


@dataclass(slots=True)
class Arm:
    target: int
    margin: float  # on the clean image
    shelf: int
    loss: float = -math.inf  # the best so far: minus the margin left

    @property
    def gain(self) -> float:
        return self.margin + self.loss

    @property
    def gap(self) -> float:
        return -self.loss / self.gain if self.gain > 0 else math.inf


@dataclass(slots=True)
class Contest:
    sample: Sample
    arms: list[Arm] = field(default_factory=list)
    lowest_margin: float = math.inf

    def enter(self, targets: Iterable[int]) -> list[Arm]:
        scores, known = self.sample.scores, len(self.arms)
        own = scores[self.sample.label]
        self.arms += [Arm(t, own - scores[t], shelf) for shelf, t in enumerate(targets, known)]
        return self.arms[known:]

    def attempt(self, arms: Sequence[Arm], kinds: Sequence[Cooling]) -> Outcomes:
        """Each kind of run on each arm. An arm's first keeps its shelf; others take free ones."""
        free = (shelf for shelf in count() if all(shelf != arm.shelf for arm in self.arms))
        plans = [cooling_plan(kind, self.sample.has_kinks, self.sample.norm) for kind in kinds]
        runs = [
            Run(plan, arm.target, next(free) if i else arm.shelf, arm.shelf, arm.loss)
            for arm in arms
            for i, plan in enumerate(plans)
        ]
        outcomes = (yield runs) if runs else []
        for i, outcome in enumerate(outcomes):
            self.lowest_margin = min(self.lowest_margin, outcome.margin)
            if outcome.loss > (arm := arms[i // len(plans)]).loss:
                arm.loss, arm.shelf = outcome.loss, runs[i].shelf
        return outcomes

    def hold(self, heats: Iterable[Heat], roughness: float) -> Search:
        for heat in heats:
            for nth in range(1, heat.rounds + 1):
                limit = heat.gap / nth**2 + heat.slack * roughness / nth
                close = [arm for arm in self.arms if arm.gap <= limit]
                if not close:
                    return
                self.arms = sorted(close, key=attrgetter("gap"))[: heat.arms]
                yield from self.attempt(self.arms, heat.runs)


def shelves_for(heats: Iterable[Heat], classes: int) -> int:
    return max((min(heat.arms, classes - 1) * len(heat.runs) for heat in heats), default=1)

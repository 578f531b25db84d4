"""One sample's arms, each with the distance at which it expects to meet the boundary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from robfast.attacks.closest.plans import LANDING, PACE, query_plan, tracking_plan
from robfast.attacks.race.cooling import Cooling
from robfast.attacks.race.heats import Outcomes
from robfast.attacks.run import Run, Sample, Search

DOUBT = 2  # a later point replaces a guess that is better by less than so many times its reach
WORTH_LANDING = 2e-4  # a smaller gain is not worth the passes
HALVINGS = 10  # of the range of radii, by Square


class Arm(NamedTuple):
    """A wrong class, and the best point for it. Lengths are in units of the largest radius."""

    target: int
    shelf: int = 0
    distance: float = math.inf  # as the point leads one to expect
    radius: float = 1.0  # of the point's ball
    fools: bool = False


@dataclass(slots=True)
class Field:
    sample: Sample
    arms: dict[int, Arm] = field(default_factory=dict)  # by target
    success: Arm | None = None  # the closest point that fooled, kept in case the leader's does not

    @property
    def ranking(self) -> list[Arm]:
        return sorted(self.arms.values(), key=attrgetter("distance"))

    @property
    def radius(self) -> float:
        """Where to search: only a point within the leader's distance would count."""
        if not self.arms:
            return self.sample.typical_radius
        leader = self.ranking[0]
        return min(leader.distance, (leader.distance + leader.radius) / 2, 1)

    def free_shelves(self) -> Iterator[int]:
        taken = {arm.shelf for arm in (*self.arms.values(), self.success) if arm}
        return (shelf for shelf in count() if shelf not in taken)

    def offer(self, arm: Arm) -> None:
        known = self.arms.get(arm.target)
        bar = known.distance + DOUBT * abs(known.distance - known.radius) if known else math.inf
        if arm.distance < bar:
            self.arms[arm.target] = arm
        if arm.fools and (self.success is None or arm.radius < self.success.radius):
            self.success = arm

    def attempt(
        self, arms: Sequence[Arm], kinds: Sequence[Cooling], pace: float = PACE
    ) -> Outcomes:
        sample, shelves, radius = self.sample, self.free_shelves(), self.radius
        plans = [tracking_plan(kind, sample.has_kinks, sample.norm, pace) for kind in kinds]
        runs = [
            Run(plan, arm.target, next(shelves), arm.shelf, radius=radius)
            for arm in arms
            for plan in plans
        ]
        outcomes = (yield runs) if runs else []
        for run, outcome in zip(runs, outcomes, strict=True):
            fools = max(outcome.logits) > outcome.logits[sample.label]
            self.offer(Arm(run.target, run.shelf, -outcome.loss, outcome.radius, fools))
        return outcomes

    def query(self, queries: int) -> Search:
        """Bisects the radius with Square."""
        high = self.success.radius if self.success else 1.0
        low = min(high, self.sample.typical_radius) / 64
        for nth in range(1, HALVINGS + 1):
            radius = math.sqrt(low * high) if self.success or nth < HALVINGS else high
            run = Run(query_plan(queries), shelf=next(self.free_shelves()), radius=radius)
            (outcome,) = yield [run]
            if outcome.margin < 0:
                target = self.sample.rivals(outcome.logits)[0]
                self.offer(Arm(target, run.shelf, radius, radius, fools=True))
            low, high = (low, radius) if outcome.margin < 0 else (radius, high)

    def land(self) -> Search:
        """The leader first, if it promises to be closer than the success."""
        closer = self.success.radius * (1 - WORTH_LANDING) if self.success else math.inf
        leaders = [arm for arm in self.ranking[:1] if arm.distance < closer and arm.radius < 1]
        for arm in filter(None, (*leaders, self.success)):
            shelf = next(self.free_shelves())
            yield [Run(LANDING, arm.target, shelf, arm.shelf, radius=arm.radius)]

"""One sample's closest point for each target, and how far it expects the boundary to be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from robfast.attacks.closest.plans import COPY, LANDING, PACE, query_plan, tracking_plan
from robfast.attacks.race.annealing import Annealing
from robfast.attacks.race.candidates import Outcomes
from robfast.attacks.run import Outcome, Run, Sample, Search

DOUBT = 2  # a later point replaces a guess that is better by less than so many times its reach
WORTH_LANDING = 2e-4  # a smaller gain is not worth the passes
HALVINGS = 10  # of the range of radii, by Square


def fools(sample: Sample, outcome: Outcome) -> bool:
    return bool(logits := outcome.logits) and max(logits) > logits[sample.label]


class ClosestPoint(NamedTuple):
    """The best point for a wrong class. Lengths are in units of the largest radius."""

    target: int
    shelf: int = 0
    distance: float = math.inf  # as the point leads one to expect
    radius: float = 1.0  # of the point's ball
    fools: bool = False


@dataclass(slots=True)
class ClosestPoints:
    sample: Sample
    by_target: dict[int, ClosestPoint] = field(default_factory=dict)
    success: ClosestPoint | None = None  # the closest that fooled, in case the leader does not

    @property
    def ranking(self) -> list[ClosestPoint]:
        return sorted(self.by_target.values(), key=attrgetter("distance"))

    @property
    def radius(self) -> float:
        """Where to search: only a point within the leader's distance would count."""
        if not self.by_target:
            return self.sample.typical_radius
        leader = self.ranking[0]
        return min(leader.distance, (leader.distance + leader.radius) / 2, 1)

    def free_shelves(self) -> Iterator[int]:
        taken = {point.shelf for point in (*self.by_target.values(), self.success) if point}
        return (shelf for shelf in count() if shelf not in taken)

    def offer(self, point: ClosestPoint) -> None:
        known = self.by_target.get(point.target)
        bar = known.distance + DOUBT * abs(known.distance - known.radius) if known else math.inf
        if point.distance < bar:
            self.by_target[point.target] = point
        if point.fools and (self.success is None or point.radius < self.success.radius):
            self.success = point

    def attempt(
        self, points: Sequence[ClosestPoint], schedules: Sequence[Annealing], pace: float = PACE
    ) -> Outcomes:
        sample, shelves, radius = self.sample, self.free_shelves(), self.radius
        plans = [
            tracking_plan(schedule, sample.has_kinks, sample.norm, pace) for schedule in schedules
        ]
        runs = [
            Run(plan, point.target, next(shelves), point.shelf, radius=radius)
            for point in points
            for plan in plans
        ]
        outcomes = (yield runs) if runs else []
        for run, outcome in zip(runs, outcomes, strict=True):
            found = run.target, run.shelf, -outcome.loss, outcome.radius
            self.offer(ClosestPoint(*found, fools(sample, outcome)))
        return outcomes

    def adopt(self, point: ClosestPoint) -> Search:
        """As the only leader. It is copied from a shelf that other runs will use."""
        shelf = next(self.free_shelves())
        yield [Run(COPY, 0, shelf, point.shelf, radius=point.radius)]
        self.by_target = {}
        self.offer(point._replace(shelf=shelf))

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
                self.offer(ClosestPoint(target, run.shelf, radius, radius, fools=True))
            low, high = (low, radius) if outcome.margin < 0 else (radius, high)

    def land(self) -> Search:
        """Offers points for verification: the leader first, if it promises to be the closer."""
        closer = self.success.radius * (1 - WORTH_LANDING) if self.success else math.inf
        leaders = [
            point for point in self.ranking[:1] if point.distance < closer and point.radius < 1
        ]
        for point in filter(None, (*leaders, self.success)):
            shelf = next(self.free_shelves())
            yield [Run(LANDING, point.target, shelf, point.shelf, radius=point.radius)]

"""A race whose runs carry their own radius, and move it towards the boundary as they go. They are
quiet, so a success ends nothing. Only the last run offers its points for verification."""

from dataclasses import dataclass, field
from functools import cached_property, partial

from robfast.attacks.closest.at_radius import first_success, quietly
from robfast.attacks.closest.candidates import ClosestPoint, ClosestPoints
from robfast.attacks.closest.plans import (
    ANNEAL,
    COPY,
    EFFORTS,
    FIRST_PACE,
    FIRST_SEARCH,
    OFFER,
    OPENING,
    Effort,
    tracking_plan,
)
from robfast.attacks.closest.proxy import bisect_radius
from robfast.attacks.race import Race, graded, masking, radii, sparse
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.targets import distance, nearest_first, risen, within_reach
from robfast.attacks.run import Attack, Move, Note, Run, Sample, Search
from robfast.core.settings import choose
from robfast.core.verdict import size_of

REVISION = 4  # change it whenever the same settings give other results
CHALLENGES = 20
NEAR_LARGEST = 0.5  # of max_eps
FURTHEST_INSIDE = 0.5  # the share of the best distance that one challenge may take off
NEWCOMERS = 2  # targets that may join from beyond the reach, since the opening raised them
FIRST_SEARCHES, FAR = 4, 10  # a search that changed the radius by this factor is repeated
BEYOND = 1.04  # times max_eps: from further, a last round is unlikely to come within it


@dataclass(frozen=True, kw_only=True)
class Closest(Attack):
    effort: str = "standard"

    def __post_init__(self) -> None:
        _ = self.budget

    @cached_property
    def budget(self) -> Effort:
        return choose("effort", self.effort, EFFORTS)

    @property
    def usual_steps(self) -> int:
        return self.race.usual_steps

    @property
    def usual_gradients(self) -> int:
        return sum(kind.steps + kind.finish for round in self.budget.rounds for kind in round.runs)

    @property
    def needs_survey(self) -> bool:
        return True

    @property
    def revision(self) -> int:
        return REVISION * self.race.revision

    @cached_property
    def race(self) -> Race:
        return Race(effort=self.effort)

    def shelves(self, classes: int) -> int:
        return self.own_shelves(classes) + self.race.shelves(classes)

    def for_proxy(self) -> Attack:
        return ClosestByProxy(effort=self.effort)

    def own_shelves(self, classes: int) -> int:
        most = max(round.candidates * (1 + len(round.runs)) for round in self.budget.rounds)
        opened = min(self.budget.targets + NEWCOMERS, classes - 1)
        return 2 + max(opened, len(masking.TRIALS), most)

    def race_inside(self, sample: Sample) -> Search:
        """What `evaluate` runs, without its audit and its fallback to queries."""
        if sample.is_graded:
            yield from graded.search(sample, self.race.budget)
            return
        race = partial(self.race.race, targets=nearest_first(sample))
        candidates = Candidates(sample)
        yield from race(candidates)
        yield from radii.descend(race, candidates)

    def challenge(self, points: ClosestPoints) -> Search:
        """Runs the race just inside the closest point, so that a curve finds what `evaluate` would.
        Each success is then followed to the boundary. A series of them shows that this gains
        little, so the race then goes further inside each time."""
        sample = points.sample
        first_shelf = self.own_shelves(len(sample.logits))
        least = self.budget.inside
        successes = 0  # in a row
        for _ in range(CHALLENGES):
            inside = min(least * max(successes, 1), FURTHEST_INSIDE)
            radius = min(points.ranking[0].distance * (1 - inside), 1)
            if radius <= 0:
                return
            search = self.race_inside(radii.at_radius(sample, radius))
            found = yield from first_success(search, sample, radius, first_shelf)
            if found is None and points.success is None and NEAR_LARGEST < radius < 1:
                # The boundary may be further than expected, so this is what `evaluate` would try.
                search = self.race_inside(radii.at_radius(sample, 1))
                found = yield from first_success(search, sample, 1, first_shelf)
            if found is None:
                if inside == least:
                    return
                successes = 0
                continue
            successes += 1
            yield from points.adopt(found)
            for schedule in (FIRST_SEARCH._replace(start=Move.SHELF, size=1), ANNEAL):
                yield from points.attempt(points.ranking[:1], [schedule])

    def shelves_in(self, norm: str, classes: int) -> int:
        return self.own_shelves(classes) + self.race.shelves_in(norm, classes)

    def fewest_pixels(self, sample: Sample) -> Search:
        """The race at doubling sizes until one succeeds, and then at bisected ones."""
        fails, succeeds, found = 0, int(sample.eps) + 1, 0
        while succeeds - fails > 1:
            size = (fails + succeeds) // 2 if found else min(max(2 * fails, 1), succeeds - 1)
            search, radius = (
                self.race.search(sample._replace(eps=size)),
                min((size + 0.5) / sample.eps, 1),
            )
            if point := (yield from first_success(search, sample, radius, first_shelf=2)):
                yield [Run(COPY, shelf=found % 2, origin=point.shelf)]
                succeeds, found = size, found + 1
            else:
                fails = size
        for nth in range(found - 1, max(found - 3, -1), -1):  # the one before, in case of rounding
            yield [Run(OFFER, shelf=2, origin=nth % 2)]

    def search(self, sample: Sample) -> Search:
        if sample.norm in sparse.NORMS:
            yield from self.fewest_pixels(sample)
            return
        targets, points = nearest_first(sample)[: self.budget.targets], ClosestPoints(sample)
        nearest = targets[0]
        for _ in range(FIRST_SEARCHES):
            start = points.radius
            outcomes = yield from points.attempt(
                [ClosestPoint(nearest)], [FIRST_SEARCH], FIRST_PACE
            )
            if start / FAR < points.radius < start * FAR:
                break
        fault, scale = None, size_of(sample.scores)
        if not masking.kept_promise(outcomes[0], 10, scale):
            trials = masking.diagnose(nearest, scale, first_shelf=1)
            fault = yield from quietly(trials, min(points.radius, sample.typical_radius))
        if fault is Note.MISLEADING_GRADIENT and sample.has_counted_scores:
            fault = None

        reach = self.budget.reach * distance(sample, nearest)
        near = within_reach(sample, targets, 1, reach)
        outcomes += yield from points.attempt(list(map(ClosestPoint, near)), [OPENING])
        newcomers = risen(sample, outcomes, [nearest, *near], leaders=1)[:NEWCOMERS]
        yield from points.attempt(list(map(ClosestPoint, newcomers)), [OPENING])

        for round in self.budget.rounds if points.by_target else ():
            first, *rest = points.ranking[: round.candidates]
            if first.radius == 1 and first.distance > BEYOND + 2 * round.within:
                break
            limit = min(first.distance, 1) * (1 + round.within)
            kept = [first, *(point for point in rest if point.distance <= limit)]
            points.by_target = {point.target: point for point in kept}
            yield from points.attempt(kept, round.runs)
        if points.by_target and not fault:
            yield from self.challenge(points)
        if fault:
            sample.notes.add(fault)
            yield from points.query(self.budget.queries)
        yield from points.land()


class ClosestByProxy(Closest):
    name = "closest"

    def search(self, sample: Sample) -> Search:
        if sample.norm in sparse.NORMS:
            yield from self.fewest_pixels(sample)
        else:
            yield from bisect_radius(sample, self.effort)


@dataclass(frozen=True)
class Pilot(Attack):
    """Finds roughly how far the boundary is, before the model is calibrated."""

    start: float
    radii: list[float] = field(default_factory=list)

    def search(self, sample: Sample) -> Search:
        plan = tracking_plan(FIRST_SEARCH._replace(steps=10), False, sample.norm, FIRST_PACE)
        (outcome,) = yield [Run(plan, sample.rivals(sample.logits)[0], radius=self.start)]
        if outcome.promised > 0:
            self.radii.append(outcome.radius)

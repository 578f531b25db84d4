"""The search behind `curve`: each sample's closest adversarial point. See docs/curve.md.

It is a race whose runs carry their own radius, and move it towards the boundary as they go. They
are quiet, so a success ends nothing. Only the last run offers its points for verification."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import count
from operator import attrgetter
from typing import NamedTuple, TypeVar
from zlib import crc32

from robfast.attacks.race import masking
from robfast.attacks.race.cooling import Cooling, cooling_plan
from robfast.attacks.race.heats import Outcomes
from robfast.attacks.race.search import by_distance, distance
from robfast.attacks.run import Attack, Judge, Move, Outcome, Plan, Run, Sample, Search, Step
from robfast.attacks.square import square_plan
from robfast.core import losses
from robfast.core.settings import choose
from robfast.core.threat import NORMS
from robfast.core.verdict import size_of

T = TypeVar("T")


class Round(NamedTuple):
    """The closest `arms` arms get all the `runs`, if they are within this share of the leader."""

    within: float
    arms: int
    runs: tuple[Cooling, ...]


class Effort(NamedTuple):
    targets: int
    rounds: tuple[Round, ...]
    queries: int  # of Square at each radius, if the gradients fail


SCOUT = Cooling(6, noise=0, start=Move.CLEAN)
OPENING = Cooling(2, soft=0.6, noise=0, start=Move.CLEAN)
POLISH = Cooling(5, size=1.2, soft=0.6, noise=0)
ANNEAL = Cooling(14, relaxation=0.1, finish=3)
HOP = Cooling(24, size=1, soft=0.3, noise=1, relaxation=0.25, momentum=0.6, finish=8)
EFFORTS = {"standard": Effort(9, (Round(0.5, 3, (POLISH,)), Round(0.1, 2, (ANNEAL,)), Round(0.02, 1, (HOP,))), 500)}
REACH = 3.0
HOT = 0.5  # the share of a run with noise in which its radius is held
TRACK = 1.0
WORTH_LANDING = 2e-4  # a smaller gain is not worth the passes
HALVINGS = 10  # of the range of radii, by Square

# From the best point, outwards by ever larger shares, until the model itself is fooled.
LANDING = Plan(
    [Step(min(0.002 + 2 * share, 1), track=1, grow=share) for share in (5e-5 * 2**i for i in range(20))],
    losses.targeted_margin,
    Move.SHELF,
    unsquashed=True,
)


@cache
def tracking_plan(kind: Cooling, has_kinks: bool, norm: str) -> Plan:
    plan, steps = cooling_plan(kind, has_kinks, norm), list[Step]()
    for i, step in enumerate(plan.steps):
        is_hot = step.judge == Judge.NONE or (kind.noise > 0 and i < HOT * kind.steps)
        steps.append(step._replace(track=0 if is_hot and i else TRACK))
    steps[0] = steps[0]._replace(judge=Judge.NONE)  # its point may be of another radius
    return replace(plan, steps=steps, quiet=True)


@cache
def quiet_plan(plan: Plan) -> Plan:
    return replace(plan, quiet=True)


@cache
def query_plan(queries: int) -> Plan:
    return quiet_plan(square_plan(queries, losses.margin, 5000 / queries, unsquashed=True))


def quietly(
    search: Generator[list[Run], list[Outcome], T], radius: float
) -> Generator[list[Run], list[Outcome], T]:
    try:
        runs = next(search)
        while True:
            changed = [run._replace(plan=quiet_plan(run.plan), radius=radius) for run in runs]
            runs = search.send((yield changed))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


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
        leader = self.ranking[0]
        return min(leader.distance, (leader.distance + leader.radius) / 2, 1)

    def free_shelves(self) -> Iterator[int]:
        taken = {arm.shelf for arm in (*self.arms.values(), self.success) if arm}
        return (shelf for shelf in count() if shelf not in taken)

    def offer(self, arm: Arm) -> None:
        if arm.distance < self.arms.get(arm.target, Arm(0)).distance:
            self.arms[arm.target] = arm
        if arm.fools and (self.success is None or arm.radius < self.success.radius):
            self.success = arm

    def attempt(self, arms: Sequence[Arm], kinds: Sequence[Cooling], radius: float) -> Outcomes:
        sample, shelves = self.sample, self.free_shelves()
        plans = [tracking_plan(kind, sample.has_kinks, sample.norm) for kind in kinds]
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
                self.offer(Arm(self.sample.rivals(outcome.logits)[0], run.shelf, radius, radius, True))
            low, high = (low, radius) if outcome.margin < 0 else (radius, high)

    def land(self) -> Search:
        """The leader first, if it promises to be closer than the success."""
        closer = self.success.radius * (1 - WORTH_LANDING) if self.success else math.inf
        leaders = [arm for arm in self.ranking[:1] if arm.distance < closer and arm.radius < 1]
        for arm in filter(None, (*leaders, self.success)):
            yield [Run(LANDING, arm.target, next(self.free_shelves()), arm.shelf, radius=arm.radius)]


@dataclass(frozen=True, kw_only=True)
class Closest(Attack):
    effort: str = "standard"

    def __post_init__(self) -> None:
        _ = self.budget

    @cached_property
    def budget(self) -> Effort:
        return choose("effort", self.effort, EFFORTS)

    @property
    def usual_gradients(self) -> int:
        return sum(kind.steps + kind.finish for round in self.budget.rounds for kind in round.runs)

    @property
    def needs_survey(self) -> bool:
        return True

    @property
    def revision(self) -> int:
        """A digest of every table, and of every step that they stand for."""
        kinds = [SCOUT, OPENING, *(kind for round in self.budget.rounds for kind in round.runs)]
        plans = [tracking_plan(k, kinks, n) for k in kinds for kinks in (True, False) for n in NORMS]
        steps = [(plan.steps, plan.beta_scale) for plan in (*plans, LANDING)]
        return crc32(repr((self.budget, steps, REACH, HALVINGS)).encode())

    def shelves(self, classes: int) -> int:
        most = max(round.arms * (1 + len(round.runs)) for round in self.budget.rounds)
        return 1 + max(min(self.budget.targets + 2, classes - 1) + len(masking.TRIALS), most)

    def search(self, sample: Sample) -> Search:
        (nearest, *others), race = by_distance(sample)[: self.budget.targets], Field(sample)
        outcomes = yield from race.attempt([Arm(nearest)], [SCOUT], sample.typical_radius)
        fault, scale = None, size_of(sample.scores)
        radius = race.radius if race.arms else sample.typical_radius
        if not masking.kept_promise(outcomes[0], 10, scale):
            trials = masking.diagnose(nearest, scale, first_shelf=1)
            fault = yield from quietly(trials, min(radius, sample.typical_radius))

        reach = REACH * distance(sample, nearest)
        targets = [t for t in others if t == others[0] or distance(sample, t) <= reach]
        outcomes += yield from race.attempt(list(map(Arm, targets)), [OPENING], radius)
        risen = {sample.rivals(outcome.logits)[0] for outcome in outcomes} - {nearest, *targets}
        yield from race.attempt(list(map(Arm, sorted(risen)[:2])), [OPENING], radius)

        for round in self.budget.rounds if race.arms else ():
            first, *rest = race.ranking[: round.arms]
            if first.radius == 1 and first.distance > 1 + 2 * round.within:  # beyond max_eps
                break
            limit = min(first.distance, 1) * (1 + round.within)
            arms = [first, *(arm for arm in rest if arm.distance <= limit)]
            race.arms = {arm.target: arm for arm in arms}
            yield from race.attempt(arms, round.runs, race.radius)
        if fault:
            sample.notes.add(fault)
            yield from race.query(self.budget.queries)
        yield from race.land()


@dataclass(frozen=True)
class Pilot(Attack):
    """Finds roughly how far the boundary is, before there is a survey."""

    start: float
    radii: list[float] = field(default_factory=list)

    def search(self, sample: Sample) -> Search:
        plan = tracking_plan(SCOUT._replace(steps=10), False, sample.norm)
        (outcome,) = yield [Run(plan, sample.rivals(sample.logits)[0], radius=self.start)]
        if outcome.promised > 0 and outcome.logits:
            self.radii.append(outcome.radius)

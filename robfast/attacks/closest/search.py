"""A race whose runs carry their own radius, and move it towards the boundary as they go. They are
quiet, so a success ends nothing. Only the last run offers its points for verification."""

from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import TypeVar
from zlib import crc32

from robfast.attacks.closest.field import DOUBT, HALVINGS, WORTH_LANDING, Arm, Field
from robfast.attacks.closest.plans import (
    EFFORTS,
    LANDING,
    OPENING,
    SCOUT,
    SCOUTING_PACE,
    Effort,
    tracking_plan,
)
from robfast.attacks.race import masking
from robfast.attacks.race.search import by_distance, distance
from robfast.attacks.run import Attack, Outcome, Run, Sample, Search
from robfast.core.settings import choose
from robfast.core.threat import NORMS
from robfast.core.verdict import size_of

T = TypeVar("T")
NEWCOMERS = 2  # targets that may join from beyond the reach, since the opening raised them
SCOUTS, FAR = 4, 10  # a scout that moved the radius so many times may not have arrived
BEYOND = 1.04  # times max_eps: from further, a last round is unlikely to come within it


def quietly(
    search: Generator[list[Run], list[Outcome], T], radius: float
) -> Generator[list[Run], list[Outcome], T]:
    try:
        runs = next(search)
        while True:
            changed = [run._replace(plan=run.plan.quietly, radius=radius) for run in runs]
            runs = search.send((yield changed))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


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
        plans = [tracking_plan(*key) for key in product(kinds, (True, False), NORMS)]
        steps = [(plan.steps, plan.beta_scale) for plan in (*plans, LANDING)]
        constants = SCOUTING_PACE, SCOUTS, FAR, NEWCOMERS, BEYOND
        return crc32(repr((self.budget, steps, constants, DOUBT, WORTH_LANDING, HALVINGS)).encode())

    def shelves(self, classes: int) -> int:
        most = max(round.arms * (1 + len(round.runs)) for round in self.budget.rounds)
        opened = min(self.budget.targets + NEWCOMERS, classes - 1)
        return 2 + max(opened, len(masking.TRIALS), most)

    def search(self, sample: Sample) -> Search:
        (nearest, *others), race = by_distance(sample)[: self.budget.targets], Field(sample)
        for _ in range(SCOUTS):
            start = race.radius
            outcomes = yield from race.attempt([Arm(nearest)], [SCOUT], SCOUTING_PACE)
            if start / FAR < race.radius < start * FAR:
                break
        fault, scale = None, size_of(sample.scores)
        if not masking.kept_promise(outcomes[0], 10, scale):
            trials = masking.diagnose(nearest, scale, first_shelf=1)
            fault = yield from quietly(trials, min(race.radius, sample.typical_radius))

        reach = self.budget.reach * distance(sample, nearest)
        targets = [t for t in others if t == others[0] or distance(sample, t) <= reach]
        outcomes += yield from race.attempt(list(map(Arm, targets)), [OPENING])
        risen = {sample.rivals(outcome.logits)[0] for outcome in outcomes} - {nearest, *targets}
        yield from race.attempt(list(map(Arm, sorted(risen)[:NEWCOMERS])), [OPENING])

        for round in self.budget.rounds if race.arms else ():
            first, *rest = race.ranking[: round.arms]
            if first.radius == 1 and first.distance > BEYOND + 2 * round.within:
                break
            limit = min(first.distance, 1) * (1 + round.within)
            arms = [first, *(arm for arm in rest if arm.distance <= limit)]
            race.arms = {arm.target: arm for arm in arms}
            yield from race.attempt(arms, round.runs)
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
        plan = tracking_plan(SCOUT._replace(steps=10), False, sample.norm, SCOUTING_PACE)
        (outcome,) = yield [Run(plan, sample.rivals(sample.logits)[0], radius=self.start)]
        if outcome.promised > 0:
            self.radii.append(outcome.radius)

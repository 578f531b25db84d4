"""The race: passes go to the (sample, target) pairs closest to falling. See docs/race.md."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import attrgetter
from zlib import crc32

from robfast.attacks.race import audit, expected, masking, queries
from robfast.attacks.race.cooling import cooling_plan
from robfast.attacks.race.efforts import (
    AUDIT_HEATS,
    COURSES,
    EFFORTS,
    REOPENING,
    SCATTER,
    SCATTERED,
    SOUNDING,
    VERTEX,
    Effort,
    Heat,
)
from robfast.attacks.race.heats import Contest, Outcomes, shelves_for
from robfast.attacks.run import Attack, Outcome, Run, Sample, Search
from robfast.core.settings import choose
from robfast.core.verdict import size_of

NEWCOMERS = 3  # targets that may join from beyond the nearest, since the opening raised them
LINEAR = 1e-4  # below this roughness there are no basins to hop between
ROUGHEST = 15.0  # at this, the opening says too little to leave out any target
WITHOUT_SOFT_SLOPES = 4  # roughness then counts so many times: short runs end further from the best
WITH_A_GOAL = 4  # the least roughness: for several classes to give way at once takes many steps


def distance(sample: Sample, target: int) -> float:
    """The clean margin, in units of how far noise moves it."""
    return (sample.scores[sample.label] - sample.scores[target]) / sample.spreads[target]


def by_distance(sample: Sample) -> list[int]:
    """The wrong classes, nearest first. A low logit with a steep slope may be the nearest."""
    own = sample.scores[sample.label]
    return sample.rivals(
        [(z - own) / s for z, s in zip(sample.scores, sample.spreads, strict=True)]
    )


def roughness_of(sounding: Outcome) -> float:
    """The odds against a gradient's direction lasting for one step."""
    kept = 1 - sounding.bend
    return min(sounding.bend / kept, ROUGHEST) if kept > 0 else ROUGHEST


@dataclass(frozen=True, kw_only=True)
class Race(Attack):
    """The default attack. `effort` is "fast", "standard" or "thorough"."""

    effort: str = "standard"

    def __post_init__(self) -> None:
        _ = self.budget

    @cached_property
    def budget(self) -> Effort:
        return choose("effort", self.effort, EFFORTS)

    @property
    def usual_gradients(self) -> int:
        return self.budget.usual_gradients

    @property
    def needs_survey(self) -> bool:
        return True

    @property
    def draws(self) -> int:
        return 1

    @property
    def heats(self) -> list[Heat]:
        """In every norm, and with the audit's."""
        own = (heat for course in COURSES.values() for heat in course.heats(self.budget))
        return [*own, *AUDIT_HEATS, self.budget.audit]

    @property
    def revision(self) -> int:
        """A digest of every table, and of every step that they stand for."""
        kinds = [
            SOUNDING,
            VERTEX,
            REOPENING,
            SCATTER,
            *(kind for heat in self.heats for kind in heat.runs),
        ]
        kinds += [course.opening for course in COURSES.values()]
        plans = [cooling_plan(*key) for key in product(kinds, (True, False), COURSES)]
        steps = [(p.steps, p.beta_scale) for p in (*plans, *audit.OTHER_KINDS, *masking.TRIALS)]
        constants = NEWCOMERS, LINEAR, ROUGHEST, WITHOUT_SOFT_SLOPES, WITH_A_GOAL, SCATTERED
        others = expected.LEGS, expected.FAR, queries.ROUNDS, queries.AREAS, queries.PATIENCE
        return crc32(repr((self.budget, self.heats, steps, constants, others)).encode())

    def dwells_on(self, seed: int, index: int) -> bool:
        return audit.is_drawn(seed, index, self.budget)

    def shelves(self, classes: int) -> int:
        opened = min(self.budget.targets + NEWCOMERS, classes - 1)
        return max(opened + len(masking.TRIALS), shelves_for(self.heats, classes))

    def open(self, contest: Contest, targets: list[int]) -> Outcomes:
        """A short run for each target within reach, and two true steps for the nearest."""
        sample, nearest = contest.sample, contest.enter(targets[:1])
        opening = [COURSES[sample.norm].opening]
        if sample.has_kinks:  # most samples that fall at all fall here
            yield from contest.attempt(nearest, opening)
        outcomes = yield from contest.attempt(nearest, [SOUNDING])
        roughness = roughness_of(outcomes[0])
        reach = self.budget.reach + roughness if roughness < ROUGHEST else math.inf
        while waiting := targets[len(contest.arms) :]:
            gain = max(arm.gain / sample.spreads[arm.target] for arm in contest.arms)
            near = [t for t in waiting if t == targets[1] or not distance(sample, t) > reach * gain]
            if not near:
                break
            outcomes += yield from contest.attempt(contest.enter(near), opening)
        risen = {t for outcome in outcomes for t in outcome.leaders(sample.label)}
        newcomers = contest.enter(
            sorted(t for t in risen.difference(targets) if sample.scores[t] > -math.inf)[:NEWCOMERS]
        )
        return outcomes + (yield from contest.attempt(newcomers, opening))

    def search(self, sample: Sample) -> Search:
        budget, contest = self.budget, Contest(sample)
        rivals = by_distance(sample)
        targets = rivals[: budget.targets]
        if sample.noise is not None:
            yield from expected.search(sample, targets, sample.noise, budget.length)
            return
        outcomes = yield from self.open(contest, targets)
        roughness = roughness_of(outcomes[0])

        fault = None
        scale = size_of(sample.scores)
        opened = {arm.target: outcome for arm, outcome in zip(contest.arms, outcomes, strict=True)}
        if suspects := [t for t in opened if not masking.kept_promise(opened[t], 10, scale)]:
            if fault := (yield from masking.diagnose(suspects[0], scale, len(contest.arms))):
                sample.notes.add(fault)
            # The opening told nothing, so every target starts again from a random point.
            contest.enter(t for t in targets if t not in opened)
            yield from contest.attempt(contest.arms, [REOPENING])
            roughness = ROUGHEST
        elif sample.norm != "Linf" and not sample.has_kinks and roughness >= LINEAR:
            contest.enter(t for t in targets if t not in opened)
            yield from contest.attempt(contest.arms, [SCATTER])
            roughness = max(roughness, SCATTERED)
        roughness *= 1 if sample.has_kinks else WITHOUT_SOFT_SLOPES
        roughness = max(roughness, WITH_A_GOAL * sample.has_goal)
        if roughness < LINEAR and sample.norm != "Linf":  # where the opening's step is not one
            yield from contest.attempt(contest.arms, [VERTEX])
        heats = COURSES[sample.norm].heats(budget)
        yield from contest.hold(heats[:2] if roughness < LINEAR else heats, roughness)

        if sample.is_obstructed:
            yield from queries.finish(max(contest.arms, key=attrgetter("loss")))
        if fault:
            yield [Run(masking.fallback_plan())]
        elif contest.lowest_margin > 0:  # else it has a thin success, and was not given up on
            yield from audit.audit(sample, rivals, roughness, budget)

"""The race: passes go to the (sample, target) pairs closest to falling. See docs/race.md."""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from robfast.attacks.race import audit, eot, masking, queries
from robfast.attacks.race.candidates import Candidates, Outcomes, shelves_for
from robfast.attacks.race.efforts import (
    AUDIT_ROUNDS,
    BY_NORM,
    EFFORTS,
    PROBE,
    REOPENING,
    SCATTER,
    SCATTERED,
    VERTEX,
    Effort,
    settings_for,
)
from robfast.attacks.race.targets import nearest_first, risen, within_reach
from robfast.attacks.run import Attack, Outcome, Run, Sample, Search
from robfast.core.settings import choose
from robfast.core.verdict import size_of

# Change these whenever tests/attacks/pinned.json does.
REVISIONS = {"fast": 210777437, "standard": 3812586885, "thorough": 469202389}
NEWCOMERS = 3  # targets that may join from beyond the nearest, since the opening raised them
LINEAR = 1e-4  # below this roughness there are no other local maxima for restarts to find
ROUGHEST = 15.0  # at this, the opening says too little to leave out any target
WITHOUT_SOFT_SLOPES = 4  # roughness then counts so many times: short runs end further from the best
WITH_A_GOAL = 4  # the least roughness: for several classes to give way at once takes many steps


def roughness_of(probe: Outcome) -> float:
    """Roughness is b / (1 − b), where b measures how much the gradient turns after one step. It is
    0 for a linear model."""
    kept = 1 - probe.bend
    return min(probe.bend / kept, ROUGHEST) if kept > 0 else ROUGHEST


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
    def revision(self) -> int:
        return REVISIONS[self.effort.strip().lower()]

    def dwells_on(self, seed: int, index: int) -> bool:
        return audit.is_drawn(seed, index, self.budget)

    def shelves(self, classes: int) -> int:
        opened = min(self.budget.targets + NEWCOMERS, classes - 1)
        rounds = [r for settings in BY_NORM.values() for r in settings.rounds(self.budget)]
        rounds += [*AUDIT_ROUNDS, self.budget.audit]
        return max(opened + len(masking.TRIALS), shelves_for(rounds, classes))

    def open(self, candidates: Candidates, targets: list[int]) -> Outcomes:
        """A short run for each target within reach, and two true steps for the nearest."""
        sample, nearest = candidates.sample, candidates.enter(targets[:1])
        opening, entered = [settings_for(sample.norm).opening], candidates.remaining
        if sample.has_kinks:  # most samples that fall at all fall here
            yield from candidates.attempt(nearest, opening)
        outcomes = yield from candidates.attempt(nearest, [PROBE])
        roughness = roughness_of(outcomes[0])
        reach = self.budget.reach + roughness if roughness < ROUGHEST else math.inf
        while True:
            gain = max(c.gain / sample.spreads[c.target] for c in entered)
            if not (near := within_reach(sample, targets, len(entered), reach * gain)):
                break
            outcomes += yield from candidates.attempt(candidates.enter(near), opening)
        newcomers = candidates.enter(risen(sample, outcomes, targets, leaders=2)[:NEWCOMERS])
        return outcomes + (yield from candidates.attempt(newcomers, opening))

    def search(self, sample: Sample) -> Search:
        budget, candidates = self.budget, Candidates(sample)
        rivals = nearest_first(sample)
        targets = rivals[: budget.targets]
        if sample.noise is not None:
            yield from eot.search(sample, targets, sample.noise, budget.length)
            return
        outcomes = yield from self.open(candidates, targets)
        roughness = roughness_of(outcomes[0])

        fault = None
        scale = size_of(sample.scores)
        opened = {
            c.target: outcome for c, outcome in zip(candidates.remaining, outcomes, strict=True)
        }
        if suspects := [t for t in opened if not masking.kept_promise(opened[t], 10, scale)]:
            if fault := (
                yield from masking.diagnose(suspects[0], scale, len(candidates.remaining))
            ):
                sample.notes.add(fault)
            # The opening told nothing, so every target starts again from a random point.
            candidates.enter(t for t in targets if t not in opened)
            yield from candidates.attempt(candidates.remaining, [REOPENING])
            roughness = ROUGHEST
        elif sample.norm != "Linf" and not sample.has_kinks and roughness >= LINEAR:
            candidates.enter(t for t in targets if t not in opened)
            yield from candidates.attempt(candidates.remaining, [SCATTER])
            roughness = max(roughness, SCATTERED)
        roughness *= 1 if sample.has_kinks else WITHOUT_SOFT_SLOPES
        roughness = max(roughness, WITH_A_GOAL * sample.has_goal)
        if roughness < LINEAR and sample.norm != "Linf":  # in L∞ the opening was that step
            yield from candidates.attempt(candidates.remaining, [VERTEX])
        rounds = settings_for(sample.norm).rounds(budget)
        yield from candidates.halve(rounds[:2] if roughness < LINEAR else rounds, roughness)

        if sample.is_obstructed:
            yield from queries.finish(max(candidates.remaining, key=attrgetter("loss")))
        if fault:
            yield [Run(masking.fallback_plan())]
        elif candidates.lowest_margin > 0:  # else it has a thin success, and was not given up on
            yield from audit.audit(sample, rivals, roughness, budget)

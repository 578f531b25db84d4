"""The race: passes go to the (sample, target) pairs closest to falling. See docs/race.md."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from operator import attrgetter

from robfast.attacks.race import audit, eot, graded, masking, queries, sparse
from robfast.attacks.race.candidates import Candidates, shelves_for
from robfast.attacks.race.efforts import (
    AUDIT_ROUNDS,
    BY_NORM,
    EFFORTS,
    PROBE,
    REOPENING,
    SCATTER,
    SCATTERED,
    VERTEX,
    WITHOUT_SOFT_SLOPES,
    Effort,
    settings_for,
)
from robfast.attacks.race.targets import distance, nearest_first, risen, within_reach
from robfast.attacks.run import Attack, Note, Outcome, Run, Sample, Search
from robfast.core.settings import choose
from robfast.core.verdict import size_of

# Change this whenever tests/attacks/pinned.json does.
REVISION = 3
PREVIOUS = {"fast": 210777437, "standard": 3812586885, "thorough": 469202389}
NEWCOMERS = 3  # targets that may join from beyond the nearest, since the opening raised them
LINEAR = 1e-4  # below this roughness there are no other local maxima for restarts to find
ROUGHEST = 15.0  # at this, the opening says too little to leave out any target
UNSMOOTHED = 4  # roughness then counts so many times: short runs end further from the best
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
    def usual_steps(self) -> int:
        return 300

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
        return REVISION

    @property
    def previous_revision(self) -> int:
        return PREVIOUS[self.effort.strip().lower()]

    def dwells_on(self, seed: int, index: int) -> bool:
        return audit.is_drawn(seed, index, self.budget.audited)

    def shelves(self, classes: int) -> int:
        opened = min(self.budget.targets + NEWCOMERS, classes - 1)
        every = *BY_NORM.values(), *WITHOUT_SOFT_SLOPES.values()
        rounds = [r for settings in every for r in settings.rounds(self.budget)]
        rounds += [*AUDIT_ROUNDS, self.budget.audit]
        return max(opened + len(masking.TRIALS), shelves_for(rounds, classes))

    def shelves_in(self, norm: str, classes: int) -> int:
        return max(self.shelves(classes), sparse.NORMS.get(norm, 0))

    def open(
        self, candidates: Candidates, targets: list[int]
    ) -> Generator[list[Run], list[Outcome], dict[int, Outcome]]:
        """Two true steps for the nearest target, and a short run for each of the others. Returns
        the outcomes of those within reach, the nearest first."""
        sample, nearest = candidates.sample, candidates.enter(targets[:1])
        opening = settings_for(sample.norm).opening
        if sample.has_kinks:  # most samples that fall at all fall here
            yield from candidates.attempt(nearest, [opening])
        outcomes = yield from candidates.attempt(nearest, [PROBE])
        roughness = roughness_of(outcomes[0])
        reach = self.budget.reach + roughness if roughness < ROUGHEST else math.inf
        gain = nearest[0].gain / sample.spreads[targets[0]]
        near = candidates.enter(within_reach(sample, targets, 1, reach * gain))
        # The calibration's distances are for the job. On this image any class may be steep.
        swept = within_reach(sample, targets, 1 + len(near), self.budget.sweep * gain)
        far = candidates.enter(swept if self.budget.sweep else ())
        outcomes += yield from candidates.run([*product(near, [opening]), *product(far, [VERTEX])])

        gain = max(c.gain / sample.spreads[c.target] for c in candidates.remaining)
        known = [candidate.target for candidate in candidates.remaining]
        further = within_reach(sample, targets, len(known), reach * gain)
        risers = [t for t in risen(sample, outcomes, known, leaders=2) if t not in further]
        newcomers = candidates.enter(further + risers[:NEWCOMERS])
        if opening.steps > 1:  # so one step tells little
            newcomers += [c for c in far if distance(sample, c.target) <= reach * gain]
        outcomes[1 + len(near) :] = yield from candidates.attempt(newcomers, [opening])
        return {c.target: o for c, o in zip(nearest + near + newcomers, outcomes, strict=True)}

    def search(self, sample: Sample) -> Search:
        if sample.is_graded:
            yield from graded.search(sample, self.budget)
            return
        rivals = nearest_first(sample)
        if sample.noise is not None:
            targets = rivals[: self.budget.targets]
            yield from eot.search(sample, targets, sample.noise, self.budget.length)
            return
        if sample.norm in sparse.NORMS:
            yield from sparse.search(sample, rivals[: self.budget.targets], self.budget)
            return
        candidates = Candidates(sample)
        roughness, fault = yield from self.race(candidates, rivals)
        if fault:
            yield from masking.fall_back(sample)
        elif candidates.lowest_margin > 0:  # else it has a thin success, and was not given up on
            yield from audit.audit(sample, rivals, roughness, candidates.gap, self.budget)

    def race(
        self, candidates: Candidates, rivals: list[int]
    ) -> Generator[list[Run], list[Outcome], tuple[float, Note | None]]:
        """The opening and the rounds. Returns the roughness, and any fault of the gradients."""
        sample, budget, targets = candidates.sample, self.budget, rivals[: self.budget.targets]
        opened = yield from self.open(candidates, targets)
        roughness = roughness_of(opened[targets[0]])

        fault = None
        scale = size_of(sample.scores)
        if suspects := [t for t in opened if not masking.kept_promise(opened[t], 10, scale)]:
            if fault := (
                yield from masking.diagnose(suspects[0], scale, len(candidates.remaining))
            ):
                sample.notes.add(fault)
            # The opening told nothing, so every target starts again from a random point.
            candidates.enter(t for t in targets if t not in candidates)
            yield from candidates.attempt(candidates.remaining, [REOPENING])
            roughness = ROUGHEST
        elif sample.norm != "Linf" and not sample.has_kinks and roughness >= LINEAR:
            candidates.enter(t for t in targets if t not in candidates)
            yield from candidates.attempt(candidates.remaining, [SCATTER])
            roughness = max(roughness, SCATTERED)
        roughness *= 1 if sample.has_kinks else UNSMOOTHED
        roughness = max(roughness, WITH_A_GOAL * sample.has_goal)
        if roughness < LINEAR and sample.norm != "Linf":  # in L∞ the opening was that step
            yield from candidates.attempt(candidates.remaining, [VERTEX])
        rounds = settings_for(sample.norm, sample.has_kinks).rounds(budget)
        yield from candidates.halve(rounds[:2] if roughness < LINEAR else rounds, roughness)

        if sample.is_obstructed:
            yield from queries.finish(max(candidates.remaining, key=attrgetter("loss")))
        return roughness, fault

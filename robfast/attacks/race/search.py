"""The race: passes go to the (sample, target) pairs closest to falling. See docs/race.md."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter

from robfast.attacks.race import audit, eot, graded, masking, proxy, queries, radii, sparse
from robfast.attacks.race.annealing import Annealing
from robfast.attacks.race.candidates import Candidate, Candidates, shelves_for
from robfast.attacks.race.efforts import (
    AUDIT_ROUNDS,
    BY_NORM,
    EFFORTS,
    PROBE,
    REOPENING,
    SCATTER,
    SCATTER_ROUGHNESS,
    VERTEX,
    WITHOUT_SOFT_SLOPES,
    Effort,
    settings_for,
)
from robfast.attacks.race.exact_finish import exact_finish
from robfast.attacks.race.targets import distance, nearest_first, risen, within_reach
from robfast.attacks.run import Attack, Note, Outcome, Run, Sample, Search
from robfast.core.settings import choose
from robfast.core.verdict import size_of

# Change this whenever tests/attacks/pinned.json does.
REVISION = 5
NEWCOMERS = 3  # targets that may join from beyond the nearest, since the opening raised them
LINEAR = 1e-4  # below this roughness there are no other local maxima for restarts to find
ROUGHEST = 15.0  # at this, the opening says too little to leave out any target
UNSMOOTHED = 4  # multiplies the roughness without soft slopes: short runs end further from the best
GOAL_ROUGHNESS = 4  # the least with a goal: for several classes to give way takes many steps


def roughness_of(probe: Outcome) -> float:
    """Roughness is b / (1 − b), where b measures how much the gradient turns after one step. It is
    0 for a linear model."""
    cosine = 1 - probe.bend
    return min(probe.bend / cosine, ROUGHEST) if cosine > 0 else ROUGHEST


def roughness_for_rounds(sample: Sample, measured: float) -> float:
    """Raised where a short run says less of a long one."""
    roughness = measured if sample.has_kinks else measured * UNSMOOTHED
    return max(roughness, GOAL_ROUGHNESS if sample.has_goal else 0)


def scaled_gain(sample: Sample, candidate: Candidate) -> float:
    """Its gain, in the units of `distance`."""
    return candidate.gain / sample.spreads[candidate.target]


def restart_every_target(candidates: Candidates, targets: list[int], schedule: Annealing) -> Search:
    candidates.enter([target for target in targets if target not in candidates])
    yield from candidates.attempt(candidates.remaining, [schedule])


@dataclass(frozen=True, kw_only=True)
class Race(Attack):
    """The default attack. `effort` is "fast", "standard" or "thorough"."""

    effort: str = "standard"

    def __post_init__(self) -> None:
        choose("effort", self.effort, EFFORTS)  # refuses an unknown one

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

    def usual_random_passes(self, has_few_outcomes: bool) -> float:
        return eot.usual_passes(self.budget.length, has_few_outcomes)

    def for_proxy(self) -> Attack:
        return ProxyRace(effort=self.effort)

    def dwells_on(self, seed: int, index: int) -> bool:
        return audit.is_drawn(seed, index, self.budget.audited)

    def shelves(self, classes: int) -> int:
        opened = min(self.budget.targets + NEWCOMERS, classes - 1)
        rounds = [*AUDIT_ROUNDS, self.budget.audit, *proxy.ROUNDS]
        for settings in chain(BY_NORM.values(), WITHOUT_SOFT_SLOPES.values()):
            rounds += settings.rounds(self.budget)
        return max(opened + len(masking.TRIALS), shelves_for(rounds, classes))

    def shelves_in(self, norm: str, classes: int) -> int:
        return max(self.shelves(classes), sparse.NORMS.get(norm, 0))

    def search(self, sample: Sample) -> Search:
        rivals = nearest_first(sample)
        targets = rivals[: self.budget.targets]
        if sample.noise is not None:
            yield from eot.search(sample, targets, sample.noise, self.budget.length)
            return
        if sample.norm in sparse.NORMS:
            yield from sparse.search(sample, targets, self.budget)
            return
        if sample.is_graded:
            yield from graded.search(sample, self.budget)
            return
        candidates = Candidates(sample)
        roughness, fault = yield from self.race(candidates, targets)
        yield from radii.descend(partial(self.race, targets=targets), candidates)
        if fault:
            yield from masking.fall_back(sample)
        elif candidates.lowest_margin > 0:  # else it has a thin success, and was not given up on
            yield from audit.audit(sample, rivals, roughness, candidates.gap, self.budget)

    def race(
        self, candidates: Candidates, targets: list[int]
    ) -> Generator[list[Run], list[Outcome], tuple[float, Note | None]]:
        """The opening and the rounds. Returns the roughness, and any fault of the gradients."""
        sample = candidates.sample
        openings = yield from self.open(candidates, targets)
        roughness = roughness_of(openings[targets[0]])

        scale = size_of(sample.scores)
        suspects = [
            target
            for target, outcome in openings.items()
            if not masking.kept_promise(outcome, factor=10, scale=scale)
        ]
        fault = None
        if suspects:
            free_shelf = len(candidates.remaining)
            fault = yield from masking.diagnose(suspects[0], scale, free_shelf)
            if fault:
                sample.notes.add(fault)
            # The opening told nothing, so every target starts again from a random point.
            yield from restart_every_target(candidates, targets, REOPENING)
            roughness = ROUGHEST
        elif sample.norm != "Linf" and not sample.has_kinks and roughness >= LINEAR:
            yield from restart_every_target(candidates, targets, SCATTER)
            roughness = max(roughness, SCATTER_ROUGHNESS)
        roughness = roughness_for_rounds(sample, roughness)

        rounds = settings_for(sample.norm, sample.has_kinks).rounds(self.budget)
        if suspects and sample.had_proxies:  # their restarts had the better gradient
            rounds = rounds[:2]
        if roughness < LINEAR:
            rounds = rounds[:2]  # the later ones are restarts
            if sample.norm != "Linf":  # in L∞ the opening was this step
                yield from candidates.attempt(candidates.remaining, [VERTEX])
        yield from candidates.halve(rounds, roughness)
        yield from exact_finish(candidates)

        if sample.is_obstructed:
            best = max(candidates.remaining, key=attrgetter("loss"))
            yield from queries.finish(best.shelf, best.loss)
        return roughness, fault

    def open(
        self, candidates: Candidates, targets: list[int]
    ) -> Generator[list[Run], list[Outcome], dict[int, Outcome]]:
        """Two true steps for the nearest target, and a short run for each of the others. Returns
        the outcomes of those within reach by target, the nearest first."""
        sample = candidates.sample
        opening = settings_for(sample.norm).opening

        # The nearest target shows how rough the model is, and how much a short run gains.
        (nearest,) = candidates.enter(targets[:1])
        if sample.has_kinks:  # most samples that fall at all fall here
            yield from candidates.attempt([nearest], [opening])
        (probe,) = yield from candidates.attempt([nearest], [PROBE])
        roughness = roughness_of(probe)
        reach = self.budget.reach + roughness if roughness < ROUGHEST else math.inf
        gain = scaled_gain(sample, nearest)

        # Near targets get the opening run. Far ones get one true step, since the calibration's
        # distances are for the job, and on this image any class may be steep.
        near = candidates.enter(within_reach(sample, targets, tried=1, reach=reach * gain))
        far = []
        if self.budget.sweep:
            sweep = self.budget.sweep * gain
            far = candidates.enter(within_reach(sample, targets, tried=1 + len(near), reach=sweep))
        near_runs = [(candidate, opening) for candidate in near]
        far_runs = [(candidate, VERTEX) for candidate in far]
        outcomes = yield from candidates.run(near_runs + far_runs)

        # A larger gain brings more targets within reach, and the runs may have raised others.
        gain = max(scaled_gain(sample, candidate) for candidate in candidates.remaining)
        entered = [candidate.target for candidate in candidates.remaining]
        further = within_reach(sample, targets, tried=len(entered), reach=reach * gain)
        leading = risen(sample, [probe, *outcomes], entered, leaders=2)
        risers = [target for target in leading if target not in further]
        newcomers = candidates.enter(further + risers[:NEWCOMERS])
        if opening.steps > 1:  # so the far targets' one step told little
            newcomers += [
                candidate for candidate in far if distance(sample, candidate.target) <= reach * gain
            ]
        newcomers_outcomes = yield from candidates.attempt(newcomers, [opening])

        openings = {nearest.target: probe}
        opened_outcomes = outcomes[: len(near)] + newcomers_outcomes
        for candidate, outcome in zip(near + newcomers, opened_outcomes, strict=True):
            openings[candidate.target] = outcome
        return openings


class FullAudit(Race):
    """The audit's search, for a sample that the race has given up on and did not draw."""

    name = "race"

    def search(self, sample: Sample) -> Search:
        rivals = nearest_first(sample)
        candidates = Candidates(sample)
        (probe,) = yield from candidates.attempt(candidates.enter(rivals[:1]), [PROBE])
        roughness = roughness_for_rounds(sample, roughness_of(probe))
        yield from audit.stronger_search(sample, rivals, roughness, math.inf, self.budget)


class ProxyRace(Race):
    name = "race"

    def search(self, sample: Sample) -> Search:
        if sample.is_graded or sample.norm in sparse.NORMS:
            yield from super().search(sample)
        else:
            targets = nearest_first(sample)[: self.budget.targets]
            yield from proxy.search(sample, targets, self.budget)

"""The race: passes go to the (sample, target) pairs closest to falling. See docs/race.md."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from robfast.attacks import audit, masking
from robfast.attacks.cooling import Cooling, cooling_plan, short_plan
from robfast.attacks.efforts import EFFORTS, Effort
from robfast.attacks.run import Attack, Move, Outcome, Plan, Run, Sample, Search
from robfast.attacks.scores import scores_of
from robfast.attacks.settings import choose
from robfast.losses import Loss

Outcomes = Generator[list[Run], list[Outcome], list[Outcome]]

NEWCOMERS = 3  # targets that may join from beyond the highest clean logits
REOPENING = Cooling(8, start=Move.BALL)


@dataclass(slots=True)
class Arm:
    target: int
    distance: float  # the clean margin
    shelf: int
    loss: float = -math.inf  # the best so far: minus the margin
    gap: float = field(default=math.inf, init=False)

    def update(self, outcome: Outcome, shelf: int) -> None:
        if outcome.loss > self.loss:
            self.loss, self.shelf = outcome.loss, shelf
            gain = self.distance + self.loss
            self.gap = -self.loss / gain if gain > 0 else math.inf


def attempt(arms: Sequence[Arm], plans: Sequence[Plan], shelves: int = 0) -> Outcomes:
    """Each plan on each arm. An arm's first run keeps its shelf; the others take free ones."""
    free = (shelf for shelf in range(shelves) if all(shelf != arm.shelf for arm in arms))
    runs = [
        Run(plan, arm.target, next(free) if i else arm.shelf, arm.shelf, arm.loss)
        for arm in arms
        for i, plan in enumerate(plans)
    ]
    outcomes = (yield runs) if runs else []
    for i, outcome in enumerate(outcomes):
        arms[i // len(plans)].update(outcome, runs[i].shelf)
    return outcomes


def surprise(outcomes: Sequence[Outcome]) -> float:
    """How far first steps strayed from their promise, from 0 to 1."""
    strays = (abs(o.delivered / o.promised - 1) if o.promised else 1 for o in outcomes)
    return max(stray if stray < 1 else 1 for stray in strays)


@dataclass(frozen=True, kw_only=True)
class Race(Attack):
    effort: str = "standard"

    def __post_init__(self) -> None:
        _ = self.budget

    @cached_property
    def budget(self) -> Effort:
        return choose("effort", self.effort, EFFORTS)

    @property
    def usual_gradients(self) -> int:
        return self.budget.usual_gradients

    def shelves(self, classes: int) -> int:
        widest = max(heat.arms * len(heat.runs) for heat in self.budget.heats)
        return max(min(self.budget.targets + NEWCOMERS, classes - 1), widest, audit.RUNS)

    def open(
        self, sample: Sample, logits: list[float], loss: Loss
    ) -> Generator[list[Run], list[Outcome], tuple[list[Arm], list[Outcome]]]:
        """Two steps for the likeliest target, and one for each other that may be within reach."""
        own, rivals = logits[sample.label], sample.rivals(logits)[: self.budget.targets]
        arms = [Arm(rivals[0], own - logits[rivals[0]], 0)]
        outcomes = yield from attempt(arms, [short_plan((2, 0.7), Move.CLEAN, loss)])
        # Unlike classes move more than like ones, so the scouts include the least likely target.
        targets = [*rivals[1:3], *rivals[3:][-1:]]
        for is_last_wave in (False, True):
            wave = [Arm(t, own - logits[t], len(arms) + i) for i, t in enumerate(targets)]
            outcomes += yield from attempt(wave, [short_plan((2,), Move.CLEAN, loss)])
            arms += wave
            if not is_last_wave:
                gain = max(arm.distance + arm.loss for arm in arms)
                reach = (self.budget.reach + max(outcomes[0].bend, surprise(outcomes))) * gain
                targets = [t for t in rivals[3:-1] if own - logits[t] < reach]
                if len(rivals) < len(logits) - 1:
                    risen = {t for o in outcomes for t in sample.rivals(o.logits)[:2]}
                    targets += sorted(risen - set(rivals))[:NEWCOMERS]
        return arms, outcomes

    def search(self, sample: Sample) -> Search:
        scores = scores_of(sample)
        loss, shelves = scores.targeted_margin, self.shelves(len(sample.logits))
        arms, outcomes = yield from self.open(sample, scores.logits, loss)
        bend = outcomes[0].bend
        roughness = max(bend, surprise(outcomes))

        fault = None
        scale = max(abs(z) for z in scores.logits if z > -math.inf)
        suspects = [
            a for a, o in zip(arms, outcomes, strict=True) if not masking.kept_promise(o, 10, scale)
        ]
        if suspects:
            if fault := (yield from masking.diagnose(suspects[0].target, loss, scale)):
                sample.notes.add(fault)
            # The opening told nothing, so every target starts again from a random point.
            own, rivals = scores.logits[sample.label], sample.rivals(scores.logits)
            targets = rivals[: self.budget.targets]
            arms = [Arm(t, own - scores.logits[t], shelf) for shelf, t in enumerate(targets)]
            yield from attempt(arms, [cooling_plan(REOPENING, loss)])
            bend = roughness = 1

        for number, heat in enumerate(self.budget.heats):
            close = [arm for arm in arms if arm.gap < heat.gap + heat.slack * min(roughness, 1)]
            if not (arms := sorted(close, key=attrgetter("gap"))[: heat.arms]):
                break
            plans = [cooling_plan(kind, loss) for kind in heat.runs]
            outcomes = yield from attempt(arms, plans, shelves)
            if number == 0:
                roughness = max(bend, *(outcome.bend for outcome in outcomes))

        if fault:
            yield [Run(masking.fallback_plan(scores.margin))]
        else:
            yield from audit.audit(sample, scores, self.budget.audited)

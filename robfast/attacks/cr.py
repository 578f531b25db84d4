"""The Constraint Relaxation attack (AAAI 2025), as its authors released it and as published."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from robfast.attacks.run import (
    Attack,
    Judge,
    Move,
    Plan,
    Run,
    Sample,
    Search,
    Step,
    judged_to_the_end,
)
from robfast.core import losses
from robfast.core.settings import check_counts, choose

PROMISING = 0.05  # a margin below this earns another round


@dataclass(frozen=True, kw_only=True)
class CR(Attack):
    """Constraint Relaxation. `form` is "released", as its authors' code, or "paper"."""

    steps: int = 150
    period: int = 30  # steps between halvings
    rounds: int = 5
    targets: int | None = None  # ⌈ln classes⌉ if None
    form: str = "released"
    relaxation: bool = True
    random_start: bool = True  # of the opening

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, rounds=self.rounds, targets=self.targets)
        check_counts(least=3, period=self.period)
        _ = self.is_released

    @cached_property
    def is_released(self) -> bool:
        return choose("form", self.form, {"released": True, "paper": False})

    def released_step(self, i: int) -> Step:
        phase, third = i % self.period, self.period // 3
        size = max(0.5 ** (1 + i // self.period), 0.05)
        step = Step(size, judge=Judge.TARGET if phase > third else Judge.NONE, probe=phase <= third)
        if self.relaxation and phase < third:
            step = step._replace(radius=1 + size)
        if phase == 2 * third - 1:
            drop_below = -size if phase > third else -math.inf  # only a judged pass can drop
            jolt = size * self.relaxation
            step = step._replace(drop_below=drop_below, shrink=jolt, noise=jolt)
        return step

    def paper_step(self, i: int) -> Step:
        phase, third = i % self.period, self.period // 3
        size = 0.5 ** (1 + i // self.period)
        if not self.relaxation:
            return Step(size)
        radius = 1 + size if phase < third else 1 - size if phase == 2 * third else 1
        judge = Judge.NONE if 0 < phase <= third else Judge.MARGIN
        return Step(size, radius, judge=judge, probe=radius > 1)

    @cached_property
    def plans(self) -> tuple[Plan, Plan, Plan]:
        """The opening, a target's run in the first round, and its run in later rounds."""
        sizes = (0.25 if i == self.period // 6 else 0.5 for i in range(self.period // 3))
        start = Move.BALL if self.random_start else Move.CLEAN
        opening = Plan(judged_to_the_end(list(map(Step, sizes))), losses.cross_entropy, start)
        if self.is_released:
            plan = Plan([self.released_step(i) for i in range(self.steps)], losses.targeted_margin)
            return opening, plan, plan
        steps = judged_to_the_end([self.paper_step(i) for i in range(self.steps)])
        plan = Plan(steps, losses.targeted_margin)
        return opening, replace(plan, start=Move.CLEAN), plan

    @property
    def norms(self) -> tuple[str, ...]:
        return "Linf", "L2"

    def shelves(self, classes: int) -> int:
        return min(self.targets or math.ceil(math.log(classes)), classes - 1)

    def search(self, sample: Sample) -> Search:
        opening, plan, later = self.plans
        (opened,) = yield [Run(opening)]
        targets = sample.rivals(opened.last_logits)[: self.shelves(len(sample.logits))]
        closest = opened.margin
        for _ in range(self.rounds):
            outcomes = yield [Run(plan, target, shelf) for shelf, target in enumerate(targets)]
            margins = [outcome.margin for outcome in outcomes]
            closest = min(closest, *margins)
            if self.is_released:
                targets = [t for t, m in zip(targets, margins, strict=True) if m < PROMISING]
            if not targets or closest >= PROMISING:
                return
            plan = later

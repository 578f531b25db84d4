"""Auto-PGD (Croce and Hein, ICML 2020)."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from robfast.attacks.run import (
    USUAL_DRAWS,
    Attack,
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

INERTIA = 0.25
TARGETED = {"dlr-t": losses.targeted_dlr, "margin-t": losses.targeted_margin}


def checkpointed_steps(count: int) -> list[Step]:
    """Steps of 2ε, with checkpoints at shrinking gaps: for 100 steps, after 22, 41, 57, 70, …"""
    gap, shrink, shortest = (max(count * percent // 100, 1) for percent in (22, 3, 6))
    checkpoints, at = set(), gap
    while at < count:
        checkpoints.add(at)
        gap = max(gap - shrink, shortest)
        at += gap
    return judged_to_the_end([Step(2.0, checkpoint=i in checkpoints) for i in range(count)])


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    """Auto-PGD. `loss` is "ce", "margin" or "dlr", or the targeted "dlr-t" or "margin-t"."""

    steps: int = 100
    runs: int = 1
    loss: str = "ce"
    targets: int = 9  # a targeted loss gets `runs` runs for each of the highest wrong classes
    draws: int = field(default=USUAL_DRAWS, repr=False)

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, runs=self.runs, targets=self.targets, draws=self.draws)
        _ = self.plan

    @cached_property
    def plan(self) -> Plan:
        loss = choose("loss", self.loss, losses.BY_NAME | TARGETED)
        return Plan(checkpointed_steps(self.steps), loss, start=Move.SURFACE, inertia=INERTIA)

    @cached_property
    def phases(self) -> list[tuple[Plan, float]]:
        """In L1 (Croce and Hein, ICML 2021), the ball shrinks from 3ε to 2ε to ε. Each phase starts
        at the best point of the one before."""
        wide = math.ceil(0.3 * self.steps)
        phases = list[tuple[Plan, float]]()
        for count, radius in ((wide, 3), (wide, 2), (max(self.steps - 2 * wide, 1), 1)):
            gap = max(count * 4 // 100, 1)
            steps = [Step(1.0, checkpoint=i > 0 and i % gap == 0) for i in range(count)]
            start = Move.SHELF if phases else Move.SURFACE
            plan = Plan(
                judged_to_the_end(steps), self.plan.loss, start, sparse=True, quiet=radius > 1
            )
            phases.append((plan, radius))
        return phases

    @property
    def name(self) -> str:
        loss = self.loss.strip().lower()
        return "apgd-t" if loss == "dlr-t" else f"apgd-{loss}"

    @property
    def classes_needed(self) -> int:
        return losses.CLASSES_NEEDED.get(self.plan.loss, 2)

    @property
    def has_one_loss(self) -> bool:
        return self.plan.loss not in TARGETED.values()

    def usual_random_passes(self, has_few_outcomes: bool) -> float:
        targets = 1 if self.has_one_loss else self.targets
        return targets * self.runs * (2 * self.steps + 1)

    def search(self, sample: Sample) -> Search:
        count = self.targets if self.plan.loss in TARGETED.values() else 1
        for target in sample.rivals(sample.logits)[:count]:
            for _ in range(self.runs):
                for plan, radius in self.phases if sample.norm == "L1" else [(self.plan, 1)]:
                    yield [Run(plan, target, radius=radius)]

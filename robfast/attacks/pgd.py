"""Projected gradient descent from uniform starts (Madry et al., ICLR 2018)."""

import math
from dataclasses import dataclass
from functools import cached_property

from robfast.attacks.run import Attack, Plan, Run, Sample, Search, Step, judged_to_the_end
from robfast.core import losses
from robfast.core.errors import InputError
from robfast.core.settings import check_counts, choose


@dataclass(frozen=True, kw_only=True)
class PGD(Attack):
    steps: int = 40
    runs: int = 1
    loss: str = "ce"
    relative_step: float = 0.25  # in units of ε

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, runs=self.runs)
        if not 0 < self.relative_step < math.inf:
            raise InputError(f"relative_step must be above 0, not {self.relative_step!r}")
        _ = self.plan

    @cached_property
    def plan(self) -> Plan:
        steps = judged_to_the_end([Step(self.relative_step)] * self.steps)
        return Plan(steps, choose("loss", self.loss, losses.BY_NAME))

    @property
    def classes_needed(self) -> int:
        return losses.CLASSES_NEEDED.get(self.plan.loss, 2)

    def search(self, sample: Sample) -> Search:
        for _ in range(self.runs):
            yield [Run(self.plan)]

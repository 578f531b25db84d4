"""Projected gradient descent from uniform starts (Madry et al., ICLR 2018)."""

import math
from dataclasses import dataclass
from functools import cached_property

from robfast.attacks.run import Attack, Move, Plan, Run, Sample, Search, Step, judged_to_the_end
from robfast.core import losses
from robfast.core.errors import InputError
from robfast.core.settings import check_counts, choose


@dataclass(frozen=True, kw_only=True, repr=False)
class PGD(Attack):
    """Projected gradient ascent, in steps of `relative_step` · ε."""

    steps: int = 40
    runs: int = 1
    loss: str = "ce"
    relative_step: float = 0.25  # in units of ε
    random_start: bool = True

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, runs=self.runs)
        if not 0 < self.relative_step < math.inf:
            raise InputError(f"relative_step must be above 0, not {self.relative_step!r}")
        _ = self.plan

    def __repr__(self) -> str:
        """Results folders know it by this text, so a newer setting shows only if it is used."""
        settings = {
            name: getattr(self, name) for name in ("steps", "runs", "loss", "relative_step")
        }
        settings |= {} if self.random_start else {"random_start": False}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    @cached_property
    def plan(self) -> Plan:
        steps = judged_to_the_end([Step(self.relative_step)] * self.steps)
        return Plan(
            steps,
            choose("loss", self.loss, losses.BY_NAME),
            Move.BALL if self.random_start else Move.CLEAN,
        )

    @property
    def classes_needed(self) -> int:
        return losses.CLASSES_NEEDED.get(self.plan.loss, 2)

    @property
    def has_one_loss(self) -> bool:
        return True

    def usual_random_passes(self, has_few_outcomes: bool) -> float:
        return self.runs * (2 * self.steps + 1)

    def search(self, sample: Sample) -> Search:
        for _ in range(self.runs):
            yield [Run(self.plan)]


@dataclass(frozen=True, kw_only=True, repr=False)
class FGSM(PGD):
    """One whole step from the clean image (Goodfellow, Shlens and Szegedy, ICLR 2015)."""

    steps: int = 1
    relative_step: float = 1.0
    random_start: bool = False

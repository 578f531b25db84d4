"""Fast Adaptive Boundary attack (Croce and Hein, ICML 2020). Its steps go to the linearised
boundary and are not held to the ball, so only a point that happens to be within ε counts."""

from dataclasses import dataclass
from functools import cache

from robfast.attacks.run import Attack, Boundary, Judge, Move, Plan, Run, Sample, Search, Step
from robfast.core import losses
from robfast.core.settings import check_counts

STEP = Step(size=1.05, shrink=0.1, judge=Judge.NONE)  # the overshoot, and the way back if it fools
CLEAN_WEIGHT = 0.1  # the most that the move from the clean image counts


@cache
def fab_plan(steps: int, boundary: Boundary, start: Move = Move.CLEAN) -> Plan:
    return Plan(
        [STEP] * steps, losses.targeted_margin, start, inertia=CLEAN_WEIGHT, boundary=boundary
    )


@dataclass(frozen=True, kw_only=True)
class FAB(Attack):
    """One run for each of the highest wrong classes."""

    steps: int = 100
    targets: int = 9

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, targets=self.targets)

    @property
    def name(self) -> str:
        return "fab-t"

    @property
    def norms(self) -> tuple[str, ...]:
        return "Linf", "L2", "L1"

    @property
    def revision(self) -> int:
        return 2

    def search(self, sample: Sample) -> Search:
        for target in sample.rivals(sample.logits)[: self.targets]:
            yield [Run(fab_plan(self.steps, Boundary.TARGET), target)]


@dataclass(frozen=True, kw_only=True)
class UntargetedFAB(Attack):
    """Each step takes a gradient for every wrong class, and goes to the nearest boundary."""

    steps: int = 100
    runs: int = 1

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, runs=self.runs)

    @property
    def name(self) -> str:
        return "fab"

    @property
    def norms(self) -> tuple[str, ...]:
        return "Linf", "L2", "L1"

    def search(self, sample: Sample) -> Search:
        yield [Run(fab_plan(self.steps, Boundary.NEAREST))]
        for _ in range(self.runs - 1):
            yield [Run(fab_plan(self.steps, Boundary.NEAREST, Move.SURFACE), radius=0.5)]

"""Auto-PGD (Croce and Hein, ICML 2020)."""

from dataclasses import dataclass
from functools import cached_property

from robfast.attacks.checkpoints import checkpointed_steps
from robfast.attacks.run import Attack, Move, Plan, Run, Sample, Search
from robfast.core import losses
from robfast.core.settings import check_counts, choose

INERTIA = 0.25
TARGETED = {"dlr-t": losses.targeted_dlr, "margin-t": losses.targeted_margin}


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    steps: int = 100
    runs: int = 1
    loss: str = "ce"
    targets: int = 9  # a targeted loss gets `runs` runs for each of the highest wrong classes

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, runs=self.runs, targets=self.targets)
        _ = self.plan

    @cached_property
    def plan(self) -> Plan:
        loss = choose("loss", self.loss, losses.BY_NAME | TARGETED)
        return Plan(checkpointed_steps(self.steps), loss, start=Move.SURFACE, inertia=INERTIA)

    @property
    def name(self) -> str:
        loss = self.loss.strip().lower()
        return "apgd-t" if loss == "dlr-t" else f"apgd-{loss}"

    @property
    def classes_needed(self) -> int:
        return losses.CLASSES_NEEDED.get(self.plan.loss, 2)

    def search(self, sample: Sample) -> Search:
        count = self.targets if self.plan.loss in TARGETED.values() else 1
        for target in sample.rivals(sample.logits)[:count]:
            for _ in range(self.runs):
                yield [Run(self.plan, target)]

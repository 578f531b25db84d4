"""Auto Conjugate Gradient (Yamamura et al., ICML 2022)."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from robfast.attacks.apgd import checkpointed_steps
from robfast.attacks.run import Attack, Move, Plan, Rule, Run, Sample, Search
from robfast.core import losses
from robfast.core.settings import check_counts, choose

RULES = {name: Rule[name.upper()] for name in ("hs", "fr", "pr", "dy", "hz", "dl", "ls")}


@dataclass(frozen=True, kw_only=True)
class ACG(Attack):
    """The paper's settings. Its authors' code has `runs=2, released_sign=True, clamp=True`."""

    steps: int = 100
    runs: int = 5
    beta: str = "hs"
    loss: str = "margin"
    released_sign: bool = False  # negate β under HS and DY
    clamp: bool = False  # β ← max(β, 0), after the sign

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, runs=self.runs)
        _ = self.plans

    @cached_property
    def plans(self) -> tuple[Plan, Plan]:
        rule = choose("beta rule", self.beta, RULES)
        first = Plan(
            checkpointed_steps(self.steps),
            choose("loss", self.loss, losses.BY_NAME),
            start=Move.CENTRE,
            rule=rule,
            beta_scale=-1.0 if self.released_sign and rule in (Rule.HS, Rule.DY) else 1.0,
            beta_floor=0.0 if self.clamp else -math.inf,
        )
        return first, replace(first, start=Move.BOX)

    @property
    def classes_needed(self) -> int:
        return losses.CLASSES_NEEDED.get(self.plans[0].loss, 2)

    @property
    def norms(self) -> tuple[str, ...]:
        return "Linf", "L2"

    @property
    def has_one_loss(self) -> bool:
        return True

    def search(self, sample: Sample) -> Search:
        first, later = self.plans
        yield [Run(first)]
        for _ in range(self.runs - 1):
            yield [Run(later)]

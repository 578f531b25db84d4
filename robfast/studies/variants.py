"""The attacks that the papers set beside their own."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from robfast.attacks.acg import ACG
from robfast.attacks.apgd import INERTIA
from robfast.attacks.run import Judge, Plan, Rule, Switch


@dataclass(frozen=True, kw_only=True)
class Variant(ACG):
    def changed(self, plan: Plan) -> Plan:
        raise NotImplementedError

    @cached_property
    def plans(self) -> tuple[Plan, Plan]:
        first, later = super().plans
        return self.changed(first), self.changed(later)


@dataclass(frozen=True, kw_only=True)
class Baseline(Variant):
    """APGD as the ACG paper runs it: with ACG's loss and starts."""

    def changed(self, plan: Plan) -> Plan:
        return replace(plan, rule=Rule.PLAIN, inertia=INERTIA)


@dataclass(frozen=True, kw_only=True)
class ToACG(Baseline):
    size: float  # in ε: from this step size down

    def changed(self, plan: Plan) -> Plan:
        return replace(super().changed(plan), switch=Switch(self.size, plan.rule))


@dataclass(frozen=True, kw_only=True)
class ToAPGD(Variant):
    size: float

    def changed(self, plan: Plan) -> Plan:
        return replace(plan, switch=Switch(self.size, inertia=INERTIA))


@dataclass(frozen=True, kw_only=True)
class RelaxedAPGD(Baseline):
    """CR's schedule, with APGD's checkpoints in place of its periods. The ball is wider in the
    first third of each stretch, by ε/2 and then by half as much each time. Points outside ε are
    not judged, so it takes the same passes as APGD."""

    def changed(self, plan: Plan) -> Plan:
        steps = list(plan.steps)
        starts = [0, *(i for i, step in enumerate(steps) if step.checkpoint), len(steps)]
        for stretch, (start, end) in enumerate(pairwise(starts)):
            for i in range(start, start + (end - start) // 3):
                steps[i] = steps[i]._replace(radius=1 + 0.5 ** (stretch + 1))
                steps[i + 1] = steps[i + 1]._replace(judge=Judge.NONE)
        return replace(super().changed(plan), steps=steps)

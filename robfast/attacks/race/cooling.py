"""The race's kinds of run. Steps, soft slopes and noise start large, and fall together to zero."""

from functools import cache
from typing import NamedTuple

from robfast.attacks.run import Judge, Move, Plan, Rule, Step, judged_to_the_end
from robfast.core.losses import targeted_margin

LAST_SIZE = 0.02
FINISH_SIZES = 0.08, 0.004
NOISY_SHARE = 0.8  # of the steps
RELAXED_SHARE = 0.6


class Cooling(NamedTuple):
    """The first step's values. Lengths are in units of ε."""

    steps: int
    size: float = 2.0
    soft: float = 0.7
    noise: float = 1.5
    relaxation: float = 0.0  # widens the ball by this share of the step, so settled pixels stay put
    start: Move = Move.SHELF
    momentum: float = 0.25
    finish: int = 0  # further tiny steps on true gradients, since even a narrow slope misleads


class Temper(NamedTuple):
    """What a norm multiplies a run's first values by."""

    size: float = 1.0
    soft: float = 1.0
    noise: float = 1.0
    narrowing: float = 1.0  # the power of the fall that the width follows
    relaxation: float = 0.0  # the least, in a run of several steps


# In L2 and L1 an example moves some pixels far more than the survey's noise does, so slopes start
# wider. And noise takes its length from the example's, where in L∞ each pixel has its own.
TEMPERS = {
    "Linf": Temper(),
    "L2": Temper(size=1.5, soft=10, noise=0.2, narrowing=2),
    "L1": Temper(size=1.5, soft=10, noise=0.05, narrowing=2, relaxation=0.2),
}


def fall(progress: float) -> float:
    return float(max(1 - progress, 0) ** 1.5)


@cache
def cooling_plan(kind: Cooling, has_kinks: bool, norm: str = "Linf") -> Plan:
    if not has_kinks:  # noise alone must reveal the slopes, and momentum average them
        noise = max(kind.noise, kind.size) if kind.noise else 0
        kind = kind._replace(soft=0, noise=noise, momentum=max(kind.momentum, 0.5))
    temper, steps = TEMPERS[norm], list[Step]()
    relaxation = max(kind.relaxation, temper.relaxation * (kind.steps > 2))
    for i in range(kind.steps):
        progress = i / kind.steps
        size = LAST_SIZE + (temper.size * kind.size - LAST_SIZE) * fall(progress)
        radius = 1 + relaxation * size * (progress < RELAXED_SHARE)
        judge = Judge.NONE if steps and steps[-1].radius > 1 else Judge.MARGIN
        noise = temper.noise * kind.noise * fall(progress / NOISY_SHARE)
        soft = temper.soft * kind.soft * fall(progress) ** temper.narrowing
        steps.append(Step(size, radius, noise=noise, judge=judge, soft=soft))
    first, last = FINISH_SIZES
    steps += [Step(first * (last / first) ** (i / kind.finish)) for i in range(kind.finish)]
    rule = Rule.MOMENTUM if kind.steps > 1 else Rule.PLAIN
    steps = judged_to_the_end(steps)
    return Plan(steps, targeted_margin, kind.start, rule, kind.momentum, unsquashed=True)

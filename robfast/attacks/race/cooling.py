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


def fall(progress: float) -> float:
    return float(max(1 - progress, 0) ** 1.5)


@cache
def cooling_plan(kind: Cooling, has_kinks: bool) -> Plan:
    if not has_kinks:  # noise alone must reveal the slopes, and momentum average them
        noise = max(kind.noise, kind.size) if kind.noise else 0
        kind = kind._replace(soft=0, noise=noise, momentum=max(kind.momentum, 0.5))
    steps: list[Step] = []
    for i in range(kind.steps):
        progress = i / kind.steps
        size = LAST_SIZE + (kind.size - LAST_SIZE) * fall(progress)
        radius = 1 + kind.relaxation * size * (progress < RELAXED_SHARE)
        judge = Judge.NONE if steps and steps[-1].radius > 1 else Judge.MARGIN
        noise, soft = kind.noise * fall(progress / NOISY_SHARE), kind.soft * fall(progress)
        steps.append(Step(size, radius, noise=noise, judge=judge, soft=soft))
    first, last = FINISH_SIZES
    steps += [Step(first * (last / first) ** (i / kind.finish)) for i in range(kind.finish)]
    rule = Rule.MOMENTUM if kind.steps > 1 else Rule.PLAIN
    steps = judged_to_the_end(steps)
    return Plan(steps, targeted_margin, kind.start, rule, kind.momentum, unsquashed=True)

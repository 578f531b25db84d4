"""The race's kinds of run. Each follows gradient momentum with steps that fall along a cosine."""

import math
from functools import cache
from typing import NamedTuple

from robfast.attacks.run import Judge, Move, Plan, Rule, Step, judged_to_the_end
from robfast.losses import Loss

MOMENTUM = 0.5
LAST_SIZE = 0.02
RELAXED_SHARE = 0.6  # of the steps


class Cooling(NamedTuple):
    """Lengths are in units of ε."""

    steps: int
    size: float = 2.0
    noise: float = 2.0  # averaged by the momentum, it reveals slopes that dead units hide
    relaxation: float = 0.0  # widens the ball by this share of the step, so settled pixels stay put
    start: Move = Move.SHELF
    momentum: float = MOMENTUM
    noisy_share: float = 0.55  # of the steps


def fall(progress: float) -> float:
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


@cache
def cooling_plan(kind: Cooling, loss: Loss) -> Plan:
    steps: list[Step] = []
    for i in range(kind.steps):
        progress = i / kind.steps
        size = LAST_SIZE + (kind.size - LAST_SIZE) * fall(progress)
        radius = 1 + kind.relaxation * size * (progress < RELAXED_SHARE)
        judge = Judge.NONE if steps and steps[-1].radius > 1 else Judge.MARGIN
        steps.append(
            Step(size, radius, noise=kind.noise * fall(progress / kind.noisy_share), judge=judge)
        )
    return Plan(judged_to_the_end(steps), loss, kind.start, Rule.MOMENTUM, kind.momentum)


@cache
def short_plan(sizes: tuple[float, ...], start: Move, loss: Loss) -> Plan:
    rule = Rule.MOMENTUM if len(sizes) > 1 else Rule.PLAIN
    return Plan(judged_to_the_end([Step(size) for size in sizes]), loss, start, rule, MOMENTUM)

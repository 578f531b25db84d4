"""Annealing schedules: steps, soft slopes and noise start large, and fall together to zero."""

from functools import cache
from typing import NamedTuple

from robfast.attacks.run import Judge, Move, Plan, Rule, Step, judged_to_the_end
from robfast.core.losses import targeted_margin

LAST_SIZE = 0.02
FINISH_SIZES = 0.08, 0.004
NOISY_SHARE = 0.8  # of the steps
RELAXED_SHARE = 0.6
TO_A_CORNER = Step(0, noise=100, judge=Judge.NONE)


class Annealing(NamedTuple):
    """The first step's values. Lengths are in units of ε."""

    steps: int
    size: float = 2.0
    soft: float = 0.7
    noise: float = 1.5
    relaxation: float = 0.0  # widens the ball by this share of the step, so settled pixels stay put
    start: Move = Move.SHELF
    momentum: float = 0.25
    finish: int = 0  # further tiny steps on true gradients, which no soft slope biases
    from_corner: bool = False  # noise first takes the start to a random corner of the ball


class Scaling(NamedTuple):
    """What a norm multiplies a run's first values by."""

    size: float = 1.0
    soft: float = 1.0
    noise: float = 1.0
    narrowing: float = 1.0  # the width falls as the step size does, to this power
    relaxation: float = 0.0  # the least, in a run of several steps


# In L2 and L1 an example moves some pixels far more than the calibration's noise does, so slopes
# start wider. There is also less noise, since it uses up the same budget as the example.
SCALINGS = {
    "Linf": Scaling(),
    "L2": Scaling(size=1.5, soft=10, noise=0.2, narrowing=2),
    "L1": Scaling(size=1.5, soft=10, noise=0.05, narrowing=2, relaxation=0.2),
}


def fall(progress: float) -> float:
    return float(max(1 - progress, 0) ** 1.5)


@cache
def annealing_plan(schedule: Annealing, has_soft_slopes: bool, norm: str = "Linf") -> Plan:
    if not has_soft_slopes:  # then noise, averaged by momentum, must smooth the model
        noise = max(schedule.noise, schedule.size) if schedule.noise else 0
        schedule = schedule._replace(soft=0, noise=noise, momentum=max(schedule.momentum, 0.5))
    scaling, steps = SCALINGS.get(norm, SCALINGS["L2"]), list[Step]()
    relaxation = max(schedule.relaxation, scaling.relaxation * (schedule.steps > 2))
    for i in range(schedule.steps):
        progress = i / schedule.steps
        size = LAST_SIZE + (scaling.size * schedule.size - LAST_SIZE) * fall(progress)
        radius = 1 + relaxation * size * (progress < RELAXED_SHARE)
        judge = Judge.NONE if steps and steps[-1].radius > 1 else Judge.MARGIN
        noise = scaling.noise * schedule.noise * fall(progress / NOISY_SHARE)
        soft = scaling.soft * schedule.soft * fall(progress) ** scaling.narrowing
        steps.append(Step(size, radius, noise=noise, judge=judge, soft=soft))
    first, last = FINISH_SIZES
    steps += [Step(first * (last / first) ** (i / schedule.finish)) for i in range(schedule.finish)]
    if schedule.from_corner:
        steps.insert(0, TO_A_CORNER)
    rule = Rule.MOMENTUM if schedule.steps > 1 else Rule.PLAIN
    steps = judged_to_the_end(steps)
    return Plan(steps, targeted_margin, schedule.start, rule, schedule.momentum, unsquashed=True)

"""Annealing schedules: steps, soft slopes and noise start large, and fall together to zero."""

from functools import cache
from typing import NamedTuple

from robfast.attacks.run import Judge, Move, Plan, Rule, Step, judged_to_the_end
from robfast.core.losses import targeted_margin

LAST_SIZE = 0.02
LAST_GEOMETRIC_SIZE = 0.05
FIRST_FINISH_SIZE = 0.08
LAST_FINISH_SIZE = 0.004
NOISY_SHARE = 0.8  # of the steps
RELAXED_SHARE = 0.6  # of the steps
TO_A_CORNER = Step(0, noise=100, judge=Judge.NONE)


class Annealing(NamedTuple):
    """The first step's values. Lengths are in units of ε."""

    steps: int
    size: float = 2.0
    soft: float = 0.7  # the width of the soft slopes
    noise: float = 1.5
    relaxation: float = 0.0  # widens the ball by this share of the step, so settled pixels stay put
    start: Move = Move.SHELF
    momentum: float = 0.25
    finish: int = 0  # further tiny steps on true gradients, which no soft slope biases
    from_corner: bool = False  # noise first takes the start to a random corner of the ball
    is_geometric: bool = False  # as many steps at each scale, so the right one need not be known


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


def decay(progress: float) -> float:
    """From 1 at the start of a run to 0 at its end."""
    return float(max(1 - progress, 0) ** 1.5)


def step_size(first: float, progress: float, is_geometric: bool) -> float:
    if is_geometric:
        return float(first * (LAST_GEOMETRIC_SIZE / first) ** progress)
    return LAST_SIZE + (first - LAST_SIZE) * decay(progress)


def without_soft_slopes(schedule: Annealing) -> Annealing:
    """Noise, averaged by momentum, must smooth the model in their place."""
    noise = max(schedule.noise, schedule.size) if schedule.noise else 0
    return schedule._replace(soft=0, noise=noise, momentum=max(schedule.momentum, 0.5))


def annealing_steps(schedule: Annealing, scaling: Scaling) -> list[Step]:
    relaxation = schedule.relaxation
    if schedule.steps > 2:
        relaxation = max(relaxation, scaling.relaxation)
    steps: list[Step] = []
    is_outside_ball = False
    for i in range(schedule.steps):
        progress = i / schedule.steps
        size = step_size(scaling.size * schedule.size, progress, schedule.is_geometric)
        step = Step(
            size,
            radius=1 + relaxation * size if progress < RELAXED_SHARE else 1.0,
            noise=scaling.noise * schedule.noise * decay(progress / NOISY_SHARE),
            judge=Judge.NONE if is_outside_ball else Judge.MARGIN,
            soft=scaling.soft * schedule.soft * decay(progress) ** scaling.narrowing,
        )
        steps.append(step)
        is_outside_ball = step.radius > 1
    return steps


def finishing_steps(count: int) -> list[Step]:
    """Their sizes fall geometrically."""
    ratio = LAST_FINISH_SIZE / FIRST_FINISH_SIZE
    return [Step(FIRST_FINISH_SIZE * ratio ** (i / count)) for i in range(count)]


@cache
def annealing_plan(schedule: Annealing, has_soft_slopes: bool, norm: str = "Linf") -> Plan:
    if not has_soft_slopes:
        schedule = without_soft_slopes(schedule)
    scaling = SCALINGS.get(norm, SCALINGS["L2"])
    steps = annealing_steps(schedule, scaling) + finishing_steps(schedule.finish)
    if schedule.from_corner:
        steps.insert(0, TO_A_CORNER)
    return Plan(
        judged_to_the_end(steps),
        targeted_margin,
        start=schedule.start,
        rule=Rule.MOMENTUM if schedule.steps > 1 else Rule.PLAIN,
        beta_scale=schedule.momentum,
        unsquashed=True,
    )

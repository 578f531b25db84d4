"""The race in smaller balls, for a radius that is too large for its own steps.

Steps, noise and soft slopes all grow with ε. In a large ball they can overshoot an example that a
smaller ball's would find, and a larger radius would then seem the more robust.
"""

import math
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from robfast.attacks.race.annealing import Annealing
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.run import Outcome, Run, Sample, Search

T = TypeVar("T")
Steps: TypeAlias = Generator[list[Run], list[Outcome], T]

MOST_HALVINGS = 12
OVERSHOOT = 2.0  # a survivor's gradient seldom promises much more than its margin
LOUD = 0.5  # nor does noise move its margin by such a share
LARGE_CHANGE = 1 / 8  # of the pixel range, as a root mean square
SATURATED = 0.95  # half the radius gains this share only if the radius is not what limits the race
WIDENING_STEPS = 20


def in_ball(search: Steps[T], share: float) -> Steps[T]:
    """The same search, with every run's radius multiplied by `share`."""
    try:
        runs = next(search)
        while True:
            outcomes = yield [run._replace(radius=share * run.radius) for run in runs]
            runs = search.send(outcomes)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def at_radius(sample: Sample, share: float) -> Sample:
    """As a job with that share of ε would see it. What is noted on it is not kept."""
    return sample._replace(
        notes=set(),
        eps=share * sample.eps,
        typical_radius=sample.typical_radius / share,
        largest_radius=sample.largest_radius / share,
    )


def change_at(sample: Sample, radius: float) -> float:
    """Of a typical example, as a share of the pixel range. In L1 a few pixels go all the way."""
    share = radius / sample.largest_radius
    return math.sqrt(share) if sample.norm == "L1" else share


def is_large(sample: Sample) -> bool:
    """Only a goal is still hard to reach when the image is all but lost."""
    return sample.has_goal and change_at(sample, 1) > LARGE_CHANGE


def is_settled(candidates: Candidates) -> bool:
    return candidates.lowest_margin <= 0 and not candidates.sample.is_graded


def may_overshoot(candidates: Candidates) -> bool:
    """Whether the race that these candidates ran may have been hindered by its radius."""
    sample = candidates.sample
    if is_settled(candidates):
        return False
    if is_large(sample):
        return True
    # The other signs are relative to a margin, and no radius makes up for a missing gradient.
    if candidates.lowest_margin <= 0 or candidates.promised_share == 0:
        return False
    noise = change_at(sample, 1) / change_at(sample, sample.typical_radius)
    is_loud = any(
        noise * sample.spreads[candidate.target] > LOUD * candidate.margin
        for candidate in candidates.remaining
    )
    return is_loud or candidates.promised_share > OVERSHOOT


def best_gain(candidates: Candidates) -> float:
    return max(candidate.gain for candidate in candidates.remaining)


def descend(race: Callable[[Candidates], Steps[object]], whole: Candidates) -> Search:
    """After the race that `whole` ran, it runs again at half the radius for as long as it may have
    overshot. Each time, its best point then gets small steps in the whole ball."""
    sample = whole.sample
    goes_on = may_overshoot(whole)
    gain = best_gain(whole)
    for halvings in range(1, MOST_HALVINGS + 1):
        if not goes_on:
            return
        share = 0.5**halvings
        candidates = Candidates(at_radius(sample, share))
        yield from in_ball(race(candidates), share)
        is_saturated = best_gain(candidates) > SATURATED * gain > 0
        gain = max(gain, best_gain(candidates))

        candidates.keep_best(1)
        size = change_at(sample, share) / change_at(sample, 1) / 2
        widening = Annealing(WIDENING_STEPS, size=size, soft=size / 4, noise=0, momentum=0.5)
        yield from candidates.attempt(candidates.remaining, [widening])
        whole.lowest_margin = min(whole.lowest_margin, candidates.lowest_margin)
        goes_on = not is_settled(candidates) and (is_saturated or may_overshoot(candidates))

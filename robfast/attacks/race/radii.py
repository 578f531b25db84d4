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


def may_overshoot(candidates: Candidates) -> bool:
    """Whether the race that these candidates ran may have been hindered by its radius."""
    sample = candidates.sample
    is_fooled = candidates.lowest_margin <= 0
    if is_fooled and not sample.is_graded:
        return False
    # Only a goal is still hard to reach when the image is all but lost.
    if sample.has_goal and change_at(sample, 1) > LARGE_CHANGE:
        return True
    if is_fooled or candidates.promised_share == 0:  # no radius makes up for a missing gradient
        return False
    noise = change_at(sample, 1) / change_at(sample, sample.typical_radius)
    is_loud = any(
        noise * sample.spreads[candidate.target] > LOUD * candidate.margin
        for candidate in candidates.remaining
    )
    return is_loud or candidates.promised_share > OVERSHOOT


def descend(race: Callable[[Candidates], Steps[object]], candidates: Candidates) -> Search:
    """After the race that `candidates` ran, it runs again at half the radius for as long as it may
    have overshot. Each time, its best point then gets small steps in the whole ball."""
    whole = candidates
    share = 1.0
    for _ in range(MOST_HALVINGS):
        if not may_overshoot(candidates):
            return
        share /= 2
        candidates = Candidates(at_radius(whole.sample, share))
        yield from in_ball(race(candidates), share)
        candidates.keep_best(1)
        size = change_at(whole.sample, share) / change_at(whole.sample, 1) / 2
        widening = Annealing(WIDENING_STEPS, size=size, soft=size / 4, noise=0, momentum=0.5)
        yield from candidates.attempt(candidates.remaining, [widening])
        whole.lowest_margin = min(whole.lowest_margin, candidates.lowest_margin)

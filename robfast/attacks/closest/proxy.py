"""The smallest distance through a proxy. Its boundary is not the model's, so no run can track that:
short searches bisect the radius instead."""

import math

from robfast.attacks.closest.at_radius import first_success
from robfast.attacks.closest.plans import COPY, OFFER
from robfast.attacks.race import proxy
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import Round
from robfast.attacks.race.targets import nearest_first
from robfast.attacks.run import Run, Sample, Search

TARGETS = 3
ROUNDS = [Round(gap=1.0, slack=0, candidates=1, runs=(proxy.CLIMB._replace(steps=12),))]
PRECISION = {"fast": 1.1, "standard": 1.02, "thorough": 1.005}  # the ratio of the last two radii
MOST_RADII = 24


def bisect_radius(sample: Sample, effort: str) -> Search:
    targets = nearest_first(sample)[:TARGETS]
    failing = 0.0
    succeeding = math.inf
    radius = min(sample.typical_radius, 1)
    for _ in range(MOST_RADII):
        search = proxy.climb(Candidates(sample), targets, ROUNDS)
        point = yield from first_success(search, sample, radius, first_shelf=1)
        if point:
            yield [Run(COPY, shelf=0, origin=point.shelf)]
            succeeding = radius
        else:
            failing = radius
        if failing == 1 or succeeding <= failing * PRECISION[effort]:
            break
        if succeeding == math.inf:
            radius = min(2 * radius, 1)
        else:
            radius = math.sqrt(failing * succeeding) if failing else radius / 2
    if succeeding < math.inf:
        yield [Run(OFFER, shelf=1, origin=0)]

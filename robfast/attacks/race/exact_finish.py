"""Reduced precision finds a local maximum, but its rounded gradients stop just short of the top.
A sample that survives by so little gets one short run on the model itself."""

from dataclasses import replace
from functools import cache
from operator import attrgetter

from robfast.attacks.race.annealing import Annealing, annealing_plan
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.run import Plan, Search
from robfast.core.verdict import size_of

FINISH = Annealing(10, size=0.1, soft=0, noise=0, momentum=0.5, finish=14)
SHORTFALL = 1 / 8  # the most that rounded gradients cost, as a share of the margins in doubt


@cache
def finishing_plan(norm: str) -> Plan:
    return replace(annealing_plan(FINISH, has_soft_slopes=False, norm=norm), exact=True)


def exact_finish(candidates: Candidates) -> Search:
    sample = candidates.sample
    if not sample.doubt:
        return
    best = max(candidates.remaining, key=attrgetter("loss"))
    if 0 < -best.loss < SHORTFALL * sample.doubt * size_of(sample.scores):
        yield from candidates.run_plans([(best, finishing_plan(sample.norm))])

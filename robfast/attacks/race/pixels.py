"""The race in L0: successive halving over targets, with runs that sum soft gradients."""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

from robfast.attacks.race.annealing import decay
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import Effort
from robfast.attacks.run import Move, Plan, Rule, Run, Search, Step, judged_to_the_end
from robfast.core import losses

SHELVES = 20


class PixelRound(NamedTuple):
    """The closest `candidates` targets with a gap below `gap` get a run of each width."""

    gap: float
    candidates: int
    steps: int
    widths: tuple[float, ...]  # of the soft slopes
    swaps: int = 0  # queries that follow


FIRST_ROUNDS = (
    PixelRound(gap=math.inf, candidates=9, steps=10, widths=(2.0,)),
    PixelRound(gap=1.0, candidates=3, steps=30, widths=(1.0, 3.0)),
)
# These start from random points, so a longer effort repeats them.
RESTART_ROUNDS = (
    PixelRound(gap=0.4, candidates=2, steps=50, widths=(0.5, 1.0, 2.0, 4.0), swaps=200),
    PixelRound(gap=0.15, candidates=2, steps=50, widths=(0.3, 0.7, 1.5, 3.0), swaps=600),
)


@cache
def pixel_plan(count: int, width: float, is_noisy: bool) -> Plan:
    """Each of `count` steps goes to the best point for a decaying sum of the gradients so far."""
    steps = []
    for i in range(count):
        noise = 1e-6 if is_noisy and i % 3 == 0 else 0.0
        steps.append(Step(1, soft=width * decay(i / count), noise=noise))
    return Plan(
        judged_to_the_end(steps),
        losses.targeted_margin,
        start=Move.BALL if is_noisy else Move.CLEAN,
        rule=Rule.MOMENTUM,
        beta_scale=0.9,
        unsquashed=True,
    )


@cache
def swap_plan(queries: int) -> Plan:
    return Plan([Step(0)] * queries, losses.margin, Move.SHELF, squares=True, unsquashed=True)


def round_plans(round: PixelRound, has_soft_slopes: bool) -> list[Plan]:
    if not has_soft_slopes:  # then only noise makes the runs differ
        return [pixel_plan(round.steps, width=0.0, is_noisy=True)] * len(round.widths)
    is_noisy = round in RESTART_ROUNDS
    return [pixel_plan(round.steps, width, is_noisy) for width in round.widths]


def search(candidates: Candidates, effort: Effort) -> Search:
    for round in FIRST_ROUNDS + RESTART_ROUNDS * int(effort.length):
        if round is not FIRST_ROUNDS[0]:
            close = [candidate for candidate in candidates.remaining if candidate.gap <= round.gap]
            if not close:
                return
            candidates.remaining = close
        candidates.keep_best(round.candidates)
        plans = round_plans(round, candidates.sample.has_kinks)
        yield from candidates.run_plans(list(product(candidates.remaining, plans)))
        if round.swaps:
            leader = candidates.remaining[-1]
            spare_shelf = next(candidates.free_shelves())
            yield [Run(swap_plan(round.swaps), shelf=spare_shelf, origin=leader.shelf)]

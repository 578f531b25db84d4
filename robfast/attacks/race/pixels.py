"""The race in L0: successive halving over targets, with runs that sum soft gradients."""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

from robfast.attacks.race.annealing import decay
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import Effort
from robfast.attacks.race.targets import clean_margin
from robfast.attacks.run import Move, Plan, Rule, Sample, Search, Step, judged_to_the_end
from robfast.attacks.square import Square, square_plan
from robfast.core import losses

SHELVES = 20
UNSMOOTHED = 3  # multiplies the gaps without soft slopes: a gradient then says little of a corner


class PixelRound(NamedTuple):
    """The closest `candidates` targets with a gap below `gap` get a run of each width."""

    gap: float
    candidates: int
    steps: int
    widths: tuple[float, ...]  # of the soft slopes


class SwapRound(NamedTuple):
    """While the gap is below `gap`, Sparse-RS runs from the best point, and from `starts` random
    ones. Those reach other pixels than gradients lead to."""

    gap: float
    queries: int  # in each run
    starts: int


FIRST_ROUNDS = (
    PixelRound(gap=math.inf, candidates=9, steps=10, widths=(2.0,)),
    PixelRound(gap=1.0, candidates=3, steps=30, widths=(1.0, 3.0)),
)
# These start from random points, so a longer effort repeats them.
RESTART_ROUNDS = (
    PixelRound(gap=0.4, candidates=2, steps=50, widths=(0.5, 1.0, 2.0, 4.0)),
    PixelRound(gap=0.15, candidates=2, steps=50, widths=(0.3, 0.7, 1.5, 3.0)),
)
SWAP_ROUNDS = (
    SwapRound(gap=0.6, queries=300, starts=1),
    SwapRound(gap=0.2, queries=1000, starts=2),
    SwapRound(gap=0.08, queries=1000, starts=3),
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


@cache
def fresh_swap_plan(queries: int) -> Plan:
    return square_plan(queries, losses.margin, pace=Square.queries / queries, unsquashed=True)


def round_plans(round: PixelRound, sample: Sample) -> list[Plan]:
    if not sample.has_kinks:  # then only noise makes the runs differ
        return [pixel_plan(round.steps, width=0.0, is_noisy=True)] * len(round.widths)
    is_noisy = round in RESTART_ROUNDS or sample.is_graded  # it may be flat at the clean image
    return [pixel_plan(round.steps, width, is_noisy) for width in round.widths]


def swap_pixels(candidates: Candidates, leeway: float, effort: Effort) -> Search:
    """Swaps are untargeted, so their gap is that of the clean margin."""
    sample = candidates.sample
    candidates.keep_best(1)
    (leader,) = candidates.remaining
    leader.margin = clean_margin(sample)
    for round in SWAP_ROUNDS * int(effort.length):
        if round is SWAP_ROUNDS[0]:  # the gap is still that of gradients alone
            is_due = leader.gap <= leeway * round.gap
        else:
            is_due = 0 <= leader.gap <= round.gap
        if is_due:
            plans = [swap_plan(round.queries)] + [fresh_swap_plan(round.queries)] * round.starts
            yield from candidates.run_plans([(leader, plan) for plan in plans])


def search(candidates: Candidates, effort: Effort) -> Search:
    sample = candidates.sample
    leeway = 1 if sample.has_kinks else UNSMOOTHED
    for round in FIRST_ROUNDS + RESTART_ROUNDS * int(effort.length):
        limit = leeway * round.gap
        close = [candidate for candidate in candidates.remaining if not candidate.gap > limit]
        if not close:
            break
        candidates.remaining = close
        candidates.keep_best(round.candidates)
        plans = round_plans(round, sample)
        yield from candidates.run_plans(list(product(candidates.remaining, plans)))
    yield from swap_pixels(candidates, leeway, effort)

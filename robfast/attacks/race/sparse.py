"""The race where a few pixels may change freely: in L0, and for a patch.

Each target first gets the step that is exact for a linear model. Beyond that, L0 races targets
with runs that sum soft gradients, and a patch races its positions, from coarse to fine.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from robfast.attacks.race import masking
from robfast.attacks.race.annealing import fall
from robfast.attacks.race.candidates import Candidates
from robfast.attacks.race.efforts import VERTEX, Effort
from robfast.attacks.run import Move, Note, Outcome, Plan, Rule, Run, Sample, Search, Step
from robfast.attacks.run import judged_to_the_end as judged
from robfast.core import losses

WAVE = 64  # positions that are tried side by side
MOST_POSITIONS = 1024  # in the finest grid
NORMS = {"L0": 20, "patch": WAVE}  # with the shelves that each needs


class PixelRound(NamedTuple):
    """The closest `candidates` targets with a gap below `gap` get a run of each width."""

    gap: float
    candidates: int
    steps: int
    widths: tuple[float, ...]
    swaps: int = 0  # queries that follow


PIXEL_ROUNDS = (
    PixelRound(math.inf, 9, 10, (2.0,)),
    PixelRound(1.0, 3, 30, (1.0, 3.0)),
    PixelRound(0.4, 2, 50, (0.5, 1.0, 2.0, 4.0), swaps=200),
    PixelRound(0.15, 2, 50, (0.3, 0.7, 1.5, 3.0), swaps=600),
)


class PatchRound(NamedTuple):
    """While the gap is below `gap`, the best `positions` get fresh runs."""

    gap: float
    positions: int
    steps: int
    targets: int = 0  # or, with none, whichever wrong class leads
    restarts: int = 1


# While the gap is below the limit, one position in so many gets a step. One in five, a knight's
# move apart, is next to every position, and has odd and even ones for a strided network.
FINER_GRIDS = (4.0, 5), (1.0, 1)
PATCH_ROUNDS = (
    PatchRound(1.5, 60, 4),
    PatchRound(1.0, 12, 6, restarts=3),
    PatchRound(1.0, 2, 5, targets=9),
    PatchRound(0.6, 15, 6, targets=3),
    # One noisy step ranks a position poorly, so the closest samples get a second look at many.
    PatchRound(0.25, 250, 3),
    PatchRound(0.25, 25, 10, restarts=2),
    PatchRound(0.15, 8, 5, targets=9),
)


@cache
def pixel_plan(steps: int, width: float, is_noisy: bool) -> Plan:
    """Each step goes to the best point for a decaying sum of the gradients so far."""
    plan = [
        Step(1, soft=width * fall(i / steps), noise=1e-6 * (is_noisy and i % 3 == 0))
        for i in range(steps)
    ]
    start = Move.BALL if is_noisy else Move.CLEAN
    return Plan(judged(plan), losses.targeted_margin, start, Rule.MOMENTUM, 0.9, unsquashed=True)


@cache
def swap_plan(queries: int) -> Plan:
    return Plan([Step(0)] * queries, losses.margin, Move.SHELF, squares=True, unsquashed=True)


def race_pixels(candidates: Candidates, effort: Effort) -> Search:
    is_soft = candidates.sample.has_kinks
    rounds = PIXEL_ROUNDS[: 2 if effort.length < 1 else None]
    for nth, round in enumerate(rounds + rounds[2:] * int(effort.length - 1)):
        close = [c for c in candidates.remaining if c.gap <= round.gap or nth == 0]
        if not close:
            return
        candidates.remaining = close
        candidates.keep_best(round.candidates)
        plans = [
            pixel_plan(round.steps, width * is_soft, nth > 1 or not is_soft)
            for width in round.widths
        ]
        yield from candidates.run_plans(list(product(candidates.remaining, plans)))
        if round.swaps:
            shelf = candidates.remaining[-1].shelf
            spare = next(candidates.free_shelves())
            yield [Run(swap_plan(round.swaps), shelf=spare, origin=shelf)]


@cache
def patch_plan(steps: int, is_targeted: bool) -> Plan:
    """On true gradients, which did better than soft ones."""
    plan = [Step(1.05 - i / steps) for i in range(steps)]
    loss = losses.targeted_margin if is_targeted else losses.margin
    return Plan(judged(plan), loss, Move.BALL, Rule.MOMENTUM, 0.5, unsquashed=True)


def grid(sample: Sample, side: int, stride: int) -> list[tuple[int, int]]:
    """Top left corners, with the last row and column."""
    ends = (max(size - side, 0) for size in sample.size)
    return list(product(*(sorted({*range(0, end, stride), end}) for end in ends)))


def try_positions(
    sample: Sample, runs: Sequence[tuple[tuple[int, int], Plan, int]]
) -> Generator[list[Run], list[Outcome], list[Outcome]]:
    outcomes: list[Outcome] = []
    while wave := runs[len(outcomes) : len(outcomes) + WAVE]:
        outcomes += yield [
            Run(plan, target, shelf, place=1 + top * sample.size[1] + left)
            for shelf, ((top, left), plan, target) in enumerate(wave)
        ]
    return outcomes


def race_positions(sample: Sample, side: int, targets: Sequence[int], effort: Effort) -> Search:
    clean = sample.scores[sample.label] - sample.scores[sample.rivals(sample.scores)[0]]
    best: dict[tuple[int, int], float] = {}

    def attempt(
        positions: Iterable[tuple[int, int]], steps: int, targets: Sequence[int] = ()
    ) -> Search:
        plan = patch_plan(steps, bool(targets))
        runs = [(position, plan, target) for position in positions for target in targets or [0]]
        outcomes = yield from try_positions(sample, runs)
        for (position, *_), outcome in zip(runs, outcomes, strict=True):
            best[position] = max(best.get(position, -math.inf), outcome.loss)

    def leaders(count: int) -> list[tuple[int, int]]:
        return sorted(best, key=best.__getitem__, reverse=True)[: math.ceil(count * effort.length)]

    def gap() -> float:
        loss = max(best.values())
        return -loss / (clean + loss) if clean + loss > 0 else math.inf

    stride = max(math.ceil(math.sqrt(math.prod(sample.size) / MOST_POSITIONS)), 1)
    yield from attempt(grid(sample, side, max(3 * stride, side // 2)), 2)
    yield from attempt(leaders(4), 5, targets[:3])
    for limit, period in FINER_GRIDS if effort.length >= 1 else ():
        if gap() > limit * effort.length:
            break
        untried = (p for p in grid(sample, side, stride) if p not in best)
        yield from attempt((p for p in untried if (p[0] + 2 * p[1]) // stride % period == 0), 1)
        yield from attempt(leaders(10), 4)
    while stride > 1:
        stride //= 2
        near = product(leaders(8), product((-stride, 0, stride), repeat=2))
        moved = {(top + down, left + across) for (top, left), (down, across) in near}
        yield from attempt(sorted(p for p in moved if is_inside(sample, side, p)), 2)
    for round in PATCH_ROUNDS:
        if gap() <= round.gap:
            positions = leaders(round.positions) * round.restarts
            yield from attempt(positions, round.steps, targets[: round.targets])


def is_inside(sample: Sample, side: int, position: tuple[int, int]) -> bool:
    return all(0 <= at <= size - side for at, size in zip(position, sample.size, strict=True))


def search(sample: Sample, targets: Sequence[int], effort: Effort) -> Search:
    candidates = Candidates(sample)
    outcomes = yield from candidates.attempt(candidates.enter(targets), [VERTEX])
    if not any(0 < outcome.promised < math.inf for outcome in outcomes):
        sample.notes.add(Note.NO_GRADIENT)
        yield from masking.fall_back(sample)
    elif sample.norm == "L0":
        yield from race_pixels(candidates, effort)
    else:
        nearest = [c.target for c in sorted(candidates.remaining, key=lambda c: -c.loss)]
        yield from race_positions(sample, int(sample.eps), nearest, effort)

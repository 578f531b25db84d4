"""An attack that needs only the predicted class, after RayS (Chen and Gu, KDD 2020).

It keeps a vector of signs, and the smallest radius at which that corner of the ball fools the
model. It flips a block of the signs, and keeps the flip if the corner then fools at a smaller
radius. The blocks halve in size with each sweep.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import cycle, product
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from robfast.attacks.run import Attack, Move, Outcome, Plan, Run, Sample, Search
from robfast.core import losses
from robfast.core.settings import check_counts

LOOK = Plan([], losses.margin, Move.SHELF, squares=True)
COARSEST = 0.01  # of the precisions, as shares of the radius
PRECISION_BY_SHARE = 0.3  # of the image that a block covers
Answer: TypeAlias = Generator[list[Run], list[Outcome], bool]


class OutOfQueries(Exception):
    pass


def blocks(shape: tuple[int, int, int]) -> Iterator[tuple[int, slice, slice]]:
    """Of one channel each, from whole channels down to single pixels."""
    channels, height, width = shape
    rows = columns = 1
    while True:
        ys, xs = (
            [slice(i * size // parts, (i + 1) * size // parts) for i in range(parts)]
            for size, parts in ((height, rows), (width, columns))
        )
        yield from ((channel, y, x) for y, x, channel in product(ys, xs, range(channels)))
        if (rows, columns) == (height, width):
            return
        if height / rows >= width / columns:
            rows = min(2 * rows, height)
        else:
            columns = min(2 * columns, width)


@dataclass(frozen=True, kw_only=True)
class RayS(Attack):
    """Searches the corners of the L∞ ball by the predicted class alone."""

    queries: int = 1000

    def __post_init__(self) -> None:
        check_counts(queries=self.queries)

    @property
    def norms(self) -> tuple[str, ...]:
        return ("Linf",)

    def search(self, sample: Sample) -> Search:
        left = self.queries

        def fools(signs: NDArray[np.int8], radius: float) -> Answer:
            nonlocal left
            if (left := left - 1) < 0:
                raise OutOfQueries
            plan = LOOK if radius <= 1 else LOOK.quietly
            (outcome,) = yield [Run(plan, beat=math.inf, radius=max(radius, 1), corner=signs)]
            return outcome.margin < 0

        def lowered(
            signs: NDArray[np.int8], high: float, precision: float
        ) -> Generator[list[Run], list[Outcome], float]:
            """From a radius that fools: down in doubling steps, and then by bisection."""
            step = 2 * precision
            while high > 1 and (yield from fools(signs, low := max(high * math.exp(-step), 1))):
                high, step = low, 2 * step
            while high > 1 and high > low * (1 + 2.5 * precision):
                is_fooled = yield from fools(signs, middle := math.sqrt(low * high))
                low, high = (low, middle) if is_fooled else (middle, high)
            return high

        shape = (sample.length // math.prod(sample.size), *sample.size)
        signs, radius, is_found = np.ones(shape, np.int8), sample.largest_radius, False
        try:
            for block in cycle([(slice(0),), *blocks(shape)]):
                flipped = signs.copy()
                flipped[block] *= -1
                if (yield from fools(flipped, radius)):
                    signs, is_found = flipped, True
                    # A small block moves the radius little, and a coarse search would lose that.
                    fine = PRECISION_BY_SHARE * signs[block].size / signs.size or COARSEST
                    radius = yield from lowered(signs, radius, min(fine, COARSEST))
                elif not is_found:  # so wander until some corner fools
                    signs = flipped
                if radius <= 1 and is_found:
                    return
        except OutOfQueries:
            return

"""A random model's accuracy and its interval, from its records' draws."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robfast.core.record import Record

# The 97.5% point of Student's t, as a series in one over the degrees of freedom.
STUDENT_SERIES = 1.960, 2.372, 2.822, 2.556, 1.590


class Estimate(NamedTuple):
    """With its 95% interval for the choice of draws, on these images."""

    accuracy: float
    low: float
    high: float


def student_95(draws: int) -> float:
    return round(sum(term / (draws - 1) ** power for power, term in enumerate(STUDENT_SERIES)), 2)


def estimate(hits: Sequence[str]) -> Estimate:
    """The samples' nth draws may come from one call, so they count as one cluster."""
    table = np.zeros((max(map(len, hits)),))
    shares = [row.count("1") / len(row) for row in hits]
    for row, share in zip(hits, shares, strict=True):
        misses = np.array([*map(int, row)]) - share
        table[: len(row)] += misses / math.sqrt(len(row) * (len(row) - 1))
    accuracy = sum(shares) / len(hits)
    error = float(np.linalg.norm(table)) / len(hits)
    # The last term stands for a flip too rare to have been drawn.
    half = student_95(len(table)) * error + 1 / sum(map(len, hits))
    return Estimate(accuracy, max(accuracy - half, 0), min(accuracy + half, 1))


def expected_of(records: Sequence[Record]) -> tuple[Estimate, Estimate] | None:
    hits = [record.hits for record in records if record.hits]
    if len(hits) < len(records):
        return None
    return estimate([clean for clean, _ in hits]), estimate([attacked for _, attacked in hits])

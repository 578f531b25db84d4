"""Tests and intervals for shares of samples."""

import math
from statistics import NormalDist


def at_most(count: int, trials: int, share: float) -> float:
    """The chance of no more than `count` successes."""
    logs = (
        math.lgamma(trials + 1)
        - math.lgamma(k + 1)
        - math.lgamma(trials - k + 1)
        + k * math.log(share)
        + (trials - k) * math.log1p(-share)
        for k in range(count + 1)
    )
    return sum(map(math.exp, logs))


def upper_bound(count: int, trials: int, risk: float = 0.05) -> float:
    """Clopper and Pearson's one-sided bound: the share at which so few have that chance."""
    low = 0.0
    high = 1.0
    for _ in range(40):
        middle = (low + high) / 2
        if at_most(count, trials, middle) > risk:
            low = middle
        else:
            high = middle
    return high


def mcnemar(only_first: int, only_second: int) -> float:
    """The two-sided p-value for paired verdicts, from the samples on which they differ."""
    return min(2 * at_most(min(only_first, only_second), only_first + only_second, 0.5), 1.0)


def wilson(count: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    z = NormalDist().inv_cdf(0.975)
    centre = count + z * z / 2
    half = z * math.sqrt(count * (trials - count) / trials + z * z / 4)
    return max(centre - half, 0) / (trials + z * z), min((centre + half) / (trials + z * z), 1)

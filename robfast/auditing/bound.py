"""The audit's random samples, and what one says of all the survivors."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from hashlib import sha256

RISK = 0.05


def drawn(ids: Iterable[int], count: int, key: str) -> list[int]:
    """Without replacement. The key alone decides, on any machine and in any version of Python."""
    return sorted(ids, key=lambda index: sha256(f"{key} {index}".encode()).digest())[:count]


def log_choose(total: int, count: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)


def chance_of_at_most(broken: int, sampled: int, breakable: int, survivors: int) -> float:
    """The hypergeometric distribution's lower tail."""
    unbreakable = survivors - breakable
    samples = log_choose(survivors, sampled)
    return sum(
        math.exp(log_choose(breakable, count) + log_choose(unbreakable, sampled - count) - samples)
        for count in range(max(sampled - unbreakable, 0), min(broken, breakable) + 1)
    )


def most_breakable(broken: int, sampled: int, survivors: int) -> int:
    """An exact one-sided bound on how many of all the survivors the attack would break."""

    def is_ruled_out(breakable: int) -> bool:
        return chance_of_at_most(broken, sampled, breakable, survivors) < RISK

    possible = range(broken, broken + survivors - sampled + 1)
    return possible[bisect_left(possible, True, key=is_ruled_out) - 1]


def divergence(observed: float, true: float) -> float:
    """Kullback and Leibler's, between two coins."""
    pairs = (observed, true), (1 - observed, 1 - true)
    return sum(p * math.log(p / q) for p, q in pairs if p > 0)


def most_lost(lost: float, sampled: int, survivors: int) -> float:
    """The same where each sample loses a share from 0 to 1, as a random model's do. It is
    Hoeffding's bound (1963), which holds without replacement too."""
    mean = lost / sampled
    low = mean
    high = 1.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        if sampled * divergence(mean, middle) < -math.log(RISK):
            low = middle
        else:
            high = middle
    return min(high * survivors, lost + survivors - sampled)


def sample_for_width(images: float, survivors: int, is_random: bool) -> int:
    """The smallest that bounds the loss to so many images, if the attack breaks none."""
    bound = most_lost if is_random else most_breakable
    sizes = range(1, survivors + 1)
    return 1 + bisect_left(sizes, True, key=lambda size: bound(0, size, survivors) <= images)

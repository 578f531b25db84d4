"""Which wrong classes to attack, and in what order. The race and the curve both choose here."""

import math
from collections.abc import Collection, Iterable, Sequence

from robfast.attacks.run import Outcome, Sample


def distance(sample: Sample, target: int) -> float:
    """The clean margin, in units of how far noise moves it."""
    return (sample.scores[sample.label] - sample.scores[target]) / sample.spreads[target]


def nearest_first(sample: Sample) -> list[int]:
    """A low logit with a steep slope may be the nearest."""
    own = sample.scores[sample.label]
    return sample.rivals(
        [(z - own) / s for z, s in zip(sample.scores, sample.spreads, strict=True)]
    )


def within_reach(sample: Sample, targets: Sequence[int], tried: int, reach: float) -> list[int]:
    """Of those after the first `tried`. The second nearest is always in reach."""
    return [t for t in targets[tried:] if t == targets[1] or not distance(sample, t) > reach]


def risen(
    sample: Sample, outcomes: Iterable[Outcome], known: Collection[int], leaders: int
) -> list[int]:
    """Further targets that the runs have raised to among so many highest wrong classes."""
    found = {t for outcome in outcomes for t in outcome.leaders(sample.label)[:leaders]}
    return sorted(t for t in found.difference(known) if sample.scores[t] > -math.inf)

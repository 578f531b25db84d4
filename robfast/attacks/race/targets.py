"""Which wrong classes to attack, and in what order. The race and the curve both choose here."""

import math
from collections.abc import Collection, Iterable, Sequence

from robfast.attacks.run import Outcome, Sample


def clean_margin(sample: Sample) -> float:
    """How far the label's score is above the highest wrong one."""
    runner_up = sample.rivals(sample.scores)[0]
    return sample.scores[sample.label] - sample.scores[runner_up]


def distance(sample: Sample, target: int) -> float:
    """The clean margin to this target, in units of how far noise moves it."""
    return (sample.scores[sample.label] - sample.scores[target]) / sample.spreads[target]


def nearest_first(sample: Sample) -> list[int]:
    """A low logit with a steep slope may be the nearest."""
    label_score = sample.scores[sample.label]
    nearness = [
        (score - label_score) / spread
        for score, spread in zip(sample.scores, sample.spreads, strict=True)
    ]
    return sample.rivals(nearness)


def within_reach(sample: Sample, targets: Sequence[int], tried: int, reach: float) -> list[int]:
    """Of those after the first `tried`. The second nearest is always in reach, and so is every
    target if the reach is NaN."""
    return [
        target
        for target in targets[tried:]
        if target == targets[1] or not distance(sample, target) > reach
    ]


def risen(
    sample: Sample, outcomes: Iterable[Outcome], known: Collection[int], leaders: int
) -> list[int]:
    """Further targets that the runs have raised to among so many highest wrong classes."""
    leading: set[int] = set()
    for outcome in outcomes:
        leading.update(outcome.leaders(sample.label)[:leaders])
    new_targets = leading.difference(known)
    return sorted(target for target in new_targets if sample.scores[target] > -math.inf)

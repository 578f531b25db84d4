"""A sample's outputs as logits, from logits, log-probabilities or probabilities."""

import math
from typing import NamedTuple

from robfast import losses
from robfast.attacks.run import Sample


class Scores(NamedTuple):
    logits: list[float]
    margin: losses.Loss
    targeted_margin: losses.Loss


def scores_of(sample: Sample) -> Scores:
    """Log-probabilities are shifted logits already. Probabilities need their logarithm."""
    outputs = sample.logits
    if min(outputs) >= 0 and abs(sum(outputs) - 1) < 0.01:
        logits = [math.log(max(p, losses.LEAST_PROBABILITY)) for p in outputs]
        return Scores(logits, losses.log_margin, losses.targeted_log_margin)
    return Scores(outputs, losses.margin, losses.targeted_margin)

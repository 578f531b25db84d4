"""The one rule for whether an image is classified correctly, and whether it is in the ball."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Logits move by about a millionth of their size when the batch size changes.
ROUNDING = 1e-5


def rounding(dtype: torch.dtype) -> float:
    return max(ROUNDING, torch.finfo(dtype).eps)


def float32_below(value: float) -> float:
    """The nearest float32 may be above a limit, and would let points past it."""
    rounded = np.float32(value)
    return float(rounded if float(rounded) <= value else np.nextafter(rounded, np.float32("-inf")))


class Bounds(NamedTuple):
    """The pixel range."""

    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def in_float32(self) -> tuple[float, float]:
        return 0 - float32_below(-self.low), float32_below(self.high)

    def __str__(self) -> str:
        return f"[{self.low:g}, {self.high:g}]"


UNIT = Bounds(0.0, 1.0)


class Verdict(IntEnum):
    CORRECT = 0
    TIED = 1  # the label shares the top logit, and `argmax` picks it
    THIN = 2  # `argmax` picks another class, by no more than rounding noise
    BROKEN = 3
    INVALID = 4  # the output proves nothing either way


def judge(logits: Tensor, labels: Tensor) -> Tensor:
    """A `Verdict` for each row. Ties go as `argmax` decides, as in the user's own accuracy."""
    share, logits = (
        rounding(logits.dtype),
        logits.to(torch.promote_types(logits.dtype, torch.float32)),
    )
    own = logits.gather(1, labels[:, None])[:, 0]
    lead = logits.scatter(1, labels[:, None], -torch.inf).amax(1) - own
    # A log-probability may be −∞, which says nothing of the rounding in the others.
    noise = share * logits.nan_to_num(neginf=0).abs().amax(1)
    wrong = torch.where(lead > noise, Verdict.BROKEN, Verdict.THIN)
    right = torch.where(lead == 0, Verdict.TIED, Verdict.CORRECT)
    verdicts = torch.where(logits.argmax(1) == labels, right, wrong)
    return torch.where(logits.amax(1).isfinite(), verdicts, Verdict.INVALID)


def is_feasible(points: Tensor, clean: Tensor, eps: float, bounds: Bounds = UNIT) -> Tensor:
    """Whether each row is within eps of its clean row, in float64, and in the pixel range."""
    points, clean = points.flatten(1), clean.flatten(1)
    near = (points.double() - clean).abs_().amax(1) <= eps
    low, high = bounds.in_float32
    return near & (points.amin(1) >= low) & (points.amax(1) <= high)

"""The one rule for whether an image is classified correctly."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from heapq import nlargest
from typing import TypeAlias

import torch
from torch import Tensor

Model: TypeAlias = Callable[[Tensor], Tensor]

# Logits move by about a millionth of their size when the batch size changes.
ROUNDING = 1e-5
# A class is masked if its logit is negative, this large, and so many times the two highest.
LEAST_MASK, MASK_RATIO = 1000, 100
STEEP_RATIO = 10


def without_masks(logits: Tensor) -> Tensor:
    """With 0 for −∞ or a mask, which says nothing of the others' size or rounding."""
    highest = logits.topk(min(logits.shape[1], 2)).values.nan_to_num(neginf=0)
    limit = (MASK_RATIO * highest.abs().amax(1, True)).clamp(min=LEAST_MASK)
    return logits.masked_fill(logits <= -limit, 0)


def size_of(logits: Sequence[float]) -> float:
    """The largest magnitude in one row, masks aside."""
    limit = max(LEAST_MASK, *(MASK_RATIO * abs(z) for z in nlargest(2, logits) if z > -math.inf))
    return max(abs(z) for z in logits if z > -limit)


def with_infinite_masks(scores: list[float], spreads: Sequence[float]) -> list[float]:
    """With −∞ for each mask, so that no attack aims at it. `spreads` say how far noise moves each
    class: one that is far steeper than the others is no mask, however low it lies."""
    if min(scores) > -LEAST_MASK:
        return scores
    size = size_of(scores)
    classes = list(zip(scores, spreads, strict=True))
    steep = STEEP_RATIO * min(spread for score, spread in classes if score >= -size)
    return [-math.inf if score < -size and spread <= steep else score for score, spread in classes]


def rounding(dtype: torch.dtype) -> float:
    return max(ROUNDING, torch.finfo(dtype).eps)


class Verdict(IntEnum):
    CORRECT = 0
    TIED = 1  # the label shares the top logit, and `argmax` picks it
    THIN = 2  # `argmax` picks another class, by no more than rounding noise
    BROKEN = 3
    INVALID = 4  # the output proves nothing either way


FOOLED = Verdict.THIN, Verdict.BROKEN


def judge(logits: Tensor, labels: Tensor) -> Tensor:
    """A `Verdict` for each row. Ties go as `argmax` decides, as in the user's own accuracy."""
    share = rounding(logits.dtype)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    own = logits.gather(1, labels[:, None])[:, 0]
    lead = logits.scatter(1, labels[:, None], -torch.inf).amax(1) - own
    noise = share * without_masks(logits).abs().amax(1)
    wrong = torch.where(lead > noise, Verdict.BROKEN, Verdict.THIN)
    right = torch.where(lead == 0, Verdict.TIED, Verdict.CORRECT)
    verdicts = torch.where(logits.argmax(1) == labels, right, wrong)
    return torch.where(logits.amax(1).isfinite(), verdicts, Verdict.INVALID)


def is_near_tie(logits: Tensor) -> Tensor:
    """Whether another device or batch size could swap each row's first two classes."""
    first, second = logits.double().topk(2).values.unbind(1)
    return first - second <= 4 * rounding(logits.dtype) * without_masks(logits).abs().amax(1)


def keeps_order(before: Tensor, after: Tensor) -> bool:
    """Saturation may tie two classes, and rounding swap a near tie, but no more."""
    ranked = after.gather(1, before.argsort(1))
    slack = 4 * torch.finfo(after.dtype).eps * ranked[:, 1:].abs().nan_to_num(posinf=0)
    return bool((ranked[:, :-1] <= ranked[:, 1:] + slack).all())

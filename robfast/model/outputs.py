"""Checks of what the model returns."""

from collections.abc import Sequence

from torch import Tensor

from robfast.core import limits
from robfast.core.errors import InputError
from robfast.core.verdict import Verdict
from robfast.data.sources import Source


def check_logits(logits: object, rows: int) -> Tensor:
    if not isinstance(logits, Tensor):
        raise InputError(f"the model must return a tensor of logits, not {type(logits).__name__}")
    if logits.ndim != 2 or len(logits) != rows or not logits.is_floating_point():
        raise InputError(
            f"the model must return floating-point logits of shape ({rows}, classes) for {rows} "
            f"images, not {logits.dtype} of shape {tuple(logits.shape)}"
        )
    return logits


def check_finite(verdicts: Tensor, ids: Sequence[int]) -> None:
    if (invalid := verdicts == Verdict.INVALID).any():
        raise InputError(
            f"the model's logits are NaN or infinite on clean image "
            f"{ids[int(invalid.nonzero()[0])]}; check its weights and normalisation"
        )


def check_classes(classes: int, source: Source, is_binary: bool) -> None:
    """The limits come first, since a data set must be read through for its labels."""
    limits.check_limit(classes, limits.CLASSES, "classes", "return only the logits that count")
    limits.check_limit(classes * len(source), limits.LOGITS, "logits", "evaluate in parts")
    lowest, highest = source.labels.aminmax()
    if lowest >= 0 and highest < classes:
        return
    fix = "number them as its outputs are"
    if is_binary:
        fix = f"it gives one logit per image, so {fix}, or return at least two classes' logits"
    elif source.class_folders:
        count = len(source.class_folders.labels)
        fix = f"there are {count} class folders for {classes} logits; name each by its class number"
    raise InputError(
        f"labels must be from 0 to {classes - 1} for this model, but range from {lowest} to "
        f"{highest}; {fix}"
    )

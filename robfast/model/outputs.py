"""Checks of what the model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robfast.core import limits
from robfast.core.errors import InputError
from robfast.core.verdict import Verdict

Place = int | str | None  # in the output: an index, a key or an attribute, or None for all of it


def taken_from(output: Any, place: Place) -> Any:
    if place is not None:
        is_attribute = isinstance(place, str) and not isinstance(output, Mapping)
        output = getattr(output, str(place)) if is_attribute else output[place]
    return torch.as_tensor(output) if isinstance(output, np.ndarray) else output


def places_of_logits(output: Any) -> list[Place]:
    """Where they may be. Of a tuple's tensors of one width only the first counts, as a main head
    comes before an auxiliary one."""
    if "logits" in output if isinstance(output, Mapping) else hasattr(output, "logits"):
        return ["logits"]
    if not isinstance(output, Mapping | tuple | list):
        return [None]
    widths: dict[int, Place] = {}
    for place in output if isinstance(output, Mapping) else range(len(output)):
        if getattr(part := taken_from(output, place), "ndim", 0) == 2 and part.shape[1] > 1:
            first = widths.setdefault(part.shape[1], place)
            if first != place and isinstance(output, Mapping):
                raise InputError(
                    f"the model's logits may be its {first!r} or its {place!r}; "
                    "return them alone, or under the key 'logits'"
                )
    return list(widths.values()) or [None]


def check_logits(logits: object, rows: int) -> Tensor:
    if not isinstance(logits, Tensor):
        raise InputError(f"the model must return a tensor of logits, not {type(logits).__name__}")
    if logits.shape in ((rows,), (rows, 1)):
        raise InputError(
            "the model gives one logit z per image, and needs at least two classes; "
            "for a binary classifier return torch.cat([-z, z], 1)"
        )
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


def check_classes(classes: int, labels: Tensor) -> None:
    limits.check_limit(classes, limits.CLASSES, "classes", "return only the logits that count")
    limits.check_limit(classes * len(labels), limits.LOGITS, "logits", "evaluate in parts")
    lowest, highest = labels.aminmax()
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"labels must be from 0 to {classes - 1} for this model, but range from {lowest} to "
            f"{highest}; number them as its outputs are"
        )

"""Embeddings, which are compared with references by their cosine."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robfast.core.errors import InputError
from robfast.core.quantities import Quantity
from robfast.core.tasks.base import Task, have_same_order, rows


@dataclass(frozen=True, eq=False)
class Embedding(Task):
    """The attack lowers the cosine between the output and the reference. Where `match` is False,
    for all samples or by one value for each, it raises it. With a `threshold`, a sample is robust
    if its cosine stays on the right side."""

    threshold: float | None = None
    match: Any = True
    name = "embedding"
    value_title = "cosine"

    def __post_init__(self) -> None:
        super().__post_init__()
        match = torch.as_tensor(self.match, device="cpu")
        if match.ndim > 1 or not ((match == 0) | (match == 1)).all():
            raise InputError("match must be True or False, or one of them for each sample")
        if not -1 <= (self.threshold or 0) <= 1:
            raise InputError(f"threshold is a cosine, from -1 to 1, not {self.threshold:g}")
        object.__setattr__(self, "match", match.bool().numpy())

    @property
    def has_both_kinds(self) -> bool:
        return bool(self.match.any() and not self.match.all())

    @property
    def headline(self) -> str:
        """The attack moves the two kinds of pair in opposite ways, so their mean would hide it."""
        return "matching_cosine" if self.has_both_kinds else "cosine"

    @property
    def lower_is_better(self) -> bool:
        return not self.match.any()

    @property
    def quantities(self) -> dict[str, Quantity]:
        return {
            "cosine": Quantity("mean cosine"),
            "matching_cosine": Quantity("mean cosine of matching pairs"),
            "other_cosine": Quantity("mean cosine of other pairs"),
        }

    def description(self) -> list[str]:
        aim = "lowered" if self.match.any() else "raised"
        others = ", but raised it for pairs that should not match" if self.has_both_kinds else ""
        return [f"The attack {aim} the cosine between each embedding and its reference{others}."]

    @property
    def limit(self) -> float | None:
        return self.threshold

    def check(self, outputs: Tensor, labels: Tensor) -> None:
        if not (have_same_order(outputs, labels) and labels.is_floating_point()):
            raise InputError(
                f"each reference must be {outputs[0].numel()} floating-point numbers, shaped like "
                "the model's output; leave out the labels to use each clean image's own"
            )
        if self.match.shape not in ((), (len(labels),)):
            raise InputError(f"match needs one value, or one for each of the {len(labels)} samples")
        if not rows(labels).norm(dim=1).gt(0).all():
            raise InputError("a reference is zero or NaN, so it has no cosine; leave it out")

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cosine_similarity(rows(outputs), rows(labels), eps=1e-30)

    @cached_property
    def signs_by_device(self) -> dict[torch.device, Tensor]:
        return {}

    def signs_on(self, device: torch.device) -> Tensor:
        """1 where a pair should match, and else −1. They are copied to a device only once."""
        if device not in self.signs_by_device:
            signs = torch.tensor(
                np.where(self.match, 1.0, -1.0), dtype=torch.float32, device=device
            )
            self.signs_by_device[device] = signs
        return self.signs_by_device[device]

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        signs = self.signs_on(ids.device)
        leads = self.margins(outputs, labels) - (self.threshold or 0)
        leads = leads * (signs[ids] if signs.ndim else signs)
        return self.as_scores(leads - 1 if self.threshold is None else leads)

    def measure(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> list[Any]:
        return self.margins(outputs, labels).tolist()

    def metrics(self, measured: list[Any]) -> dict[str, Any]:
        cosines = np.array(measured)
        groups = {"cosine": cosines}
        if self.has_both_kinds:
            groups["matching_cosine"] = cosines[self.match]
            groups["other_cosine"] = cosines[~self.match]
        return {name: float(values.mean()) for name, values in groups.items()}

    def __str__(self) -> str:
        return self.name + ("" if self.threshold is None else f", cosine {self.threshold:g}")

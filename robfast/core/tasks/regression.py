"""Regression: numbers for each image."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.quantities import Quantity
from robfast.core.tasks.base import Task, check_same_size, rows


@dataclass(frozen=True, eq=False)
class Regression(Task):
    """A sample's error is the largest absolute error among its outputs, which the attack raises.
    With a `tolerance`, the sample is robust if that stays within it."""

    tolerance: float | None = None
    name = "regression"
    headline = "mean_error"
    lower_is_better = True
    value_title = "error"
    limit_field = "tolerance"

    @property
    def limit(self) -> float | None:
        return self.tolerance

    @property
    def quantities(self) -> dict[str, Quantity]:
        return {"mean_error": Quantity("mean error"), "worst_error": Quantity("worst error")}

    def description(self) -> list[str]:
        return [
            "An image's error is the largest absolute error of its outputs; the attack raised it."
        ]

    def check(self, outputs: Tensor, labels: Tensor) -> None:
        check_same_size(self, outputs, labels)
        if (self.tolerance or 0) < 0:
            raise InputError(f"tolerance must be at least 0, not {self.tolerance:g}")

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors = rows(outputs) - rows(labels)
        return (self.tolerance or 0) - torch.cat([errors, -errors], 1)

    def measure(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> list[Any]:
        return (rows(outputs) - rows(labels)).abs().amax(1).tolist()

    def metrics(self, measured: list[Any]) -> dict[str, Any]:
        return {"mean_error": fmean(measured), "worst_error": max(measured)}

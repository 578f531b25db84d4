"""Multi-label classification: a yes or no for each label."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.quantities import ACCURACY, Quantity
from robfast.core.tasks.base import Task, check_same_size, rows


@dataclass(frozen=True, eq=False)
class MultiLabel(Task):
    """A label is predicted if its output is above `threshold`: 0 for logits, and 0.5 for
    probabilities. The attack seeks to flip any one."""

    threshold: float = 0.0
    name = "multilabel"
    headline = "accuracy"
    lower_is_better = False
    value_title = "wrong labels"
    is_graded = False

    @property
    def limit(self) -> float:
        return self.threshold

    @property
    def quantities(self) -> dict[str, Quantity]:
        return {"accuracy": ACCURACY}

    def description(self) -> list[str]:
        return [
            f"A label is predicted if its output is above {self.threshold:g}, and an image is "
            "right only if all its labels are."
        ]

    def check(self, outputs: Tensor, labels: Tensor) -> None:
        check_same_size(self, outputs, labels)
        if not ((labels == 0) | (labels == 1)).all():
            raise InputError(
                "multi-label rows hold 0 and 1; for rows of ±1, give `labels > 0`, and for "
                'numbers, use task="regression"'
            )

    def refusal_of_probabilities(self, output_shape: torch.Size) -> InputError | None:
        if self.threshold != 0:
            return None
        return InputError(
            "the outputs are probabilities, so every label is above the threshold of 0",
            "return logits",
            in_python="use robfast.tasks.MultiLabel(threshold=0.5)",
            on_command_line="use --threshold 0.5",
        )

    def own_labels(self, outputs: Tensor) -> Tensor:
        return outputs > self.threshold

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        leads = rows(outputs) - self.threshold
        is_present = rows(labels) > 0
        # An output that equals the threshold predicts no label.
        return torch.where(is_present, leads - 1e-30 * (leads == 0), -leads)

    def measure(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> list[Any]:
        return (self.margins(outputs, labels) < 0).sum(1).tolist()

    def metrics(self, measured: list[Any]) -> dict[str, Any]:
        return {"accuracy": measured.count(0) / len(measured)}

    def __str__(self) -> str:
        return f"{self.name} above {self.threshold:g}" if self.threshold else self.name

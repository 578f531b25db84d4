"""What every task defines, and the checks that tasks share."""

import math
from abc import abstractmethod
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robfast.core.errors import InputError
from robfast.core.limits import CLASSES, ELEMENTS, check_limit
from robfast.core.objective import Objective
from robfast.core.quantities import Quantity


@dataclass(frozen=True, eq=False)
class Task(Objective):
    """Every sample keeps its worst point, and is measured there and at its clean image.

    A task says all that a report needs to know of it, so that no report names one."""

    name: ClassVar[str]
    value_title: ClassVar[str]  # what a plot calls `value`
    limit_field: ClassVar[str] = "threshold"  # the one that --threshold sets
    is_graded = True

    def __post_init__(self) -> None:
        if self.limit is not None and not (
            isinstance(self.limit, Real) and math.isfinite(self.limit)
        ):
            raise InputError(f"the {self.name} task's limit must be a number, not {self.limit!r}")

    @property
    @abstractmethod
    def limit(self) -> float | None:
        """What a sample must keep to, to be robust. Without one there are no verdicts, and margins
        are never above 0, so that no sample gets the restarts of a near miss."""

    @property
    @abstractmethod
    def headline(self) -> str:
        """The metric that a table shows."""

    @property
    @abstractmethod
    def lower_is_better(self) -> bool:
        """Of the headline, by which a leaderboard ranks models."""

    @property
    @abstractmethod
    def quantities(self) -> dict[str, Quantity]:
        """How to show each of `metrics` that is a number. The others are in JSON alone."""

    @abstractmethod
    def description(self) -> list[str]:
        """Sentences for a methods paragraph, on what was sought and what was measured."""

    def settled(self, outputs: Tensor, labels: Tensor | None) -> "Task":
        """With the defaults that these first outputs and the labels, if any, call for."""
        return self

    def as_classes(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The labels, numbered as the model's outputs are."""
        return labels

    @abstractmethod
    def check(self, outputs: Tensor, labels: Tensor) -> None:
        """Refuses what does not fit. It gets the first few outputs, and all the labels."""

    def check_measurable(self, outputs: Tensor, labels: Tensor) -> None:
        """Refuses what would give false metrics, though it may occur in a batch of training."""

    def refusal_of_probabilities(self, output_shape: torch.Size) -> InputError | None:
        """What to raise if the outputs are probabilities. None if the task can take them."""
        return None

    def as_scores(self, margins: Tensor) -> Tensor:
        """A dense output has more margins than an attack can rank. Neighbours then share a target,
        which has the lowest of their margins, so no verdict changes."""
        margins = rows(margins)
        group = math.ceil(margins.shape[1] / CLASSES)
        if group > 1:
            padded = functional.pad(margins, (0, -margins.shape[1] % group), value=math.inf)
            margins = padded.view(len(margins), -1, group).min(2).values
        return super().as_scores(margins)

    @abstractmethod
    def measure(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> list[Any]:
        """What `metrics` needs of each sample, as JSON."""

    @abstractmethod
    def metrics(self, measured: list[Any]) -> dict[str, Any]: ...

    def value(self, measured: Any) -> float:
        """One sample's measurement as a number."""
        return float(measured)

    def is_counted(self, measured: Any) -> bool:
        """Whether a sample with this measurement has any part in the metrics."""
        return True

    def warnings(self, measured: list[Any]) -> list[str]:
        """Reasons to doubt the set-up, from the clean images' measurements."""
        return []

    def own_labels(self, outputs: Tensor) -> Tensor:
        """Those that stand in if none are given."""
        return outputs.float()

    def stored(self) -> Any:
        options = {option.name: getattr(self, option.name) for option in fields(self)}
        plain = {name: np.asarray(value).tolist() for name, value in options.items()}
        return {"task": self.name} | plain

    def __str__(self) -> str:
        return self.name + ("" if self.limit is None else f" within {self.limit:g}")


def have_same_order(outputs: Tensor, labels: Tensor) -> bool:
    """Whether their elements pair up: apart from axes of size 1 they have one shape, or either
    is flat."""
    one = outputs[0].squeeze()
    other = labels[0].squeeze()
    is_flat = min(one.ndim, other.ndim) < 2
    return one.shape == other.shape or (is_flat and one.numel() == other.numel())


def check_same_size(task: Task, outputs: Tensor, labels: Tensor) -> None:
    if not have_same_order(outputs, labels):
        look_like_maps = outputs.ndim >= 4 and labels.ndim == outputs.ndim - 1
        hint = '; for maps of classes, use task="segmentation"' if look_like_maps else ""
        raise InputError(
            f"the {task.name} task needs labels shaped like the outputs, which are "
            f"{tuple(outputs.shape[1:])} for each image, not {tuple(labels.shape[1:])}{hint}"
        )
    if not labels.isfinite().all():
        raise InputError("the labels contain NaN or infinity; leave those samples out")
    check_limit(outputs[0].numel(), ELEMENTS, "outputs for a sample", "use smaller images")


def rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).float()

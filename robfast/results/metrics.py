"""A result's figures by name, each when clean and under attack."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from robfast.core.tasks import Task


class Metric(NamedTuple):
    """Numbers; or for "iou", dictionaries by class."""

    clean: Any
    attacked: Any


# By name: what a reader calls it, and whether it is a share, which is shown in per cent.
SHOWN = {
    "accuracy": ("accuracy", True),
    "pixel_accuracy": ("pixel accuracy", True),
    "miou": ("mIoU", True),
    "mean_error": ("mean error", False),
    "worst_error": ("worst error", False),
    "cosine": ("mean cosine", False),
    "matching_cosine": ("mean cosine of matching pairs", False),
    "other_cosine": ("mean cosine of other pairs", False),
}


class Headline(NamedTuple):
    """The metric that tables and plots show, with a share in per cent."""

    name: str
    clean: float
    attacked: float

    @property
    def title(self) -> str:
        return SHOWN[self.name][0]

    @property
    def is_share(self) -> bool:
        return SHOWN[self.name][1]

    @property
    def caption(self) -> str:
        return self.title + " in per cent" * self.is_share

    def text(self, value: float) -> str:
        return f"{value:.2f}" if self.is_share else f"{value:.4g}"


def headline_of(name: str, metric: Metric) -> Headline:
    return Headline(name, *(value * (100 if SHOWN[name][1] else 1) for value in metric))


def metric_text(name: str, value: float) -> str:
    return f"{value:.2%}" if SHOWN[name][1] else f"{value:.4g}"


def paired_metrics(task: Task, clean: Sequence[Any], attacked: Sequence[Any]) -> dict[str, Metric]:
    before, after = task.metrics(list(clean)), task.metrics(list(attacked))
    return {name: Metric(before[name], after[name]) for name in before}

"""A result's figures by name, each when clean and under attack."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from robfast.core.tasks import Task


class Metric(NamedTuple):
    """Numbers; or for "iou", dictionaries by class."""

    clean: Any
    attacked: Any


def paired_metrics(task: Task, clean: Sequence[Any], attacked: Sequence[Any]) -> dict[str, Metric]:
    before, after = task.metrics(list(clean)), task.metrics(list(attacked))
    return {name: Metric(before[name], after[name]) for name in before}

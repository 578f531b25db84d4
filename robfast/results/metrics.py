"""A task's metrics by name, each when clean and under attack."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from robfast.core.quantities import ACCURACY, Quantity
from robfast.core.tasks import Task
from robfast.results.summary import Figure, Pair


class Metric(NamedTuple):
    """Numbers; or for "iou", dictionaries by class."""

    clean: Any
    attacked: Any

    def figures(self, quantity: Quantity) -> Pair:
        return Pair(Figure(quantity, self.clean), Figure(quantity, self.attacked))


def paired_metrics(task: Task, clean: Sequence[Any], attacked: Sequence[Any]) -> dict[str, Metric]:
    before = task.metrics(list(clean))
    after = task.metrics(list(attacked))
    return {name: Metric(before[name], after[name]) for name in before}


def shown_metrics(task: Task | None, metrics: Mapping[str, Metric]) -> dict[str, Pair]:
    """By title. A plain accuracy is left out, since it is shown with its interval."""
    quantities = task.quantities if task else {}
    return {
        quantity.title: metrics[name].figures(quantity)
        for name, quantity in quantities.items()
        if name in metrics and quantity != ACCURACY
    }

"""Tasks other than classification. Each is an objective that also measures the model."""

from typing import Any

from robfast.core.errors import InputError
from robfast.core.objective import Objective
from robfast.core.tasks.base import Task as Task
from robfast.core.tasks.embedding import Embedding as Embedding
from robfast.core.tasks.multilabel import MultiLabel as MultiLabel
from robfast.core.tasks.regression import Regression as Regression
from robfast.core.tasks.segmentation import Segmentation as Segmentation

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Segmentation, MultiLabel, Regression, Embedding)
}


def name_of(objective: Objective | None) -> str | None:
    return objective.name if isinstance(objective, Task) else None


def parse_task(task: Any) -> Objective | None:
    """None is classification."""
    if task is None or isinstance(task, Objective):
        return task
    if isinstance(task, type):
        raise InputError(f"give an instance, as in task={task.__name__}()")
    if bare_name(task) == "classification":
        return None
    for name, kind in TASKS.items():
        if bare_name(name) == bare_name(task):
            return kind()
    raise InputError(f"unknown task {task!r}; use one of {', '.join(TASKS)}, or an Objective")


def bare_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "").replace("_", "")

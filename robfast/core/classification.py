"""A classifier's objectives. Their scores keep a column for each class, since attacks and their
losses are written in logits. A class that cannot lead to a success gets −∞."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from robfast.core.errors import InputError, first_line
from robfast.core.losses import pick
from robfast.core.objective import Objective, without
from robfast.core.settings import check_function, check_whole
from robfast.core.tasks import TASKS
from robfast.core.verdict import judge, without_masks

MarginFunction: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of logits and labels
SMOOTHING = 0.3  # of the margin left


def smooth_max(values: Tensor, margins: Tensor) -> Tensor:
    """The maximum along the last axis, with the gradient of a softmax average. Otherwise steps
    would zigzag between the near-equal values. The temperature falls with the margin."""
    top = values.detach().amax(-1)
    if not values.requires_grad:
        return top
    temperature = SMOOTHING * margins.detach().abs()[..., None] + 1e-30
    shares = ((values.detach() - top[..., None]) / temperature).softmax(-1).nan_to_num(0)
    mean = (shares * values.nan_to_num(neginf=0)).sum(-1)
    return top + (mean - mean.detach())


class Classification(Objective):
    has_classes = True

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return pick(outputs, labels)[:, None] - without(outputs, labels)

    def classes_left(self, classes: int) -> int:
        return classes


class WrongClass(Classification):
    """Any wrong class. Its scores are the logits themselves."""

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        return outputs

    def judged(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return judge(outputs, labels), outputs

    def stored(self) -> Any:
        return "untargeted"

    def __str__(self) -> str:
        return ""

    def __reduce__(self) -> str:
        return "WRONG_CLASS"


WRONG_CLASS = WrongClass()


def check_class(name: str, number: int, classes: int) -> None:
    if number >= classes:
        raise InputError(f"{name} is {number}, and the model's classes end at {classes - 1}")


class Target(Classification):
    """The target must beat every other class. The label's column holds the highest of those."""

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets  # one for all, or one for each sample

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        if self.targets.device != ids.device:
            self.targets = self.targets.to(ids.device)
        targets = self.targets[ids] if self.targets.ndim else self.targets.expand_as(ids)
        others, wanted = without(outputs, targets), pick(outputs, targets)
        values = torch.stack([smooth_max(others, others.amax(1) - wanted), wanted], 1)
        # A target that is the label itself needs another column.
        columns = targets.where(targets != labels, (labels + 1) % outputs.shape[1])
        places = torch.stack([labels, columns], 1)
        return torch.full_like(outputs, -torch.inf).scatter(1, places, values)

    def classes_left(self, classes: int) -> int:
        check_class("a target", self.highest_class, classes)
        return 2

    @property
    def highest_class(self) -> int:
        return int(self.targets.max())

    def stored(self) -> Any:
        return {"target": self.targets.tolist()}

    def __str__(self) -> str:
        return "targeted" if self.targets.ndim else f"target {int(self.targets)}"


@dataclass(frozen=True)
class TopK(Classification):
    """A wrong class wins if it and the k − 1 highest others are all above the label. So its score
    is the lowest of those k logits."""

    k: int

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        others, own = without(outputs, labels), pick(outputs, labels)
        top = others.topk(self.k).values
        if outputs.requires_grad:
            leading = top[:, None, :-1].expand(-1, outputs.shape[1], -1)
            sets = torch.cat([leading, others[..., None]], 2)
            sets = sets.where((others < top[:, -1:])[..., None], top[:, None])
            lowest = -smooth_max(-sets.nan_to_num(neginf=-1e30), own[:, None] - sets.amin(2))
        else:
            lowest = others.minimum(top[:, -1:]).nan_to_num(neginf=-1e30)
        lowest = lowest.where(others > -torch.inf, -torch.inf)
        return lowest.scatter(1, labels[:, None], own[:, None])

    def only_targets(self, scores: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
        """The k − 1 highest wrong classes have the same score as the kth."""
        return scores.scatter(1, without(outputs, labels).topk(self.k - 1).indices, -torch.inf)

    def classes_left(self, classes: int) -> int:
        if self.k >= classes:
            raise InputError(f"top must be below the model's {classes} classes, not {self.k}")
        return classes - self.k + 1

    def stored(self) -> Any:
        return {"top": self.k}

    def __str__(self) -> str:
        return f"top {self.k}"


@dataclass(frozen=True)
class Reject(Classification):
    """A wrong class must beat both the label and the detector's."""

    detector: int

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        detectors = torch.full_like(labels, self.detector)
        to_beat = outputs.gather(1, torch.stack([labels, detectors], 1))
        others = without(without(outputs, labels), detectors)
        own = smooth_max(to_beat, to_beat.amax(1) - others.amax(1))
        return others.scatter(1, labels[:, None], own[:, None])

    def classes_left(self, classes: int) -> int:
        check_class("reject", self.detector, classes)
        if classes < 3:
            raise InputError("reject needs two classes beside the detector's")
        return classes - 1

    @property
    def highest_class(self) -> int:
        return self.detector

    def stored(self) -> Any:
        return {"reject": self.detector}

    def __str__(self) -> str:
        return f"reject class {self.detector}"


@dataclass(frozen=True)
class Margin(Classification):
    """The caller's own margin. A run towards a class lowers it, and keeps that class the highest
    of the wrong ones."""

    name: str
    function: MarginFunction | None  # a stored result has only its name
    follows_order = False

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        if self.function is None:
            raise InputError(f"this result has the margin {self.name}; give it with --margin")
        margins = self.function(outputs.clone(), labels)
        if not (isinstance(margins, Tensor) and margins.shape == labels.shape):
            raise InputError("the margin function must return a tensor with one number per image")
        if not margins.is_floating_point():
            raise InputError("the margin function must return how far the goal is, not a verdict")
        # At the logits' own size, so that a success within their rounding counts as thin.
        level = without_masks(outputs.detach()).abs().amax(1, True)
        others = without(outputs, labels)
        rivals = level + (others - others.amax(1, True))
        return rivals.scatter(1, labels[:, None], level + margins[:, None].to(level))

    def stored(self) -> Any:
        return {"margin": self.name}

    def __str__(self) -> str:
        return f"margin {self.name}"


def parse_targets(target: Any, samples: int) -> Tensor:
    try:
        targets = torch.as_tensor(target, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"target must be class numbers: {first_line(error)}") from None
    if (
        targets.is_floating_point()
        or targets.dtype == torch.bool
        or (targets.is_cpu and (targets < 0).any())
    ):
        raise InputError("target must be class numbers: whole, and from 0")
    if targets.shape not in ((), (samples,)):
        raise InputError(
            f"give one target, or one for each of the {samples} samples, not {tuple(targets.shape)}"
        )
    return targets.long()


def parse_objective(
    samples: int,
    target: Any = None,
    top: int | None = None,
    reject: int | None = None,
    margin: MarginFunction | None = None,
    task: Objective | None = None,
) -> Objective:
    if task is not None:
        if any(part is not None for part in (target, top, reject, margin)):
            raise InputError("target, top, reject and margin are for classes; leave them out")
        return task
    if sum(part is not None for part in (target, top, reject, margin)) > 1:
        raise InputError("give one of target, top, reject and margin; a margin can combine them")
    if target is not None:
        return Target(parse_targets(target, samples))
    if top is not None:
        return TopK(k) if (k := check_whole("top", top, 1, 2**17)) > 1 else WRONG_CLASS
    if reject is not None:
        return Reject(check_whole("reject", reject, 0, 2**17))
    if margin is None:
        return WRONG_CLASS
    check_function("margin", margin, "logits", "labels")
    return Margin(getattr(margin, "__name__", type(margin).__name__), margin)


def stored_objective(stored: Any, samples: int) -> Objective | None:
    """None if it is of a later release."""
    if not isinstance(stored, dict):
        return WRONG_CLASS if stored == WRONG_CLASS.stored() else None
    if task := TASKS.get(str(stored.get("task"))):
        return task(**{name: value for name, value in stored.items() if name != "task"})
    if stored.keys() == {"margin"}:
        return Margin(str(stored["margin"]), None)
    return (
        parse_objective(samples, **stored) if stored.keys() < {"target", "top", "reject"} else None
    )

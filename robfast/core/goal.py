"""What counts as a success: a margin below 0.

A goal rewrites the logits so that it is reached exactly when the label's is no longer the highest.
Attacks, the scheduler and the verdict then need to know nothing of it. A class that cannot lead to
a success gets −∞."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from robfast.core.errors import InputError, first_line
from robfast.core.losses import pick
from robfast.core.settings import check_whole
from robfast.core.verdict import Verdict, judge, without_masks

MarginFunction: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of logits and labels
SMOOTHING = 0.3  # of the margin left


def highest(values: Tensor, margins: Tensor) -> Tensor:
    """Along the last axis. The slope is shared among all that are within a part of the margin, or
    steps would zigzag between them. So it sharpens as the goal comes near."""
    top = values.detach().amax(-1)
    if not values.requires_grad:
        return top
    temperature = SMOOTHING * margins.detach().abs()[..., None] + 1e-30
    shares = ((values.detach() - top[..., None]) / temperature).softmax(-1).nan_to_num(0)
    mean = (shares * values.nan_to_num(neginf=0)).sum(-1)
    return top + (mean - mean.detach())


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def margins_of(logits: Tensor, labels: Tensor) -> Tensor:
    return pick(logits, labels) - without(logits, labels).amax(1)


def duel(like: Tensor, labels: Tensor, own: Tensor, rivals: Tensor, theirs: Tensor) -> Tensor:
    rivals = rivals.where(rivals != labels, (labels + 1) % like.shape[1])
    places, values = torch.stack([labels, rivals], 1), torch.stack([own, theirs], 1)
    return torch.full_like(like, -torch.inf).scatter(1, places, values)


class Goal:
    """Any wrong class."""

    follows_order = True  # it depends on the logits' order alone, so a squash changes nothing
    spared = 0  # so many of the highest wrong classes are no targets of their own

    def seen(self, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        """`ids` are the rows' places in the data."""
        return logits

    def classes(self, of_the_model: int) -> int:
        """How many it leaves an attack. Refuses a model that it does not fit."""
        return of_the_model

    def stored(self) -> Any:
        return "untargeted"

    def __str__(self) -> str:
        return ""

    def judged(self, logits: Tensor, labels: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's verdict, and the logits as the goal sees them."""
        if self is UNTARGETED:
            return judge(logits, labels), logits
        seen = self.seen(logits, labels, ids)
        # The usual rule for ties goes by places, which have lost their meaning here.
        is_tie = pick(seen, labels) == without(seen, labels).amax(1)
        verdicts = judge(seen, labels).masked_fill(is_tie, Verdict.TIED)
        return verdicts.where(logits.amax(1).isfinite(), Verdict.INVALID), seen


UNTARGETED = Goal()


def check_class(name: str, number: int, classes: int) -> None:
    if number >= classes:
        raise InputError(f"{name} is {number}, and the model's classes end at {classes - 1}")


class Target(Goal):
    def __init__(self, targets: Tensor) -> None:
        self.targets = targets  # one for all, or one for each sample

    def seen(self, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        if self.targets.device != ids.device:
            self.targets = self.targets.to(ids.device)
        targets = self.targets[ids] if self.targets.ndim else self.targets.expand_as(ids)
        others, wanted = without(logits, targets), pick(logits, targets)
        return duel(logits, labels, highest(others, others.amax(1) - wanted), targets, wanted)

    def classes(self, of_the_model: int) -> int:
        check_class("a target", int(self.targets.max()), of_the_model)
        return 2

    def stored(self) -> Any:
        return {"target": self.targets.tolist()}

    def __str__(self) -> str:
        return "targeted" if self.targets.ndim else f"target {int(self.targets)}"


@dataclass(frozen=True)
class Top(Goal):
    """A wrong class wins if it and the k − 1 highest others are all above the label."""

    k: int

    @property
    def spared(self) -> int:  # type: ignore[override]
        return self.k - 1

    def seen(self, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        others, own = without(logits, labels), pick(logits, labels)
        top = others.topk(self.k).values
        allies = top[:, None, :-1].expand(-1, logits.shape[1], -1)
        teams = torch.cat([allies, others[..., None]], 2)
        teams = teams.where((others < top[:, -1:])[..., None], top[:, None])
        lowest = -highest(-teams.nan_to_num(neginf=-1e30), own[:, None] - teams.amin(2))
        return lowest.where(others > -torch.inf, -torch.inf).scatter(
            1, labels[:, None], own[:, None]
        )

    def classes(self, of_the_model: int) -> int:
        if self.k >= of_the_model:
            raise InputError(f"top must be below the model's {of_the_model} classes, not {self.k}")
        return of_the_model - self.spared

    def stored(self) -> Any:
        return {"top": self.k}

    def __str__(self) -> str:
        return f"top {self.k}"


@dataclass(frozen=True)
class Reject(Goal):
    """A wrong class must beat both the label and the detector's."""

    detector: int

    def seen(self, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        detectors = torch.full_like(labels, self.detector)
        guards = logits.gather(1, torch.stack([labels, detectors], 1))
        others = without(without(logits, labels), detectors)
        own = highest(guards, guards.amax(1) - others.amax(1))
        return others.scatter(1, labels[:, None], own[:, None])

    def classes(self, of_the_model: int) -> int:
        check_class("reject", self.detector, of_the_model)
        if of_the_model < 3:
            raise InputError("reject needs two classes beside the detector's")
        return of_the_model - 1

    def stored(self) -> Any:
        return {"reject": self.detector}

    def __str__(self) -> str:
        return f"reject class {self.detector}"


@dataclass(frozen=True)
class Margin(Goal):
    """Each wrong class stands for reaching the margin with that class as the highest of them."""

    name: str
    function: MarginFunction | None  # a stored result has only its name
    follows_order = False

    def seen(self, logits: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        if self.function is None:
            raise InputError(f"this result has the margin {self.name}; give it with --margin")
        margins = self.function(logits.clone(), labels)
        if not (isinstance(margins, Tensor) and margins.shape == labels.shape):
            raise InputError("the margin function must return a tensor with one number per image")
        if not margins.is_floating_point():
            raise InputError("the margin function must return how far the goal is, not a verdict")
        level = without_masks(logits.detach()).abs().amax(1, True)  # so rounding is judged as usual
        others = without(logits, labels)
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


def parse_goal(
    samples: int,
    target: Any = None,
    top: int | None = None,
    reject: int | None = None,
    margin: MarginFunction | None = None,
) -> Goal:
    if sum(part is not None for part in (target, top, reject, margin)) > 1:
        raise InputError("give one of target, top, reject and margin; a margin can combine them")
    if target is not None:
        return Target(parse_targets(target, samples))
    if top is not None:
        return Top(k) if (k := check_whole("top", top, 1, 2**17)) > 1 else UNTARGETED
    if reject is not None:
        return Reject(check_whole("reject", reject, 0, 2**17))
    if margin is None:
        return UNTARGETED
    if not callable(margin):
        raise InputError("margin must be a function of logits and labels")
    return Margin(getattr(margin, "__name__", type(margin).__name__), margin)


def stored_goal(stored: Any, samples: int) -> Goal | None:
    """None if it is of a later release."""
    if not isinstance(stored, dict):
        return UNTARGETED if stored == UNTARGETED.stored() else None
    if stored.keys() == {"margin"}:
        return Margin(str(stored["margin"]), None)
    return parse_goal(samples, **stored) if stored.keys() < {"target", "top", "reject"} else None

"""Tasks other than classification. Each is an objective that also measures the model."""

import math
from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, fields
from numbers import Real
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robfast.core.errors import InputError
from robfast.core.limits import CLASSES, check_limit
from robfast.core.objective import Objective
from robfast.core.quantities import ACCURACY, Quantity
from robfast.core.settings import check_whole
from robfast.core.sketches import SKETCHED, packed

# A segmentation loss's temperature, as a share of the image's mean absolute margin.
HOTTEST, USUAL_TEMPERATURE, COLDEST = 0.5, 0.15, 0.03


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

    @abstractmethod
    def check(self, outputs: Tensor, labels: Tensor) -> None:
        """Refuses what does not fit. It gets the first few outputs, and all the labels."""

    def check_measurable(self, outputs: Tensor, labels: Tensor) -> None:
        """Refuses what would give false metrics, though it may occur in a batch of training."""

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
    one, other = outputs[0].squeeze(), labels[0].squeeze()
    is_flat = min(one.ndim, other.ndim) < 2
    return one.shape == other.shape or (is_flat and one.numel() == other.numel())


def are_probabilities(outputs: Tensor) -> bool:
    return outputs.numel() >= 16 and bool(((outputs >= 0) & (outputs <= 1)).all())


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
    check_limit(2 * outputs[0].numel(), CLASSES, "targets", "return a summary of the outputs")


def rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).float()


@dataclass(frozen=True, eq=False)
class Segmentation(Task):
    """The attack seeks the most wrong pixels. Pixels labelled `ignore` do not count. With a
    `threshold`, a sample is robust if at least that share of its pixels stays right."""

    ignore: int = 255
    threshold: float | None = None
    name = "segmentation"
    headline = "miou"
    lower_is_better = False
    value_title = "pixel accuracy"
    takes_widths = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("ignore", self.ignore, -(2**31), 2**31)
        if not 0 <= (self.threshold or 0) <= 1:
            raise InputError(
                f"threshold is a share of the pixels, from 0 to 1, not {self.threshold}"
            )

    @property
    def limit(self) -> float | None:
        return self.threshold

    @property
    def quantities(self) -> dict[str, Quantity]:
        return {
            "pixel_accuracy": Quantity("pixel accuracy", is_share=True),
            "miou": Quantity("mIoU", is_share=True),
        }

    def description(self) -> list[str]:
        return [
            "The attack sought the most wrong pixels in each image, leaving out those labelled "
            f"{self.ignore}. IoU is over the pixels of all images together, and its mean is over "
            "the classes that are labelled or predicted."
        ]

    def check(self, outputs: Tensor, labels: Tensor) -> None:
        if not self.shapes_fit(outputs.shape[1:], labels[0].squeeze(0).shape):
            hint = "; for a classifier, leave out task" if outputs.ndim == 2 else ""
            raise InputError(
                "segmentation needs logits of shape (classes, H, W) and labels of shape (H, W) for "
                f"each image, but the logits are {tuple(outputs.shape[1:])} and the labels "
                f"{tuple(labels.shape[1:])}{hint}"
            )
        classes = max(outputs.shape[1], 2)
        for index, label in enumerate(labels):
            values = label.unique().double()
            is_class = (values >= 0) & (values < classes) & (values.frac() == 0)
            strays = values[~is_class & (values != self.ignore)]
            if len(strays):
                fix = "number them so"
                if strays[0] == classes:
                    fix += " (if 0 is unlabelled, as in ADE20K, subtract 1 and label those 255)"
                raise InputError(
                    f"label map {index} has the value {strays[0]:g}, and the model's classes are 0 "
                    f"to {classes - 1}",
                    fix,
                    in_python="give that value as `ignore`",
                    on_command_line="give that value as --ignore",
                )

    @staticmethod
    def shapes_fit(logits: torch.Size, label: torch.Size) -> bool:
        """The logits may have another resolution, but not another order of axes."""
        if (len(logits), len(label)) != (3, 2):
            return False
        has_classes_last = logits[:2] == label != logits[1:]
        is_transposed = (logits[1] - logits[2]) * (label[0] - label[1]) < 0
        return not (has_classes_last or is_transposed)

    def check_measurable(self, outputs: Tensor, labels: Tensor) -> None:
        if outputs.shape[1] == 1 and are_probabilities(outputs):
            raise InputError(
                "the model's one channel looks like a probability, and would be read as a logit; "
                "leave out the last sigmoid, or return a channel for each of the two classes"
            )
        if all((label.long() == self.ignore).all() for label in labels):
            raise InputError(f"every pixel's label is {self.ignore}, which is ignored")

    def working_elements(self, output_shape: torch.Size, label_shape: torch.Size) -> int:
        return 4 * output_shape[0] * label_shape.numel()

    def own_labels(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs, outputs).argmax(1).short()

    def logits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """At the labels' resolution. A single map is the logit of class 1."""
        # With many classes, finding each pixel's highest is several times faster in this layout.
        logits = outputs.float().contiguous(memory_format=torch.channels_last)
        size = labels.shape[-2:]
        if logits.shape[2:] != size:
            logits = functional.interpolate(logits, size, mode="bilinear", align_corners=False)
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.annealed_margins(outputs, labels, None)

    def annealed(self, outputs: Tensor, labels: Tensor, ids: Tensor, widths: Tensor) -> Tensor:
        return self.as_scores(self.annealed_margins(outputs, labels, widths))

    def annealed_margins(self, outputs: Tensor, labels: Tensor, widths: Tensor | None) -> Tensor:
        """The share of right pixels, with the gradient of a sigmoid of each pixel's margin. So the
        steps go to the pixels that are about to flip, or to flip back."""
        logits = self.logits(outputs, labels)
        labels = labels.reshape(len(logits), 1, *logits.shape[2:]).long()
        counts = labels != self.ignore
        labels, total = labels * counts, counts.sum((1, 2, 3)).clamp(min=1)
        wrong = ((logits.detach().argmax(1, True) != labels) & counts).sum((1, 2, 3))
        share = 1 - wrong.double() / total
        margin = (share - (1 if self.threshold is None else self.threshold)).float()
        if not logits.requires_grad:
            return margin
        first, second = logits.detach().topk(2, 1).indices.chunk(2, 1)
        leads = logits.gather(1, labels) - logits.gather(1, second.where(first == labels, first))
        leads = leads.nan_to_num(0, 0, 0)
        heat = torch.full_like(margin, USUAL_TEMPERATURE)
        if widths is not None:
            heat = widths.clamp(COLDEST, HOTTEST).where(widths > 0, heat)
        temperatures = heat * (leads.detach().abs() * counts).sum((1, 2, 3)) / total + 1e-30
        soft = ((leads / temperatures.view(-1, 1, 1, 1)).sigmoid() * counts).sum((1, 2, 3)) / total
        return margin + (soft - soft.detach())

    def measure(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> list[Any]:
        """`counts` has a row for each class that occurs: its number, and its right, labelled and
        predicted pixels."""
        measurements = []
        classes = max(outputs.shape[1], 2)
        for output, label, index in zip(outputs, labels, ids.tolist(), strict=True):
            chosen = self.logits(output[None], label).argmax(1)[0]
            sketch = {"sketch": packed(chosen)} if index < SKETCHED else {}
            pixels = label.flatten().long()
            labelled = pixels[pixels != self.ignore]
            predicted = chosen.flatten()[pixels != self.ignore]
            parts = (labelled[predicted == labelled], labelled, predicted)
            table = torch.stack([part.bincount(minlength=classes) for part in parts], 1).tolist()
            counts = [[number, *row] for number, row in enumerate(table) if any(row)]
            measurements.append({"counts": counts, **sketch})
        return measurements

    def is_counted(self, measured: Any) -> bool:
        return bool(measured["counts"])

    def warnings(self, measured: list[Any]) -> list[str]:
        pixels = Counter[int]()
        all_right = 0
        for sample in measured:
            for number, right, labelled, _ in sample["counts"]:
                pixels[number] += labelled
                all_right += right
        if {number for number, count in pixels.items() if count} == {0}:
            return [
                f"Every pixel that counts is labelled 0, and the value {self.ignore} is ignored. "
                "If the masks are black and white, save them with the classes 0 and 1."
            ]
        commonest = max(pixels.values(), default=0)
        if all_right < commonest / 2:
            return [
                f"Clean pixel accuracy is {all_right / pixels.total():.1%}, and always giving the "
                f"commonest class would reach {commonest / pixels.total():.1%}. Check the weights, "
                "the normalisation, and that the maps number the classes from 0 as the model does."
            ]
        return []

    def value(self, measured: Any) -> float:
        right, labelled = (sum(row[column] for row in measured["counts"]) for column in (1, 2))
        return float(right / labelled) if labelled else 1.0

    def metrics(self, measured: list[Any]) -> dict[str, Any]:
        """Over all images' pixels together. The mean is of the classes labelled or predicted."""
        totals: dict[int, Any] = {}
        for number, *counts in (row for sample in measured for row in sample["counts"]):
            totals[number] = totals.get(number, 0) + np.array(counts)
        totals.pop(self.ignore, None)  # the model may predict it, which counts against the label
        iou = {
            number: float(right / (labelled + predicted - right))
            for number, (right, labelled, predicted) in sorted(totals.items())
        }
        if not iou:
            raise InputError(f"every pixel's label is {self.ignore}, which is ignored")
        right, labelled, _ = np.sum(list(totals.values()), 0)
        return {"pixel_accuracy": float(right / labelled), "miou": fmean(iou.values()), "iou": iou}

    def __str__(self) -> str:
        parts = [self.name]
        if self.ignore != Segmentation.ignore:
            parts.append(f"ignoring {self.ignore}")
        if self.threshold is not None:
            parts.append(f"{self.threshold:.0%} right")
        return ", ".join(parts)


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
        if self.threshold == 0 and are_probabilities(outputs):
            raise InputError(
                "the outputs look like probabilities",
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

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        if (signs := vars(self).get("signs")) is None or signs.device != ids.device:
            signs = vars(self)["signs"] = torch.tensor(2.0 * self.match - 1).float().to(ids.device)
        leads = self.margins(outputs, labels) - (self.threshold or 0)
        leads = leads * (signs[ids] if signs.ndim else signs)
        return self.as_scores(leads - float(self.threshold is None))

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

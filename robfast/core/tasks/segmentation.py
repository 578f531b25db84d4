"""Semantic segmentation: a class for each pixel."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robfast.core.errors import InputError
from robfast.core.quantities import Quantity
from robfast.core.settings import check_whole
from robfast.core.sketches import SKETCHED, packed
from robfast.core.tasks.base import Task

# A segmentation loss's temperature, as a share of the image's mean absolute margin.
HOTTEST = 0.5
USUAL_TEMPERATURE = 0.15
COLDEST = 0.03

WHITE = 255
NO_LABEL = -1  # to ignore, so that every class counts


class Undeclared(int):
    """A default that gives way to what the model and the labels show."""


USUAL_IGNORE = Undeclared(WHITE)


def has_value(labels: Tensor, value: int) -> bool:
    return any((label.long() == value).any() for label in labels)


@dataclass(frozen=True, eq=False)
class Segmentation(Task):
    """The attack seeks the most wrong pixels. Pixels labelled `ignore` do not count. With a
    `threshold`, a sample is robust if at least that share of its pixels stays right.

    Unless `ignore` is given, 255 is not ignored where it is a class: in the black and white masks
    of a two-class model, or for a model with more than 255 classes."""

    ignore: int = USUAL_IGNORE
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
        left_out = "" if self.ignore == NO_LABEL else f", leaving out those labelled {self.ignore}"
        return [
            f"The attack sought the most wrong pixels in each image{left_out}. IoU is over the "
            "pixels of all images together, and its mean is over the classes that are labelled or "
            "predicted."
        ]

    def settled(self, outputs: Tensor, labels: Tensor | None) -> "Segmentation":
        if not isinstance(self.ignore, Undeclared) or outputs.ndim != 4:
            return self
        classes = outputs.shape[1]
        if classes > WHITE:
            if labels is not None and has_value(labels, WHITE):
                raise InputError(
                    f"the label 255 may be one of the model's {classes} classes, or mark pixels "
                    "that do not count",
                    in_python="give Segmentation(ignore=-1) to count it, or ignore=255",
                    on_command_line="give --ignore -1 to count it, or --ignore 255",
                )
            return replace(self, ignore=NO_LABEL)
        is_two_class_mask = classes <= 2 and labels is not None and self.is_black_and_white(labels)
        return replace(self, ignore=NO_LABEL) if is_two_class_mask else self

    @staticmethod
    def is_black_and_white(labels: Tensor) -> bool:
        has_no_other = all(((label == 0) | (label.long() == WHITE)).all() for label in labels)
        return has_no_other and has_value(labels, 0) and has_value(labels, WHITE)

    def as_classes(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """With two classes and no label 1, white is class 1 unless it is ignored."""
        has_two_classes = outputs.ndim == 4 and outputs.shape[1] <= 2
        if not has_two_classes or self.ignore in (1, WHITE) or has_value(labels, 1):
            return labels
        return torch.stack([label.masked_fill(label.long() == WHITE, 1) for label in labels])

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
                flags = "give that value as --ignore, or the maps' numbering as --label-map"
                if strays[0] == classes:
                    fix += " (if 0 is unlabelled, as in ADE20K, subtract 1 and label those 255)"
                    flags += " ade20k"
                raise InputError(
                    f"label map {index} has the value {strays[0]:g}, and the model's classes are 0 "
                    f"to {classes - 1}",
                    fix,
                    in_python="give that value as `ignore`",
                    on_command_line=flags,
                )

    @staticmethod
    def shapes_fit(logits: torch.Size, label: torch.Size) -> bool:
        """The logits may have another resolution, but not another order of axes."""
        if (len(logits), len(label)) != (3, 2):
            return False
        has_classes_last = logits[:2] == label != logits[1:]
        is_transposed = (logits[1] - logits[2]) * (label[0] - label[1]) < 0
        return not (has_classes_last or is_transposed)

    def refusal_of_probabilities(self, output_shape: torch.Size) -> InputError | None:
        if output_shape[0] > 1:
            return None
        return InputError(
            "the model's one channel is a probability, and would be read as a logit; "
            "leave out the last sigmoid, or return a channel for each of the two classes"
        )

    def check_measurable(self, outputs: Tensor, labels: Tensor) -> None:
        if all((label.long() == self.ignore).all() for label in labels):
            raise InputError(f"every pixel's label is {self.ignore}, which is ignored")
        if isinstance(self.ignore, Undeclared) and self.is_black_and_white(labels):
            raise InputError(
                f"the label maps have only 0 and 255, and the model has {outputs.shape[1]} classes",
                "give the white pixels their class's number",
                in_python="give Segmentation(ignore=255) if they do not count",
                on_command_line="give --ignore 255 if they do not count",
            )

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
        labels = labels * counts
        total = counts.sum((1, 2, 3)).clamp(min=1)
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
            return ["Every pixel that counts is labelled 0, so no other class is measured."]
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
        if self.ignore == NO_LABEL:
            parts.append("counting every class")
        elif self.ignore != USUAL_IGNORE:
            parts.append(f"ignoring {self.ignore}")
        if self.threshold is not None:
            parts.append(f"{self.threshold:.0%} right")
        return ", ".join(parts)

"""What an attack seeks in a model's output, and what counts as a success."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.losses import AS_MARGINS, Loss, pick
from robfast.core.verdict import Verdict, judge


def without(scores: Tensor, columns: Tensor) -> Tensor:
    return scores.scatter(1, columns[:, None], -torch.inf)


def lowest_margins(scores: Tensor, own_columns: Tensor) -> Tensor:
    return pick(scores, own_columns) - without(scores, own_columns).amax(1)


class Objective(ABC):
    """A new objective defines `margins` in plain torch, and is given as `task=`. The model's
    outputs and the labels may then have any shape.

    Attacks see a sample's *scores*: its own column, and one for each target. A target whose score
    is above the sample's own is a success."""

    has_classes: ClassVar[bool] = False  # labels are class numbers, and name the own column
    follows_order: ClassVar[bool] = True  # so a last softmax or sigmoid changes no verdict
    is_graded: ClassVar[bool] = False  # how bad the worst point is matters, beyond any success
    takes_widths: ClassVar[bool] = False  # it defines `annealed`

    @abstractmethod
    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """For each sample, how far it is from a success: below 0 is one. Where there are several
        ways to succeed, give a column for each. The race tries them as separate targets."""

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        """`ids` are the rows' places in the data. The own column is the first, and is 0."""
        margins = self.margins(outputs, labels)
        is_batch = isinstance(margins, Tensor) and margins.shape[:1] == outputs.shape[:1]
        if not (is_batch and margins.is_floating_point()):
            raise InputError("`margins` must return a floating-point tensor with a row per sample")
        return self.as_scores(margins)

    def as_scores(self, margins: Tensor) -> Tensor:
        margins = margins.reshape(len(margins), -1).float()
        return torch.cat([margins.new_zeros(len(margins), 1), -margins], 1)

    def annealed(self, outputs: Tensor, labels: Tensor, ids: Tensor, widths: Tensor) -> Tensor:
        """The same scores, with a gradient that is smoothed as far as each row's soft slopes."""
        return self.scores(outputs, labels, ids)

    def working_elements(self, output_shape: torch.Size, label_shape: torch.Size) -> int:
        """The memory that it takes for one sample, if that could limit the batch."""
        return 0

    def own_columns(self, labels: Tensor) -> Tensor:
        return labels if self.has_classes else labels.new_zeros(len(labels), dtype=torch.long)

    def judged(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's `Verdict`, and its scores. A margin of exactly 0 is no success."""
        scores, own = self.scores(outputs, labels, ids), self.own_columns(labels)
        verdicts = judge(scores, own).masked_fill(lowest_margins(scores, own) == 0, Verdict.TIED)
        return verdicts.where(
            outputs.reshape(len(outputs), -1).amax(1).isfinite(), Verdict.INVALID
        ), scores

    def only_targets(self, scores: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
        """A clean image's scores, with −∞ where a column is no target of its own."""
        return scores

    def loss(self, of_the_attack: Loss) -> Loss:
        """What a run climbs in place of its plan's loss. Cross-entropy and DLR are for classes."""
        return of_the_attack if self.has_classes else AS_MARGINS.get(of_the_attack, of_the_attack)

    def classes_left(self, classes: int) -> int | None:
        """How many of a classifier's classes an attack's loss sees. Refuses a model that the
        objective does not fit."""
        return None

    @property
    def highest_class(self) -> int:
        """Of those that it names, such as a target."""
        return 0

    def stored(self) -> Any:
        """How a results folder knows it, as JSON. None if it cannot be stored."""
        return None

    def __str__(self) -> str:
        return type(self).__name__

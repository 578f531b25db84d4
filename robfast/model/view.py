"""What the search makes of a model, once a survey has measured it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from robfast.model.kinks import Scales, SoftKinks
from robfast.model.squash import Stretch, Tap, Tapping


class SearchModel(Protocol):
    def __call__(self, images: Tensor, widths: Tensor | None = None, /) -> Tensor:
        """Without `widths` it is the plain model. With them, it is seen through its `View`."""


@dataclass(frozen=True, eq=False)
class View:
    classes: int = 0
    scales: Scales = ()
    tap: Tap | None = None
    stretch: Stretch | None = None

    @property
    def is_squashed(self) -> bool:
        return self.tap is not None or self.stretch is not None

    @property
    def is_plain(self) -> bool:
        return not (self.scales or self.is_squashed)

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor, widths: Tensor) -> Tensor:
        """The outputs; if they are squashed, with the scores in as many columns again."""
        if self.tap is None:
            outputs = scores = self.softened(model, images, widths)
        else:
            with (tapping := Tapping(self.classes)):  # torch.compile loses what `as` would name
                outputs = self.softened(model, images, widths)
            tapped = tapping.at(self.tap, len(images))
            scores = outputs if tapped is None else tapped
        return self.with_scores(outputs, scores)

    def with_scores(self, outputs: Tensor, scores: Tensor) -> Tensor:
        if self.stretch is not None:
            scores = self.stretch(scores.float())
        return torch.cat([outputs.float(), scores.float()], 1) if self.is_squashed else outputs

    def softened(self, model: Callable[[Tensor], Tensor], images: Tensor, widths: Tensor) -> Tensor:
        if not (self.scales and images.requires_grad):
            return model(images)
        with SoftKinks(self.scales, widths):
            return model(images)

    def adopt(self, other: "View") -> None:
        """Take a later survey's scales in place, so that compiled code and graphs see them."""
        ours, theirs = (
            (view.tap, view.stretch, [None if s is None else len(s) for s in view.scales])
            for view in (self, other)
        )
        if ours != theirs:
            raise ValueError("the model's layers have changed")
        for old, new in zip(self.scales, other.scales, strict=True):
            if old is not None and new is not None:
                old.copy_(new)


PLAIN = View()


class Viewed(NamedTuple):
    model: Callable[[Tensor], Tensor]
    view: View

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        return self.model(images) if widths is None else self.view.run(self.model, images, widths)


def with_widths(model: SearchModel, widths: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda images: model(images, widths)

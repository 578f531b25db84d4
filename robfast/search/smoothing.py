"""The model as the search sees it: with soft slopes, and logits from before any last squash."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from robfast.model.stand_ins import through
from robfast.search.activations import Scales, SoftSlopes
from robfast.search.squash import Stretch, Tap, Tapping


class SmoothedForm(Protocol):
    def __call__(self, images: Tensor, widths: Tensor | None = None, /) -> Tensor:
        """Without `widths` it is the plain model. With them, it has its `Smoothing`."""


@dataclass(frozen=True, eq=False)
class Smoothing:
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
        """The outputs; if they are squashed, with the unsquashed logits after them."""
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
        with SoftSlopes(self.scales, widths):
            return model(images)

    def adopt(self, other: "Smoothing") -> None:
        """Take a later calibration's scales in place, so that compiled code and graphs see them."""
        ours, theirs = (
            (
                smoothing.tap,
                smoothing.stretch,
                [None if s is None else len(s) for s in smoothing.scales],
            )
            for smoothing in (self, other)
        )
        if ours != theirs:
            raise ValueError("the model's layers have changed")
        for old, new in zip(self.scales, other.scales, strict=True):
            if old is not None and new is not None:
                old.copy_(new)


PLAIN = Smoothing()


class SmoothedModel(NamedTuple):
    model: Callable[[Tensor], Tensor]
    smoothing: Smoothing
    surrogate: "SmoothedModel | None" = None  # gives the gradients, while the values stay our own
    factor: float = 1.0  # from the surrogate's logits to the model's

    def own(self, images: Tensor, widths: Tensor | None) -> Tensor:
        if widths is None:
            return self.model(images)
        return self.smoothing.run(self.model, images, widths)

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        if self.surrogate is None:
            return self.own(images, widths)
        with torch.no_grad():
            outputs = self.own(images.detach().clone(), widths).float()
        if not images.requires_grad:
            return outputs
        widths = images.new_zeros(len(images)) if widths is None else widths
        logits = self.surrogate(images, widths)[:, -self.surrogate.smoothing.classes :]
        return through(outputs, self.factor * logits.repeat(1, outputs.shape[1] // logits.shape[1]))

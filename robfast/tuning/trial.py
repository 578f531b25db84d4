"""Checks a search copy against the user's model, and times it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robfast.core import losses
from robfast.core.record import Passes
from robfast.core.timing import synchronize
from robfast.core.verdict import Model, without_masks
from robfast.model.passes import Losses, gradient_pass
from robfast.search.smoothing import SmoothedForm, SmoothedModel

SHORT_PASS = 0.1  # seconds
LONG_PASS = 1.0


class Unfaithful(Exception):
    """The copy's logits or gradients are too far from the model's."""


@dataclass
class Trial:
    """A few images, with the model's own logits and gradients there."""

    model: SmoothedModel
    images: Tensor
    labels: Tensor
    eps: float
    passes: Passes
    comparable: Callable[[Model], Model]  # gives a random model the same draws in each call

    def __post_init__(self) -> None:
        self.logits, self.gradient, self.model_seconds = self.timed_run(self.model)
        self.checked_seconds: WeakKeyDictionary[SmoothedForm, float] = WeakKeyDictionary()

    def run(self, model: SmoothedForm) -> tuple[Tensor, Tensor]:
        self.passes.add(len(self.images), len(self.images))
        margin = Losses([(losses.margin, len(self.images))], self.labels, self.labels)
        smoothing = self.model.smoothing
        widths = None if smoothing.is_plain else self.images.new_zeros(len(self.images))
        logits, _, gradient = gradient_pass(
            self.comparable(lambda x: model(x, widths)[:, -smoothing.classes :]),
            self.images.clone(),
            margin,
        )
        return logits, gradient().flatten(1)

    def timed_run(self, model: SmoothedForm) -> tuple[Tensor, Tensor, float]:
        synchronize(self.images.device)
        started = time.perf_counter()
        logits, gradient = self.run(model)
        synchronize(self.images.device)
        return logits, gradient, time.perf_counter() - started

    def seconds(self, model: SmoothedForm) -> float:
        """Of a gradient pass. A short one is timed twice, against noise. On a CPU, a long first
        pass is not repeated; on a GPU, its time may have gone into loading kernels."""
        first = self.model_seconds if model is self.model else self.checked_seconds.get(model, 0)
        if first > LONG_PASS and self.images.is_cpu:
            return first
        _, _, seconds = self.timed_run(model)
        if seconds < SHORT_PASS:
            _, _, again = self.timed_run(model)
            return min(seconds, again)
        return seconds

    def check(self, copy: SmoothedForm, is_reduced: bool) -> float:
        """The copy's largest error in a logit, as a share of its row's largest logit."""
        logits, gradient, seconds = self.timed_run(copy)
        if copy is not self.model:
            self.checked_seconds[copy] = seconds
        errors = torch.where(logits == self.logits, 0, logits - self.logits).abs().amax(1)
        error = (errors / without_masks(self.logits).abs().amax(1).clamp(min=1e-30)).max()
        weights = self.gradient.abs()
        # The median, since a rounding error can change an image's likeliest wrong class.
        flipped = (weights * (gradient.sign() != self.gradient.sign())).sum(1)
        wrong = (flipped / weights.sum(1).clamp(min=1e-30)).median()
        if not error <= (0.05 if is_reduced else 1e-3):
            raise Unfaithful(f"its logits differ from the model's by {error:.2%}")
        if not wrong <= (0.02 if is_reduced else 1e-3):
            raise Unfaithful(f"{wrong:.1%} of its gradient has the wrong sign")
        if is_reduced and not errors.median() <= 0.05 * self.eps * weights.sum(1).median():
            raise Unfaithful("its rounding is too coarse for this eps")
        return error.item()

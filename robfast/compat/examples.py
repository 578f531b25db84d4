"""The engine works on float32 pixels. A drop-in returns examples in the form of its images."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from robfast.attacks.apgd import APGD
from robfast.core.errors import InputError
from robfast.core.settings import parse_normalisation
from robfast.core.threat import per_row
from robfast.core.verdict import Model
from robfast.data.checks import as_tensor
from robfast.evaluation import evaluate
from robfast.model.borrowing import tensors_of
from robfast.perturbation import perturb
from robfast.results.result import Result


def rounded_towards(clean: Tensor, points: Tensor) -> Tensor:
    """In `clean`'s type. No element moves further from it, so a point stays in any Lp ball."""
    rounded = points.to(clean.dtype)
    is_beyond = torch.where(points > clean, rounded > points, rounded < points)
    return rounded.nextafter(clean).where(is_beyond, rounded)


def beside(model: Model, found: Tensor) -> Tensor:
    """On the model's device, if it has one."""
    return found.to(next(iter(tensors_of(model)), found).device)


class Given:
    """The caller's images, and the options with which the engine takes their pixels."""

    def __init__(self, images: Any, mean: Any = None, std: Any = None) -> None:
        self.images, self.options = as_tensor("images", images), dict[str, Any]()
        self.is_half = self.images.is_floating_point() and self.images.itemsize < 4
        self.moments: list[Tensor] = []
        if normalisation := parse_normalisation(mean, std):
            if self.images.ndim < 2 or not {*map(len, normalisation)} <= {1, self.images.shape[1]}:
                raise InputError("mean and std need one value, or one for each channel")
            shape, device = (-1, *[1] * (self.images.ndim - 2)), self.images.device
            self.moments = [torch.tensor(part, device=device).view(shape) for part in normalisation]
            self.options = {"mean": mean, "std": std}
        self.pixels = self.as_pixels(self.images)
        if self.is_half and self.moments and self.pixels.numel():
            # Rounding a normalised black or white puts it just outside [0, 1].
            stray, (least, most) = 2 * torch.finfo(self.images.dtype).eps, self.pixels.aminmax()
            if -stray <= least and most <= 1 + stray:
                self.options["bounds"] = min(float(least), 0), max(float(most), 1)

    def as_pixels(self, images: Tensor) -> Tensor:
        return images.float() * self.moments[1] + self.moments[0] if self.moments else images

    def like(self, points: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Pixels in the images' form. An element that did not move comes back to the bit."""
        images, points = self.images[rows], points.to(self.images.device)
        if not images.is_floating_point():
            return points
        is_unmoved = points == self.pixels[rows].float().clamp(*self.options.get("bounds", (0, 1)))
        if self.moments:
            points = (points - self.moments[0]) / self.moments[1]
        return images.where(is_unmoved, rounded_towards(images, points))


class Examples(NamedTuple):
    images: Tensor
    predictions: Tensor
    accuracy: float


def examples(
    result: Result, model: Model, given: Given, labels: Any, norm: str, eps: float, **options: Any
) -> Examples:
    """Rounding to half precision can undo a success, so the rounded images are judged again."""
    found = given.like(result.adversarial)

    def judged() -> Result:
        pixels = given.as_pixels(found)
        return evaluate(model, pixels, labels, 0, progress=False, **given.options, **options)

    if given.is_half:
        was_robust, result = result.robust, judged()
        if not result.expected and (undone := result.robust & ~was_robust).any():
            # The search stopped at its first success. One that goes on leaves room for rounding.
            own = as_tensor("labels", labels).cpu()[undone]
            target = None if options.get("target") is None else own
            deeper = perturb(
                model,
                given.pixels[undone],
                own,
                eps,
                APGD(loss="margin"),
                0,
                norm=norm,
                target=target,
                tune="off",
                **given.options,
            )
            found[undone] = given.like(deeper, undone)
            result = judged()
            found = given.images.where(per_row(result.robust.to(found.device), found), found)
    return Examples(found, result.adversarial_predictions.to(found.device), result.robust_accuracy)

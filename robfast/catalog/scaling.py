"""Scales arrays to a hub model's size inside the model, so that ε is in the arrays' own pixels."""

import math
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from robfast.data.vision import Sizing
from robfast.model.adapter import Normalise

MODES = ("bilinear", "bicubic")


@dataclass(frozen=True)
class Scale:
    """What `Sizing.transform` does to a picture, with a gradient and without its rounding."""

    sizing: Sizing
    kept_sizes: list[tuple[int, int]]  # arrays of these are taken to be prepared already

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or tuple(images.shape[2:]) in self.kept_sizes:
            return images
        return self.cropped(self.resized(images))

    def resized(self, images: Tensor) -> Tensor:
        shorter = self.sizing.resize
        if not shorter:
            return images
        size = list(images.shape[2:])
        wanted = [shorter if self.sizing.squash else shorter * side // min(size) for side in size]
        if wanted == size:
            return images
        mode = self.sizing.interpolation
        resized: Tensor = functional.interpolate(images, wanted, mode=mode, antialias=True)
        return resized.clamp(0, 1) if mode == "bicubic" else resized  # which overshoots

    def cropped(self, images: Tensor) -> Tensor:
        crop = self.sizing.crop
        if not crop:
            return images
        padding = []  # it is negative where it cuts
        for side in reversed(images.shape[2:]):
            margin = (side - crop) / 2
            before = math.floor(margin) if self.sizing.floor_crop else round(margin)
            padding += [-before, crop + before - side]
        return functional.pad(images, padding)


class ScaleAndNormalise(Normalise):
    def __init__(self, scale: Scale, normalise: Normalise) -> None:
        super().__init__(normalise.mean.tolist(), normalise.std.tolist())
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.scale(x))


def scaled(model: nn.Module, scale: Scale | None) -> nn.Module:
    """A hub's model begins with its normalisation. Its weights keep their names."""
    if scale:
        name, normalise = next(model.named_children())
        assert isinstance(normalise, Normalise)
        model.add_module(name, ScaleAndNormalise(scale, normalise).eval())
    return model

"""The ball that the step kernel moves in. For most threats it is the threat itself.

With radii or bounds by element, each element is rescaled so that its longer side has the radius of
a plain L∞ ball. If its other side is shorter, it is put so near an end of the pixel range that the
range cuts it there. So no kernel needs to know of masks."""

import torch
from torch import Tensor

from robfast._core import Norm
from robfast.core.norms import Linf
from robfast.core.region import Region
from robfast.core.threat import Threat, float32_below
from robfast.kernels import dispatch

PLAIN_BALL = Linf(0.25)


class Ball:
    """Its methods take the sample slots of a batch's rows."""

    def __init__(self, threat: Threat, shape: torch.Size, backend: str) -> None:
        self.norm = Norm[threat.kernel or "LINF"]
        self.eps, (self.low, self.high) = float32_below(threat.eps), threat.bounds.in_float32
        self.step = dispatch.load(backend) if threat.kernel else dispatch.for_threat(threat, shape)

    @property
    def reach(self) -> float:
        """Of a step of size 1. In L1 the pixel range may be the limit."""
        return min(self.eps, self.high - self.low) if self.norm == Norm.L1 else self.eps

    def load(self, slots: Tensor, clean: Tensor) -> Tensor:
        """The clean images as points of the ball."""
        return clean

    def images(self, slots: Tensor, points: Tensor) -> Tensor:
        return points

    def examples(self, slots: Tensor, images: Tensor) -> Tensor:
        """As they are given to the caller."""
        return images

    def clean_images(self, slots: Tensor, centres: Tensor) -> Tensor:
        return centres

    def gradient(self, slots: Tensor, of_images: Tensor) -> Tensor:
        return of_images


class RescaledBall(Ball):
    def __init__(
        self, threat: Threat, region: Region, size: torch.Size, device: torch.device, backend: str
    ) -> None:
        super().__init__(PLAIN_BALL, size[1:], backend)
        self.threat, self.region = threat, region
        planes = torch.empty(5, *size, dtype=torch.float32, device=device)
        self.clean, self.lowest, self.highest, self.scale, self.offset = planes

    def load(self, slots: Tensor, clean: Tensor) -> Tensor:
        low, high = self.region.box(clean, self.threat.eps, self.threat.bounds)
        centre = clean.clamp(low, high)
        down, up = centre - low, high - centre
        scale = down.maximum(up) / PLAIN_BALL.eps
        start = torch.where(up < 0.999 * down, 1 - up / scale, 0.5)
        start = torch.where(down < 0.999 * up, down / scale, start)
        self.clean[slots], self.lowest[slots], self.highest[slots] = clean, low, high
        # A little beyond, so that the ball's edge is clipped to the exact limit.
        self.scale[slots] = scale * (1 + 1e-5)
        self.offset[slots] = start
        return start

    def images(self, slots: Tensor, points: Tensor) -> Tensor:
        low, high = self.lowest[slots], self.highest[slots]
        change = self.scale[slots] * (points - self.offset[slots])
        images = self.clean[slots].clamp(low, high) + change
        return self.region.on_grid(images, self.threat.bounds).clamp_(low, high)

    def examples(self, slots: Tensor, images: Tensor) -> Tensor:
        return self.region.safe_from_truncation(images, self.lowest[slots], self.threat.bounds)

    def clean_images(self, slots: Tensor, centres: Tensor) -> Tensor:
        clean: Tensor = self.clean[slots]
        return clean

    def gradient(self, slots: Tensor, of_images: Tensor) -> Tensor:
        return of_images.mul(self.scale[slots])


def ball_of(
    threat: Threat, slots: int, shape: torch.Size, device: torch.device, backend: str
) -> Ball:
    if threat.region:
        return RescaledBall(threat, threat.region, torch.Size([slots, *shape]), device, backend)
    return Ball(threat, shape, backend)

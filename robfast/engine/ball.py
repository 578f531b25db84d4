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
CLEARLY_SHORTER = 0.999  # a side, as a share of the other, beyond any rounding
OVERSHOOT = 1 + 1e-5  # so that the ball's edge is clipped to the exact limit


class Ball:
    """Converts between the kernel's points and the model's images, which here are the same. Its
    methods take the sample slots of a batch's rows."""

    def __init__(self, threat: Threat, shape: torch.Size, backend: str) -> None:
        self.norm = Norm[threat.kernel or "LINF"]
        self.eps = float32_below(threat.eps)
        self.low, self.high = threat.bounds.in_float32
        if threat.kernel:
            self.step = dispatch.load(backend)
        else:
            self.step = dispatch.for_threat(threat, shape)

    @property
    def reach(self) -> float:
        """Of a step of size 1. In L1 the pixel range may be the limit."""
        return min(self.eps, self.high - self.low) if self.norm == Norm.L1 else self.eps

    def load(self, slots: Tensor, clean: Tensor) -> Tensor:
        """The clean images as points of the ball."""
        return clean

    def images(self, slots: Tensor, points: Tensor) -> Tensor:
        return points

    def clean_images(self, slots: Tensor, centres: Tensor) -> Tensor:
        return centres

    def gradient(self, slots: Tensor, of_images: Tensor) -> Tensor:
        return of_images


class RescaledBall(Ball):
    """An image is its box's centre + scale · (point − offset), element by element."""

    def __init__(
        self, threat: Threat, region: Region, size: torch.Size, device: torch.device, backend: str
    ) -> None:
        super().__init__(PLAIN_BALL, size[1:], backend)
        self.threat = threat
        self.region = region
        self.clean = torch.empty(size, dtype=torch.float32, device=device)
        self.lowest = torch.empty_like(self.clean)
        self.highest = torch.empty_like(self.clean)
        self.scale = torch.empty_like(self.clean)
        self.offset = torch.empty_like(self.clean)

    def load(self, slots: Tensor, clean: Tensor) -> Tensor:
        low, high = self.region.box(clean, self.threat.eps, self.threat.bounds)
        centre = clean.clamp(low, high)
        room_below = centre - low
        room_above = high - centre
        scale = room_below.maximum(room_above) / PLAIN_BALL.eps
        start = torch.where(room_above < CLEARLY_SHORTER * room_below, 1 - room_above / scale, 0.5)
        start = torch.where(room_below < CLEARLY_SHORTER * room_above, room_below / scale, start)
        self.clean[slots] = clean
        self.lowest[slots] = low
        self.highest[slots] = high
        self.scale[slots] = scale * OVERSHOOT
        self.offset[slots] = start
        return start

    def images(self, slots: Tensor, points: Tensor) -> Tensor:
        low = self.lowest[slots]
        high = self.highest[slots]
        change = self.scale[slots] * (points - self.offset[slots])
        images = self.clean[slots].clamp(low, high) + change
        return self.region.on_grid(images, self.threat.bounds).clamp_(low, high)

    def clean_images(self, slots: Tensor, centres: Tensor) -> Tensor:
        return self.clean[slots]

    def gradient(self, slots: Tensor, of_images: Tensor) -> Tensor:
        return of_images.mul(self.scale[slots])


def ball_of(
    threat: Threat, slots: int, shape: torch.Size, device: torch.device, backend: str
) -> Ball:
    if threat.region:
        return RescaledBall(threat, threat.region, torch.Size([slots, *shape]), device, backend)
    return Ball(threat, shape, backend)

"""Coordinates in which a threat's `Region` is a plain ball, so that no kernel needs to know of it.

Each element is scaled so that its longer side is `BALL`'s radius. If its other side is shorter, it
is put so near an end of the range that the range cuts it there."""

import torch
from torch import Tensor

from robfast.core.region import Region
from robfast.core.threat import Threat

BALL = Threat(0.25)


class Chart:
    def __init__(
        self, threat: Threat, region: Region, seats: int, shape: torch.Size, device: torch.device
    ) -> None:
        self.threat, self.region = threat, region
        planes = torch.empty(5, seats, *shape, dtype=torch.float32, device=device)
        self.clean, self.low, self.high, self.scale, self.offset = planes

    def load(self, seats: Tensor, clean: Tensor) -> Tensor:
        """The clean images in these coordinates."""
        low, high = self.region.box(clean, self.threat.eps, self.threat.bounds)
        centre = clean.clamp(low, high)
        down, up = centre - low, high - centre
        scale = down.maximum(up) / BALL.eps
        start = torch.where(up < 0.999 * down, 1 - up / scale, 0.5)
        start = torch.where(down < 0.999 * up, down / scale, start)
        self.clean[seats], self.low[seats], self.high[seats] = clean, low, high
        # A little beyond, so that the ball's edge is clipped to the exact limit.
        self.scale[seats] = scale * (1 + 1e-5)
        self.offset[seats] = start
        return start

    def images(self, seats: Tensor, points: Tensor) -> Tensor:
        low, high = self.low[seats], self.high[seats]
        change = self.scale[seats] * (points - self.offset[seats])
        images = self.clean[seats].clamp(low, high) + change
        return self.region.on_grid(images, self.threat.bounds).clamp_(low, high)

    def gradient(self, seats: Tensor, of_images: Tensor) -> Tensor:
        return of_images.mul(self.scale[seats])

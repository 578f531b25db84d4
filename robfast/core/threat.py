"""The threat model: which points an attacker may put in an image's place."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError, RobfastError
from robfast.core.region import Region


def float32_below(value: float) -> float:
    """The nearest float32 may be above a limit, and would let points past it."""
    rounded = np.float32(value)
    return float(rounded if float(rounded) <= value else np.nextafter(rounded, np.float32("-inf")))


def per_row(values: Tensor, batch: Tensor) -> Tensor:
    """One value for each row, shaped to broadcast over the batch."""
    return values.view(-1, *[1] * (batch.ndim - 1))


class Bounds(NamedTuple):
    """The pixel range."""

    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def in_float32(self) -> tuple[float, float]:
        return 0 - float32_below(-self.low), float32_below(self.high)

    def __str__(self) -> str:
        return f"[{self.low:g}, {self.high:g}]"


UNIT = Bounds(0.0, 1.0)


@dataclass(frozen=True)
class Threat(ABC):
    """The points within `eps` of a clean image, and within the pixel range.

    A new threat defines `distances` and `project` in plain torch, and is given as `norm=`. Images
    come in batches. `radii` and `sizes` have one value for each image."""

    eps: float
    bounds: Bounds = UNIT
    region: Region | None = None  # in L∞; `eps` and `bounds` are then the widest of any element

    kernel: ClassVar[str | None] = None  # its norm in the fused step; None takes the eager step
    is_discrete: ClassVar[bool] = False  # its distances are whole numbers
    overshoot: ClassVar[float] = 0  # other tools' examples leave the ball by less, through rounding

    @abstractmethod
    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        """Of each point from its clean image, in float64."""

    def project(self, points: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        """The nearest points that are within the radii and the pixel range, rounding included."""
        raise InputError(f"the threat {self.norm} needs a `project` method")

    def ascend(
        self, points: Tensor, clean: Tensor, direction: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        """A projected step of about these sizes."""
        lengths = self.distances(direction, torch.zeros_like(direction)).clamp(min=1e-30)
        step = (per_row(sizes / lengths, points) * direction).float().nan_to_num(0, 0, 0)
        return self.project(points + step, clean, radii)

    def add_noise(
        self, points: Tensor, clean: Tensor, uniform: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        """A projected random step. `uniform` is noise from −1 to 1."""
        return self.ascend(points, clean, uniform, sizes, radii)

    def propose(
        self, points: Tensor, clean: Tensor, uniform: Tensor, window: Tensor, radii: Tensor
    ) -> Tensor:
        """A random search's next query. By default each channel of the `window`, which is a mask,
        goes to an end of the pixel range."""
        channels = uniform.flatten(1)[:, : points.shape[1] if points.ndim > 3 else 1]
        signs = channels.view(*channels.shape, *[1] * (points.ndim - 2))
        ends = torch.where(signs < 0, *self.bounds.in_float32)
        return self.project(ends.where(window, points), clean, radii)

    @property
    def allows_change(self) -> bool:
        levels = self.region and self.region.levels
        return self.eps > (0.99 * self.bounds.span / (levels - 1) if levels else 0)

    def at(self, places: Tensor) -> Self:
        """With each row held to its run's `place`, if the threat has places."""
        return self

    def probes(self, clean: Tensor, signs: Tensor) -> Tensor:
        """Random points that move a model as an example does, for its calibration."""
        radii = clean.new_full((len(clean),), self.eps)
        return self.add_noise(clean, clean, signs.to(clean), radii, radii)

    def limits(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest value that any call of the model may have in each element."""
        if self.region and self.region.is_by_element:
            return self.region.box(clean, self.eps, self.bounds)
        low, high = self.bounds.in_float32
        return torch.full_like(clean, low), torch.full_like(clean, high)

    def of_every_pixel(self, change: float, shape: torch.Size) -> float:
        """The distance if each pixel moves by so much."""
        clean = torch.zeros(1, *shape, device="cpu")
        return float(self.distances(clean + change, clean))

    def largest(self, shape: torch.Size) -> float:
        """The radius that holds every image."""
        return self.of_every_pixel(self.bounds.span, shape)

    def typical_change(self, shape: torch.Size) -> float:
        """The root mean square of an example's change, over its pixels."""
        return min(self.eps / self.of_every_pixel(1, shape), self.bounds.span)

    def with_typical_change(self, change: float, shape: torch.Size) -> Self:
        return replace(self, eps=self.of_every_pixel(change, shape))

    def in_range(self, points: Tensor) -> Tensor:
        pixels, (low, high) = points.flatten(1), self.bounds.in_float32
        return (pixels.amin(1) >= low) & (pixels.amax(1) <= high)

    def allows(self, points: Tensor, clean: Tensor, distances: Tensor | None = None) -> Tensor:
        """Whether each point is within eps of its clean image, and in the pixel range."""
        if self.region:
            return self.region.allows(points, clean, self.eps, self.bounds) & self.in_range(points)
        distances = self.distances(points, clean) if distances is None else distances
        return (distances <= self.eps) & self.in_range(points)

    def widened(self, by: float) -> Self:
        region = self.region and self.region.widened(by)
        return replace(self, eps=max(self.eps + by, 0), region=region)

    def less_rounding(self, rounding: float, shape: torch.Size) -> Self:
        """So that examples are within eps of the images as they were given, too."""
        if not rounding or (self.region and self.region.levels):  # levels allow for it themselves
            return self
        return self.widened(-self.of_every_pixel(rounding, shape))

    @classmethod
    def check_eps(cls, eps: float, bounds: Bounds) -> None:
        if not 0 <= eps <= LARGEST_EPS:
            raise InputError(f"eps must be from 0 to {LARGEST_EPS:g}, not {eps:g}")

    @property
    def norm(self) -> str:
        """Its name, as users type it and as folders store it."""
        return type(self).__name__

    @property
    def radius(self) -> str:
        return f"{self.eps:g}"

    @property
    def radius_in_paths(self) -> str:
        """A job finds its earlier folder by this, so it must not change between releases."""
        return self.radius

    def __str__(self) -> str:
        return f"{self.norm} ε = {self.radius}"


def left_the_ball(threat: Threat) -> RobfastError:
    """For a point of the search that the threat does not allow."""
    if threat.kernel:
        fix = "run `robfast selftest` and report it"
    else:
        fix = "mend its `project`, which must keep to the pixel range and round inwards"
    return RobfastError(f"a point left the ball of {threat}; {fix}")


LARGEST_EPS = 1e12  # its square must fit in float32

"""What narrows an L∞ ball further: a radius or a range for each element, and a grid of levels."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robfast.core.errors import InputError

# Of the largest pixel. One so near a level counts as on it, since float32 holds few exactly.
OFF_GRID = 5e-7
FLOAT32_ROUNDING = 2**-23  # a radius given in float32 may fall short of its levels by this share
Range: TypeAlias = tuple[float, float]
COPIES = WeakKeyDictionary["Region", dict[torch.device, list[Tensor | None]]]()


def inward(limit: Tensor, towards: float) -> Tensor:
    """The nearest float32 that is not beyond the limit."""
    rounded = limit.float()
    is_beyond = rounded < limit if towards > 0 else rounded > limit
    return rounded.nextafter(torch.full_like(rounded, towards)).where(is_beyond, rounded)


@dataclass(frozen=True, eq=False)
class Region:
    """The tensors are float64, and broadcast to a sample."""

    radii: Tensor | None = None
    low: Tensor | None = None
    high: Tensor | None = None
    levels: int | None = None  # evenly spaced over the whole pixel range

    @property
    def is_by_element(self) -> bool:
        return self.radii is not None or self.low is not None

    def with_channels_first(self, axes: int) -> "Region":
        """Of a region for channels-last samples with so many axes."""

        def moved(part: Tensor | None) -> Tensor | None:
            if part is None:
                return None
            sides = ((1,) * axes + part.shape)[-axes:]
            return part.reshape(sides).movedim(-1, 0).contiguous()

        return replace(self, radii=moved(self.radii), low=moved(self.low), high=moved(self.high))

    def check(self, shape: torch.Size, channels_last: bool = False) -> None:
        ones = [1] * len(shape[1:])
        per_channel = (*ones, shape[-1]) if channels_last else (shape[0], *ones)
        for name, part in (("eps", self.radii), ("bounds", self.low), ("bounds", self.high)):
            if part is None:
                continue
            pairs = zip(reversed(part.shape), reversed((1, *shape)), strict=False)
            if part.ndim > len(shape) + 1 or any(n not in (1, size) for n, size in pairs):
                raise InputError(
                    f"{name} of shape {tuple(part.shape)} does not broadcast to a sample, which is "
                    f"{tuple(shape)}; one value for each channel is {per_channel}"
                )

    def parts_on(self, device: torch.device) -> list[Tensor | None]:
        """Kept, since an upload in each engine step would wait for the device."""
        copies = COPIES.setdefault(self, {})
        if device not in copies:
            parts = self.radii, self.low, self.high
            copies[device] = [None if part is None else part.to(device) for part in parts]
        return copies[device]

    def ball(self, centre: Tensor, eps: float, bounds: Range) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each pixel, whatever the levels, in float64."""
        own_radii, lowest, highest = self.parts_on(centre.device)
        radii = eps if own_radii is None else own_radii
        low = (centre - radii).clamp(min=bounds[0])
        high = (centre + radii).clamp(max=bounds[1])
        if lowest is not None and highest is not None:
            low = low.maximum(lowest.minimum(centre))
            high = high.minimum(highest.maximum(centre))
        return low, high

    def outer_levels(self, clean: Tensor, eps: float, bounds: Range) -> tuple[Tensor, Tensor]:
        """The lowest and highest level of each pixel. From a pixel that is on a level, distance is
        counted in levels: 4/255 allows four of 256, though in float32 they may be further apart."""
        assert self.levels
        least, most = bounds
        spacing = (most - least) / (self.levels - 1)
        slack = OFF_GRID * max(map(abs, bounds)) / spacing  # in levels, as all below
        own_radii, lowest, highest = self.parts_on(clean.device)
        radii = (eps if own_radii is None else own_radii) / spacing

        centre = (clean.double() - least) / spacing
        is_on_level = (centre - centre.round()).abs() <= slack
        centre = centre.round().where(is_on_level, centre)
        # Between levels, the pixel itself may have been rounded from float64.
        excess = torch.where(is_on_level, FLOAT32_ROUNDING * radii, centre.new_full((), -slack))
        reach = radii + excess
        first = (centre - reach).clamp(min=0)
        last = (centre + reach).clamp(max=self.levels - 1)
        if lowest is not None and highest is not None:
            first = first.maximum(((lowest - least) / spacing - slack).minimum(centre))
            last = last.minimum(((highest - least) / spacing + slack).maximum(centre))
        return least + spacing * first.ceil(), least + spacing * last.floor()

    def box(self, clean: Tensor, eps: float, bounds: Range) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each pixel, in float32."""
        if self.levels:
            low, high = self.outer_levels(clean, eps, bounds)
            low = low.float().double().clamp(*bounds)
            high = high.float().double().clamp(*bounds)
        else:
            low, high = self.ball(clean.double(), eps, bounds)
        return inward(low, torch.inf), inward(high, -torch.inf)

    def on_grid(self, points: Tensor, bounds: Range) -> Tensor:
        if not self.levels:
            return points
        least, most = bounds
        levels_per_unit = (self.levels - 1) / (most - least)
        return ((points - least) * levels_per_unit).round_() / levels_per_unit + least

    def allows(self, points: Tensor, clean: Tensor, eps: float, bounds: Range) -> Tensor:
        low, high = self.ball(clean.double(), eps, bounds)
        is_allowed = (low <= points) & (points <= high)
        if self.levels:
            first, last = self.box(clean, eps, bounds)
            is_allowed |= (first <= points) & (points <= last)
            off_grid = (self.on_grid(points, bounds) - points).abs()
            is_allowed &= off_grid <= 2 * OFF_GRID * max(map(abs, bounds))
        return is_allowed.flatten(1).all(1)

    def check_images(self, clean: Tensor, eps: float, bounds: Range) -> None:
        if self.low is not None and self.high is not None:
            strays = clean - clean.clamp(self.low.to(clean), self.high.to(clean))
            if strays.abs().max() > 1e-6 * (bounds[1] - bounds[0]):
                raise InputError("a pixel is outside its own bounds; widen them, or clip it")
        if not self.allows(self.box(clean, eps, bounds)[0], clean, eps, bounds).all():
            raise InputError(
                f"a pixel has none of the {self.levels} levels within eps; round the images to them"
            )

    def widened(self, by: float) -> "Region":
        return self if self.radii is None else replace(self, radii=(self.radii + by).clamp(min=0))

    def stored(self) -> dict[str, Any]:
        return {k: v.tolist() if isinstance(v, Tensor) else v for k, v in vars(self).items()}

    def __str__(self) -> str:
        words = []
        if self.radii is not None:
            words.append("at most")
        if self.low is not None:
            words.append("with ranges")
        if self.levels:
            words.append(f"on {self.levels} levels")
        return ", ".join(words)


def stored_region(stored: dict[str, Any] | None) -> Region | None:
    if stored is None:
        return None
    parts: dict[str, Any] = {
        key: torch.tensor(value, dtype=torch.float64, device="cpu")
        if isinstance(value, list)
        else value
        for key, value in stored.items()
    }
    return Region(**parts)

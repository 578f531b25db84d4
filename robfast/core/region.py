"""What narrows an L∞ ball further: a radius or a range for each element, and a grid of levels."""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robfast.core.errors import InputError

# Of the largest pixel. In float32, eight levels can be further apart than 8/255. The ball comes
# first, so the search may hold a pixel this far off its level.
OFF_GRID = 5e-7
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

    def check(self, shape: torch.Size) -> None:
        per_channel = (shape[0], *[1] * len(shape[1:]))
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
        if device not in (copies := COPIES.setdefault(self, {})):
            parts = self.radii, self.low, self.high
            copies[device] = [None if part is None else part.to(device) for part in parts]
        return copies[device]

    def box(self, clean: Tensor, eps: float, bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each pixel, in float32."""
        centre, (least, most) = clean.double(), bounds
        own_radii, lowest, highest = self.parts_on(clean.device)
        radii = eps if own_radii is None else own_radii
        low, high = (centre - radii).clamp(min=least), (centre + radii).clamp(max=most)
        if lowest is not None and highest is not None:
            low, high = low.maximum(lowest.minimum(centre)), high.minimum(highest.maximum(centre))
        if self.levels:
            spacing, slack = (most - least) / (self.levels - 1), OFF_GRID * max(map(abs, bounds))
            first, last = (
                ((low - slack - least) / spacing).ceil(),
                ((high + slack - least) / spacing).floor(),
            )
            ends = ((least + spacing * n).float().double().clamp(low, high) for n in (first, last))
            low, high = ends
        return inward(low, torch.inf), inward(high, -torch.inf)

    def on_grid(self, points: Tensor, bounds: tuple[float, float]) -> Tensor:
        if not self.levels:
            return points
        least, per_unit = bounds[0], (self.levels - 1) / (bounds[1] - bounds[0])
        return ((points - least) * per_unit).round_() / per_unit + least

    def safe_from_truncation(
        self, points: Tensor, lowest: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        """A pixel that the ball holds just below its level goes a whole level down, since writers
        such as `to_pil_image` truncate and would put it there."""
        if not self.levels:
            return points
        below = self.on_grid(points - (bounds[1] - bounds[0]) / (self.levels - 1), bounds)
        return below.where((points < self.on_grid(points, bounds)) & (below >= lowest), points)

    def allows(
        self, points: Tensor, clean: Tensor, eps: float, bounds: tuple[float, float]
    ) -> Tensor:
        low, high = self.box(clean, eps, bounds)
        off = (self.on_grid(points, bounds) - points).abs()
        is_allowed = (
            (low <= points) & (points <= high) & (off <= 2 * OFF_GRID * max(map(abs, bounds)))
        )
        return is_allowed.flatten(1).all(1)

    def check_images(self, clean: Tensor, eps: float, bounds: tuple[float, float]) -> None:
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
        parts = {"at most": self.radii is not None, "with ranges": self.low is not None}
        return ", ".join(
            word
            for word, holds in (parts | {f"on {self.levels} levels": bool(self.levels)}).items()
            if holds
        )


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

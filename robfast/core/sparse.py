"""Threats that may change a few pixels freely: any few, or those of one square.

A pixel of a (channels, height, width) sample counts once, whichever of its channels change. In a
sample with fewer axes, each element is a pixel.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from robfast.core.errors import InputError
from robfast.core.threat import Bounds, Threat, per_row


def as_images(batch: Tensor) -> Tensor:
    """With four axes. Any between the channels and the last are joined."""
    if batch.ndim < 4:
        return batch.reshape(len(batch), 1, -1, batch.shape[-1])
    return batch.flatten(2, -2)


def by_pixel(values: Tensor) -> Tensor:
    return as_images(values).sum(1, keepdim=True)


def mixed(chosen: Tensor, points: Tensor, clean: Tensor) -> Tensor:
    return torch.where(chosen, as_images(points), as_images(clean)).view_as(clean)


class Sparse(Threat):
    is_discrete = True

    def corners(self, direction: Tensor, otherwise: Tensor) -> Tensor:
        low, high = self.bounds.in_float32
        return torch.where(direction > 0, high, otherwise.where(~(direction < 0), low))

    def probes(self, clean: Tensor, signs: Tensor) -> Tensor:
        """An eighth of the pixels go to a corner. So most units see about one changed pixel."""
        first = as_images(signs)[:, :1].flatten(1) > 0
        chosen = first.roll(1, 1) & first.roll(3, 1) & first.roll(7, 1)
        return mixed(chosen.view_as(by_pixel(signs)), self.corners(signs, clean), clean)

    def less_rounding(self, rounding: float, shape: torch.Size) -> Self:
        return self

    def typical_change(self, shape: torch.Size) -> float:
        return self.bounds.span / 8

    @classmethod
    def check_eps(cls, eps: float, bounds: Bounds) -> None:
        if not (0 <= eps <= 2**24 and eps == int(eps)):
            raise InputError(f"{cls.__name__}'s eps is a whole number of pixels, not {eps:g}")


class L0(Sparse):
    """At most eps pixels change."""

    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        return (by_pixel(points != clean) > 0).flatten(1).sum(1).double()

    def highest(self, values: Tensor, counts: Tensor) -> Tensor:
        """A mask of each row's so many highest pixels."""
        flat = values.flatten(1)
        top = flat.topk(min(int(self.eps), flat.shape[1])).indices
        is_taken = torch.arange(1, top.shape[1] + 1, device=flat.device) <= counts[:, None]
        return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, top, is_taken).view_as(values)

    def project(self, points: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        points = points.clamp(*self.bounds.in_float32)
        return mixed(self.highest(by_pixel((points - clean).square()), radii), points, clean)

    def ascend(
        self, points: Tensor, clean: Tensor, direction: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        """Straight to the best point of the linear model that the direction stands for."""
        corners = self.corners(direction, clean)
        gains = by_pixel(direction * (corners - clean)).nan_to_num(0)
        return mixed(self.highest(gains, radii), corners, clean)

    def add_noise(
        self, points: Tensor, clean: Tensor, uniform: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        """Swaps so many of the changed pixels, rounded up, for random ones at random corners."""
        fresh, order = sizes.ceil().minimum(radii.floor()), as_images(uniform)[:, :1].abs()
        is_changed = by_pixel(points != clean) > 0
        kept = self.highest(order.where(is_changed, -1), radii - fresh) & is_changed
        # Mostly where a pixel has far to go, as from black to white.
        corners = self.corners(uniform, clean)
        odds = order.log() / (by_pixel((corners - clean).square()) + 1e-12)
        added = self.highest(odds.where(~kept, -torch.inf), fresh)
        return mixed(added, corners, mixed(kept, points, clean))

    def propose(
        self, points: Tensor, clean: Tensor, uniform: Tensor, window: Tensor, radii: Tensor
    ) -> Tensor:
        """Sparse-RS's proposal: the window's share of the image says how many pixels to swap."""
        sizes = window.flatten(1).float().mean(1) * radii
        return self.add_noise(points, clean, uniform, sizes, radii)

    def largest(self, shape: torch.Size) -> float:
        return float(by_pixel(torch.empty(1, *shape, device="cpu")).numel())

    def __str__(self) -> str:
        return f"L0 ε = {self.radius} pixel{'s' * (self.eps != 1)}"


@dataclass(frozen=True)
class Patch(Sparse):
    """One square whose side is eps changes, anywhere in the image."""

    places: Tensor | None = None  # for each row, 1 + its top left pixel's number; or 0 for any

    @property
    def norm(self) -> str:
        return "patch"

    def at(self, places: Tensor) -> Self:
        return replace(self, places=places)

    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        """The side of the smallest square that holds every change."""
        changed = by_pixel(points != clean)[:, 0] > 0
        lines = changed.any(2), changed.any(1)
        spans = [((x.cumsum(1) > 0) & (x.flip(1).cumsum(1).flip(1) > 0)).sum(1) for x in lines]
        return torch.maximum(*spans).double()

    def best_square(self, values: Tensor, radii: Tensor) -> Tensor:
        """A mask of each row's square with the highest sum, unless the row has a place."""
        height, width = values.shape[2:]
        ys, xs = (torch.arange(size, device=values.device) for size in (height, width))
        sides = radii.floor().long()[:, None]
        # Sums from running totals, since each row may have another side. A square that would
        # cross the image's edge is cut off there.
        totals = functional.pad(values[:, 0].double().cumsum(1).cumsum(2), (1, 0, 1, 0))
        below = (ys + sides).clamp(max=height)[:, :, None].expand(-1, -1, width + 1)
        strips = totals.gather(1, below) - totals[:, :-1]
        beyond = (xs + sides).clamp(max=width)[:, None].expand(-1, height, -1)
        sums = strips.gather(2, beyond) - strips[:, :, :-1]
        corners = sums.flatten(1).argmax(1)
        if self.places is not None:
            corners = corners.where(self.places == 0, self.places - 1)
        top = (corners[:, None] // width).minimum(height - sides)
        left = (corners[:, None] % width).minimum(width - sides)
        rows, columns = (ys >= top) & (ys < top + sides), (xs >= left) & (xs < left + sides)
        return rows[:, None, :, None] & columns[:, None, None]

    def project(self, points: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        points = points.clamp(*self.bounds.in_float32)
        return mixed(self.best_square(by_pixel((points - clean).square()), radii), points, clean)

    def ascend(
        self, points: Tensor, clean: Tensor, direction: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        """A sign step, in which a size of eps is the whole pixel range."""
        step = per_row(sizes / radii * self.bounds.span, points) * direction.sign()
        points = (points + step).clamp_(*self.bounds.in_float32)
        gains = by_pixel(direction * (points - clean)).nan_to_num(0)
        return mixed(self.best_square(gains, radii), points, clean)

    def add_noise(
        self, points: Tensor, clean: Tensor, uniform: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        """Towards random content, in the square that has changed or else in a random one."""
        content = self.bounds.low + self.bounds.span * (uniform + 1) / 2
        noisy = points.lerp(content, per_row(sizes / radii, points).nan_to_num(0).clamp(max=1))
        square = self.best_square(by_pixel((points != clean) + 1e-9 * uniform), radii)
        return mixed(square, noisy.clamp_(*self.bounds.in_float32), clean)

    def propose(
        self, points: Tensor, clean: Tensor, uniform: Tensor, window: Tensor, radii: Tensor
    ) -> Tensor:
        """Patch-RS's kinds of proposal, at random: new content in a part, or a new place."""
        order = uniform.abs()
        moves, share = order.flatten(1)[:, 0] < 0.4, per_row(order.flatten(1)[:, -1] ** 2, points)
        corners = self.corners(uniform, clean)
        repainted = corners.where((order < share) & (points != clean), points)
        square = self.best_square(by_pixel(order), radii)
        return mixed(square, corners, clean).where(per_row(moves, points), repainted)

    def largest(self, shape: torch.Size) -> float:
        return float(max(by_pixel(torch.empty(1, *shape, device="cpu")).shape[2:]))

    def __str__(self) -> str:
        return f"a {self.radius} × {self.radius} patch"

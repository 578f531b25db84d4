"""The part of the eager step that depends on the threat's geometry.

L∞ and threats with no fused kernel are here, and L2 and L1 in eager_ball.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from robfast._core import Move, Plane
from robfast.kernels.steps.eager_rows import Rows, coordinates


class Moves(ABC):
    """Points are (rows, length), and radii (rows, 1). Every method returns allowed points."""

    # The L2 and L1 kernels keep the direction in its plane, and report a sparse step's support.
    always_remembers = measures_support = False

    @abstractmethod
    def project(self, rows: Rows, points: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        """The nearest points in the ball and the pixel range."""

    @abstractmethod
    def ascend(self, rows: Rows, x: Tensor, s: Tensor) -> Tensor:
        """A step from x along the direction s, then the command's inertia, shrink and noise."""

    @abstractmethod
    def start(self, rows: Rows, move: Move) -> Tensor:
        """A run's first point."""

    @abstractmethod
    def propose_square(self, rows: Rows) -> Tensor:
        """The iterate, with the command's window changed at random."""


class ProjectedMoves(Moves):
    """Builds an ascent from a step, noise and a projection."""

    @abstractmethod
    def step_along(self, rows: Rows, x: Tensor, clean: Tensor, s: Tensor, radius: Tensor) -> Tensor:
        """A projected step of the command's `size`."""

    @abstractmethod
    def add_noise(self, rows: Rows, x: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        """Adds the command's `noise`, and projects."""

    def ascend(self, rows: Rows, x: Tensor, s: Tensor) -> Tensor:
        clean, radius = rows.read(Plane.CLEAN), rows.field("radius")
        new = self.step_along(rows, x, clean, s, radius)
        for part, at in rows.groups(rows.commands["inertia"] != 0):
            new[at] = self.project(part, with_inertia(part, x[at], new[at]), clean[at], radius[at])
        is_noisy = rows.commands["noise"] != 0
        for part, at in rows.groups(is_noisy & (rows.commands["shrink"] != 0)):
            new[at] = self.project(part, new[at], clean[at], radius[at] - part.field("shrink"))
        for part, at in rows.groups(is_noisy):
            new[at] = self.add_noise(part, new[at], clean[at], radius[at])
        return new


def with_inertia(rows: Rows, x: Tensor, new: Tensor) -> Tensor:
    """APGD's blend of this step with the last."""
    inertia = rows.field("inertia")
    return x + (1 - inertia) * (new - x) + inertia * (x - rows.read(Plane.TRAIL))


def window_of(rows: Rows) -> Tensor:
    _, y, x = coordinates(rows)
    top, bottom, left, right = map(rows.field, ("top", "bottom", "left", "right"))
    return (top <= y) & (y < bottom) & (left <= x) & (x < right)


class LinfMoves(Moves):
    """A projection is a clip, whose bounds one ascent computes once."""

    def project(self, rows: Rows, points: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        return points.clamp(*rows.feasible(radius, clean))

    def ascend(self, rows: Rows, x: Tensor, s: Tensor) -> Tensor:
        low, high = rows.feasible(rows.field("radius"))
        new = (x + rows.field("size") * s.sign()).clamp_(low, high)
        for part, at in rows.groups(rows.commands["inertia"] != 0):
            new[at] = with_inertia(part, x[at], new[at]).clamp_(low[at], high[at])
        for part, at in rows.groups(rows.commands["noise"] != 0):
            inner = new[at].clamp(*part.feasible(part.field("radius") - part.field("shrink")))
            new[at] = (inner + part.field("noise") * part.noise()).clamp_(low[at], high[at])
        return new

    def start(self, rows: Rows, move: Move) -> Tensor:
        if move == Move.CLEAN:
            return rows.read(Plane.CLEAN)
        if move == Move.SHELF:
            return rows.read(rows.shelf("origin"))
        eps = rows.field("eps")
        low, high = rows.feasible(eps)
        if move == Move.CENTRE:
            return (0.5 * (low + high)).clamp_(low, high)
        noise = rows.noise()
        if move == Move.STRIPES:
            channel, _, x = coordinates(rows)
            return torch.where(noise.gather(1, channel * rows.field("width") + x) < 0, low, high)
        if move == Move.BOX:
            return (0.5 * (low + high) + 0.5 * (high - low) * noise).clamp_(low, high)
        if move == Move.SURFACE:
            eps = eps / noise.abs().amax(1, keepdim=True).clamp(min=2**-23)
        return (rows.read(Plane.CLEAN) + eps * noise).clamp_(low, high)

    def propose_square(self, rows: Rows) -> Tensor:
        signs = rows.noise().gather(1, coordinates(rows)[0])
        ends = torch.where(signs < 0, *rows.feasible(rows.field("eps")))
        return torch.where(window_of(rows), ends, rows.read(Plane.POINT))


class Geometry(Protocol):
    """What the step needs of a threat. Images are float32 (N, *shape), and `radii` and `sizes`
    float32 (N,). Each method returns points in the ball of that radius and in the pixel range, and
    leaves its arguments as they are."""

    def project(self, points: Tensor, clean: Tensor, radii: Tensor, /) -> Tensor:
        """The nearest allowed points."""

    def ascend(
        self, points: Tensor, clean: Tensor, direction: Tensor, sizes: Tensor, radii: Tensor, /
    ) -> Tensor:
        """One step along the direction, projected."""

    def add_noise(
        self, points: Tensor, clean: Tensor, uniform: Tensor, sizes: Tensor, radii: Tensor, /
    ) -> Tensor:
        """Adds noise of these sizes, made from `uniform` in [−1, 1], and projects."""

    def propose(
        self, points: Tensor, clean: Tensor, uniform: Tensor, window: Tensor, radii: Tensor, /
    ) -> Tensor:
        """A random search's next query."""

    def at(self, places: Tensor, /) -> "Geometry":
        """With each row held to its place."""


class ThreatMoves(ProjectedMoves):
    """For a threat with no fused kernel."""

    def __init__(self, threat: Geometry, shape: Sequence[int]) -> None:
        self.threat, self.shape = threat, tuple(shape)

    def placed(self, rows: Rows) -> Geometry:
        return self.threat.at(rows.field("support")[:, 0].long())

    def images(self, *points: Tensor) -> list[Tensor]:
        return [rows.view(len(rows), *self.shape) for rows in points]

    def project(self, rows: Rows, points: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        images, centres = self.images(points, clean)
        return self.placed(rows).project(images, centres, radius[:, 0]).reshape_as(points)

    def step_along(self, rows: Rows, x: Tensor, clean: Tensor, s: Tensor, radius: Tensor) -> Tensor:
        (images, centres, direction), size = self.images(x, clean, s), rows.field("size")
        new = self.placed(rows).ascend(images, centres, direction, size[:, 0], radius[:, 0])
        return new.reshape_as(x).clone()  # it is updated in place, and may be an argument

    def add_noise(
        self, rows: Rows, x: Tensor, clean: Tensor, radius: Tensor, size_field: str = "noise"
    ) -> Tensor:
        images, centres, uniform = self.images(x, clean, rows.noise())
        sizes = rows.field(size_field)[:, 0]
        return (
            self.placed(rows).add_noise(images, centres, uniform, sizes, radius[:, 0]).reshape_as(x)
        )

    def start(self, rows: Rows, move: Move) -> Tensor:
        clean, eps = rows.read(Plane.CLEAN), rows.field("eps")
        if move in (Move.CLEAN, Move.CENTRE):
            return clean
        if move == Move.SHELF:
            return self.project(rows, rows.read(rows.shelf("origin")), clean, eps)
        return self.add_noise(rows, clean, clean, eps, size_field="eps")

    def propose_square(self, rows: Rows) -> Tensor:
        x, clean = rows.read(Plane.POINT), rows.read(Plane.CLEAN)
        images, centres, uniform, window = self.images(x, clean, rows.noise(), window_of(rows))
        return (
            self.placed(rows)
            .propose(images, centres, uniform, window, rows.field("eps")[:, 0])
            .reshape_as(x)
        )

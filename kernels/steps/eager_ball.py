"""The moves in L2 and L1. Each makes a change from the clean image, and projects it."""

from abc import abstractmethod

import torch
from torch import Tensor

from robfast._core import Flag, Move, Plane
from robfast.kernels.steps.eager_moves import ProjectedMoves
from robfast.kernels.steps.eager_rows import Rows, coordinates
from robfast.kernels.steps.eager_threshold import (
    L1_BALL,
    L2_BALL,
    LARGEST,
    LARGEST_PULL,
    LEAST_PEAK,
    Fit,
    fit,
    peak_of,
    total,
)

INSIDE = 1 - 2**-18  # the ball is this much smaller, which is more than a sum can err


def signs(rows: Rows, noise_index: Tensor) -> Tensor:
    return torch.where(rows.noise().gather(1, noise_index) < 0, -1.0, 1.0)


def with_unit_peak(s: Tensor) -> Tensor:
    return s * peak_of(s).clamp(min=LEAST_PEAK).reciprocal()


class BallMoves(ProjectedMoves):
    always_remembers = measures_support = True
    ball: Fit
    power: int  # a pixel's mass, its term in the norm's sum, is |change| to this power
    lobe_decay: int  # Square's lobes fall off as the distance to this power
    tiles_length: int  # of Square's start before the projection, in units of eps

    @abstractmethod
    def noise(self, rows: Rows, size: Tensor) -> Tensor:
        """A random change."""

    @abstractmethod
    def start_noise(self, rows: Rows) -> Tensor:
        """The noise's size in a random start."""

    @abstractmethod
    def unit_move(self, rows: Rows, x: Tensor, s: Tensor) -> Tensor:
        """The move of size 1 along the direction s."""

    @abstractmethod
    def window_boost(self, channel: Tensor) -> Tensor | int:
        """The factor by which Square's window overspends the budget, before the projection."""

    def mass(self, x: Tensor) -> Tensor:
        return x.abs() ** self.power

    def length_of(self, mass: Tensor) -> Tensor:
        return mass.pow(1 / self.power).float().clamp(min=1e-12)

    def norm_of(self, x: Tensor) -> Tensor:
        return self.length_of(total(self.mass(x)))

    def project_change(self, rows: Rows, change: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        sizes = fit(self.ball, change, rows.room(clean, change), self.mass(INSIDE * radius))
        low, high = rows.feasible(sizes, clean)
        return rows.clip(torch.where(change > 0, high, low))

    def project(self, rows: Rows, points: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        return self.project_change(rows, points - clean, clean, radius)

    def step_along(self, rows: Rows, x: Tensor, clean: Tensor, s: Tensor, radius: Tensor) -> Tensor:
        move = self.unit_move(rows, x, s.clamp(-LARGEST_PULL, LARGEST_PULL))
        return self.project_change(rows, x - clean + rows.field("size") * move, clean, radius)

    def add_noise(self, rows: Rows, x: Tensor, clean: Tensor, radius: Tensor) -> Tensor:
        change = x - clean + self.noise(rows, rows.field("noise"))
        return self.project_change(rows, change, clean, radius)

    def start(self, rows: Rows, move: Move) -> Tensor:
        clean = rows.read(Plane.CLEAN)
        if move in (Move.CLEAN, Move.CENTRE):
            return clean
        if move == Move.SHELF:
            change = rows.read(rows.shelf("origin")) - clean
        elif move == Move.STRIPES:
            change = self.tiles(rows)
        else:
            change = self.noise(rows, self.start_noise(rows))
        return self.project_change(rows, change, clean, rows.field("eps"))

    def lobes(self, rows: Rows, y: Tensor, x: Tensor, height: Tensor, width: Tensor) -> Tensor:
        """Square's pattern in a window: two lobes of opposite sign, each peaked in its middle."""

        def falloff(ring: Tensor) -> Tensor:
            return (ring + 0.6) ** -self.lobe_decay

        turned = rows.field("flags") & int(Flag.TURN) != 0
        y, x = x.where(turned, y), y.where(turned, x)
        height, width = width.where(turned, height), height.where(turned, width)
        is_upper = y < height // 2
        high, down = (height + ~is_upper) // 2, y - height // 2 * ~is_upper
        ring = (down - high // 2).abs().maximum((x - width // 2).abs())
        value = falloff(ring) - falloff(high.maximum(width) // 2 + 1)
        return value.where(is_upper, -value)

    def tiles(self, rows: Rows) -> Tensor:
        """Square's start: a grid of the pattern, each tile with a random sign."""
        channel, y, x = coordinates(rows)
        height, width = rows.field("height"), rows.field("width")
        side = (height.maximum(width) // 5).clamp(min=1)
        corner = (channel * height + y - y % side) * width + x - x % side
        pattern = self.lobes(rows, y % side, x % side, side, side) * signs(rows, corner)
        return pattern * (rows.field("eps") * self.tiles_length / self.norm_of(pattern))

    def propose_square(self, rows: Rows) -> Tensor:
        """Empties a second window, and spends all the free budget on the first."""
        (channel, y, x), eps = coordinates(rows), rows.field("eps")
        top, left = rows.field("top"), rows.field("left")
        height, width = rows.field("bottom") - top, rows.field("right") - left

        def window(top: Tensor, left: Tensor) -> Tensor:
            return (top <= y) & (y < top + height) & (left <= x) & (x < left + width)

        inside, clean = window(top, left), rows.read(Plane.CLEAN)
        change = rows.read(Plane.POINT) - clean
        pattern = self.lobes(rows, y - top, x - left, height, width) * signs(rows, channel) * inside
        mixed = pattern / self.norm_of(pattern) + change * inside / self.norm_of(change * inside)
        rest = change * ~(inside | window(rows.field("emptied_top"), rows.field("emptied_left")))
        spare = self.length_of((self.mass(eps) - total(self.mass(rest))).clamp(min=0))
        scale = spare * self.window_boost(channel) / self.norm_of(mixed)
        return self.project_change(rows, rest + mixed * scale, clean, eps)


class L2Moves(BallMoves):
    ball, power, lobe_decay, tiles_length = L2_BALL, 2, 1, 1

    def noise(self, rows: Rows, size: Tensor) -> Tensor:
        """Of about this length."""
        uniform = rows.noise()
        return size * float((3 / uniform.shape[1]) ** 0.5) * uniform

    def start_noise(self, rows: Rows) -> Tensor:
        return rows.field("eps")

    def unit_move(self, rows: Rows, x: Tensor, s: Tensor) -> Tensor:
        move = with_unit_peak(s)
        return move / self.norm_of(move)

    def window_boost(self, channel: Tensor) -> int:
        return 1


class L1Moves(BallMoves):
    ball, power, lobe_decay, tiles_length = L1_BALL, 1, 3, 4

    def noise(self, rows: Rows, size: Tensor) -> Tensor:
        """A few pixels get up to this much, and most next to nothing."""
        uniform = rows.noise()
        cube = uniform * uniform * uniform
        return size * (cube * cube * cube)

    def start_noise(self, rows: Rows) -> Tensor:
        return 3 * (rows.field("high") - rows.field("low"))

    def unit_move(self, rows: Rows, x: Tensor, s: Tensor) -> Tensor:
        """The steepest pixel moves by 1. In a sparse step, `support` pixels share that."""
        move = with_unit_peak(s)
        for part, at in rows.having(Flag.SPARSE):
            own = ((x[at] != part.read(Plane.CLEAN)).sum(1, keepdim=True) / 1.5).ceil().clamp(min=1)
            count = own.where(part.field("support") == 0, part.field("support"))
            chosen = fit(LARGEST, s[at], torch.ones_like(s[at]), count)
            move[at] = chosen.copysign(s[at]) / self.norm_of(chosen)
        return move

    def window_boost(self, channel: Tensor) -> Tensor:
        """The number of channels, so that the projection makes the window sparser."""
        return channel[:, -1:] + 1

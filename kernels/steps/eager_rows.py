"""What the eager moves share. Commands are grouped on the host, so that each operation runs only
on the rows that need it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Flag, Plane
from robfast.kernels.table import Commands, upload

NUDGE = 2**-24 * (1 + 2**-23)  # x + |x|·NUDGE rounds to the next float32 after x
LOW, HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
Words = NDArray[np.uint64]  # each holds 32 bits


def philox(seed: int, a: Words, b: Words, c: Words, d: Words) -> tuple[Words, Words, Words, Words]:
    """Philox4x32-10, in NumPy because torch has no unsigned 64-bit multiply."""
    key_low, key_high = np.uint64(seed) & LOW, np.uint64(seed) >> HALF
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (second >> HALF) ^ b ^ key_low, (first >> HALF) ^ d ^ key_high
        b, d = second & LOW, first & LOW
        key_low, key_high = (
            (key_low + np.uint64(0x9E3779B9)) & LOW,
            (key_high + np.uint64(0xBB67AE85)) & LOW,
        )
    return a, b, c, d


def uniform_noise(seed: int, commands: Commands, length: int) -> NDArray[np.float32]:
    """A row of uniform noise in [−1, 1) for each command."""
    groups = np.arange((length + 3) // 4, dtype=np.uint64)
    counters = (commands[name].astype(np.uint32)[:, None] for name in ("step", "run", "sample"))
    words = philox(seed, groups, *(counter.astype(np.uint64) for counter in counters))
    bits = np.stack(words, axis=2).reshape(len(commands), -1)[:, :length] >> 8
    return bits.astype(np.float32) * np.float32(2**-23) - np.float32(1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


@dataclass
class Rows:
    """Some commands, and their rows of the state."""

    state: Tensor
    commands: Commands
    seed: int

    def groups(self, mask: NDArray[np.bool_]) -> list[tuple[Rows, Tensor | slice]]:
        """The rows under the mask, and their places among these rows; nothing if there are none."""
        if not mask.any():
            return []
        places = slice(None) if mask.all() else self.upload(np.flatnonzero(mask))
        return [(Rows(self.state, self.commands[mask], self.seed), places)]

    def having(self, flag: Flag) -> list[tuple[Rows, Tensor | slice]]:
        return self.groups(self.commands["flags"] & int(flag) != 0)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.state.device)

    def field(self, name: str) -> Tensor:
        return self.upload(self.commands[name].copy())[:, None]

    def index(self, plane: int | NDArray[np.int64]) -> Tensor:
        """A plane from SHELF on stands for a shelf."""
        slots, shelf = np.int64(self.state.shape[1]), np.maximum(plane - np.int64(Plane.SHELF), 0)
        of_sample = (plane == Plane.CLEAN) | (plane >= Plane.SHELF)
        place = np.where(of_sample, self.commands["seat"], self.commands["slot"])
        sample_slots = np.where(self.commands["seats"], self.commands["seats"], slots)
        return self.upload(slots * (plane - shelf) + sample_slots * shelf + place)

    def shelf(self, field: str) -> NDArray[np.int64]:
        return np.asarray(self.commands[field] + int(Plane.SHELF), np.int64)

    def read(self, plane: int | NDArray[np.int64]) -> Tensor:
        return self.state.flatten(0, 1).index_select(0, self.index(plane))

    def write(self, plane: int | NDArray[np.int64], values: Tensor) -> None:
        self.state.flatten(0, 1).index_copy_(0, self.index(plane), values)

    def judged(self) -> Tensor:
        """The point that the model last saw."""
        from_probe = self.commands["flags"] & int(Flag.FROM_PROBE)
        return self.read(np.where(from_probe, Plane.PROBE, Plane.POINT))

    def noise(self) -> Tensor:
        return self.upload(uniform_noise(self.seed, self.commands, self.state.shape[2]))

    def feasible(self, radius: Tensor, clean: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The ball's part of the pixel range, with its ends rounded towards the clean image."""
        clean = self.read(Plane.CLEAN) if clean is None else clean
        low, high = clean - radius, clean + radius
        # Of each pair of tests one is exact, whichever of pixel and radius is larger.
        low += ((clean - low > radius) | (low + radius < clean)) * low.abs().mul_(NUDGE)
        high -= ((high - clean > radius) | (high - radius > clean)) * high.abs().mul_(NUDGE)
        return low.clamp_(min=self.field("low")), high.clamp_(max=self.field("high"))

    def room(self, x: Tensor, way: Tensor) -> Tensor:
        """How far each pixel can go that way within the pixel range."""
        return torch.where(way > 0, self.field("high") - x, x - self.field("low"))

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(self.field("low"), self.field("high"))


def coordinates(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Each element's channel, y and x."""
    at = torch.arange(rows.state.shape[2], device=rows.state.device)
    height, width = rows.field("height"), rows.field("width")
    return at // (height * width), at // width % height, at % width

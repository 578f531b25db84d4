"""The slots' tensors, and the step kernel that moves them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.kernels import Plane, dispatch, new_state
from robfast.kernels.table import COMMAND, upload

SHELVES_PER_ROW = 32  # an attack with more gets fewer seats


class PoolSize(NamedTuple):
    slots: int  # one for each run under way
    seats: int  # one for each sample under way
    shelves: int  # that each seat has


def pool_size(rows: int, shelves: int, samples: int) -> PoolSize:
    """To keep so many `rows` busy. Memory follows the rows plus the shelves, not their product."""
    slots = max(min(samples * shelves, rows), shelves)
    return PoolSize(slots, min(max(SHELVES_PER_ROW * rows // shelves, 1), slots, samples), shelves)


class Pool:
    def __init__(
        self, size: PoolSize, shape: torch.Size, device: torch.device, backend: str, seed: int
    ) -> None:
        planes = -(-size.seats * size.shelves // size.slots)
        self.state = new_state(size.slots, shape.numel(), planes, device)
        self.images = self.state.view(-1, *shape)
        self.size, self.device = size, device
        self.no_gradient = self.state[0, :0]
        self.kernel = dispatch.load(backend)
        self.seed = seed

    def load(self, seats: list[int], images: Tensor) -> None:
        places = upload(np.array(seats, np.int64), self.device)
        self.state[Plane.CLEAN].index_copy_(0, places, upload(images.flatten(1), self.device))

    def gather(self, rows: Tensor) -> Tensor:
        """A new batch of images. A seat's clean image is in the row of its own number."""
        return self.images.index_select(0, rows)

    def shelved(self, seat: int, shelf: int) -> Tensor:
        return self.images[Plane.SHELF * self.size.slots + shelf * self.size.seats + seat]

    def step(self, words: NDArray[np.int32], gradient: Tensor | None = None) -> Tensor:
        rows = self.no_gradient if gradient is None else gradient.flatten(1).contiguous()
        return self.kernel(self.state, rows, words.view(COMMAND)[:, 0], self.seed)

"""The slots' tensors, and the step kernel that moves them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.kernels import Plane, dispatch, new_state
from robfast.kernels.table import COMMAND, upload


class Pool:
    def __init__(
        self,
        slots: int,
        shape: torch.Size,
        shelves: int,
        device: torch.device,
        backend: str,
        seed: int,
    ) -> None:
        self.state = new_state(slots, shape.numel(), shelves, device)
        self.images = self.state.view(-1, *shape)
        self.device = device
        self.no_gradient = self.state[0, :0]
        self.kernel = dispatch.load(backend)
        self.seed = seed

    def load(self, seats: list[int], images: Tensor) -> None:
        places = upload(np.array(seats, np.int64), self.device)
        self.state[Plane.CLEAN].index_copy_(0, places, upload(images.flatten(1), self.device))

    def gather(self, rows: Tensor) -> Tensor:
        """A new batch of images. A seat's clean image is in the row of its own number."""
        return self.images.index_select(0, rows)

    def step(self, words: NDArray[np.int32], gradient: Tensor | None = None) -> Tensor:
        rows = self.no_gradient if gradient is None else gradient.flatten(1).contiguous()
        return self.kernel(self.state, rows, words.view(COMMAND)[:, 0], self.seed)

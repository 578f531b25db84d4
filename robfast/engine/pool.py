"""The device's memory for the samples and runs under way, and the step that moves it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.engine.ball import ball_of
from robfast.engine.job import Job
from robfast.kernels import Plane
from robfast.kernels.table import COMMAND, uninitialised_state, upload

FAR = 1e30  # beyond any pixel range
SHELVES_PER_ROW = 32  # an attack with more gets fewer sample slots


class PoolSize(NamedTuple):
    run_slots: int
    sample_slots: int
    shelves: int  # places for best points, in each sample slot


def pool_size(rows: int, shelves: int, samples: int) -> PoolSize:
    """To keep so many `rows` busy. Memory follows the rows plus the shelves, not their product."""
    run_slots = max(min(samples * shelves, rows), shelves)
    affordable_samples = max(SHELVES_PER_ROW * rows // shelves, 1)
    sample_slots = min(affordable_samples, run_slots, samples)
    return PoolSize(run_slots, sample_slots, shelves)


class Pool:
    """`state` is [plane, run slot, element]. `points` is the same memory, as a row for each image.
    The shelves fill the last planes."""

    def __init__(
        self, job: Job, size: PoolSize, shape: torch.Size, device: torch.device, backend: str
    ) -> None:
        shelf_planes = math.ceil(size.sample_slots * size.shelves / size.run_slots)
        self.state = uninitialised_state(size.run_slots, shape.numel(), shelf_planes, device)
        self.points = self.state.view(-1, *shape)
        self.ball = ball_of(job.threat, size.sample_slots, shape, device, backend)
        self.size = size
        self.device = device
        self.seed = job.seed
        self.first_shelf_row = Plane.SHELF * size.run_slots
        self.no_gradient = self.state[0, :0]

    def load(self, slots: list[int], images: Tensor) -> None:
        places = upload(np.array(slots, np.int64), self.device)
        centres = self.ball.load(places, upload(images, self.device))
        self.state[Plane.CLEAN].index_copy_(0, places, centres.flatten(1))

    def images(self, slots: Tensor, rows: Tensor) -> Tensor:
        """A new batch, from these rows of the state, which belong to these sample slots."""
        return self.ball.images(slots, self.points.index_select(0, rows))

    def clean_images(self, slots: Tensor) -> Tensor:
        return self.ball.clean_images(slots, self.points.index_select(0, slots))

    def copy(self, slot: int, shelf: int | None) -> Tensor:
        """The image on a shelf, or else the clean one."""
        row = (
            slot if shelf is None else self.first_shelf_row + shelf * self.size.sample_slots + slot
        )
        slots, rows = upload(np.array([[slot], [row]], np.int64), self.device)
        return self.images(slots, rows)[0]

    def shelve_corners(self, places: NDArray[np.int64], signs: NDArray[np.int8]) -> None:
        """Points beyond the range, which a run's start clips to its ball. A place is a sample slot
        and a shelf."""
        slots, shelves = places.T
        rows = self.first_shelf_row + shelves * self.size.sample_slots + slots
        points = FAR * upload(signs, self.device).float().view(-1, *self.points.shape[1:])
        self.points.index_copy_(0, upload(rows, self.device), points)

    def step(self, words: NDArray[np.int32], gradient: Tensor | None = None) -> Tensor:
        rows = self.no_gradient if gradient is None else gradient.flatten(1).contiguous()
        return self.ball.step(self.state, rows, words.view(COMMAND)[:, 0], self.seed)

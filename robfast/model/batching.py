"""The batch size: chosen for the model and the device, and halved when memory runs out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet

import torch
from torch import nn

from robfast.core.errors import RobfastError
from robfast.core.verdict import Model

T = TypeVar("T")

CPU_CACHE = 2**22  # bytes of activations per thread that a batch may take and still be fast
CPU_MEMORY = 2**31  # that it may take at all
FIRST_OUTPUTS = 2**28  # bytes that the outputs of the clean pass's batch may take
FEWEST_ROWS = 32  # below this, each operation's fixed cost outweighs the cache
CPU_SIZE = 256  # the largest batch on a CPU
GPU_SIZE = 1024  # and on a GPU
GPU_SHARE = 1 / 3  # of free memory: CUDA graphs take as much again
ROWS_PER_SAMPLE = 2  # that a job keeps busy for long
POOL_IMAGES = 3 * 24  # that the pool holds per row of a batch
HIDDEN_LAYER_IMAGES = 100  # that the layers are taken to put out, where they cannot be measured
FLOAT_BYTES = 4
NO_MEMORY = "out of memory even for one image; free some, or change device"
# What the CPU's allocator, CUDA, cuBLAS and cuDNN say, in a plain RuntimeError.
SIGNS = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return not isinstance(error, RobfastError) and any(sign in str(error) for sign in SIGNS)


class Holder(Protocol):
    def shrink(self, rows: int) -> None:
        """Frees what it keeps for larger batches."""


class Workload(NamedTuple):
    length: int  # an image's number of elements
    layer_bytes: int  # that the model's layers put out for one image
    samples: int


@dataclass
class BatchSize:
    rows: int
    is_provisional: bool = False  # not the caller's, and not yet fitted to the model
    workload: Workload | None = None  # kept for as long as the size may widen
    holders: WeakSet[Holder] = field(default_factory=WeakSet)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "holders"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, holders=WeakSet())

    def fit(self, length: int, layer_bytes: int, samples: int, device: torch.device) -> None:
        """Once the clean pass has shown the size of the model's layers."""
        if self.is_provisional:
            self.is_provisional = False
            self.workload = Workload(length, layer_bytes, samples)
            self.rows = best_batch_size(length, layer_bytes, device, samples)

    def hold(self, output_bytes: int) -> None:
        """The first size goes by the images, and a sample's outputs may be far larger."""
        if self.is_provisional:
            self.rows = min(self.rows, max(FIRST_OUTPUTS // output_bytes, 1))

    def widen(self, device: torch.device) -> None:
        """For reduced precision, unless the size is the caller's, or memory has run out."""
        if self.workload and device.type == "cuda":
            length, layer_bytes, samples = self.workload
            self.workload = None
            self.rows = max(best_batch_size(length, layer_bytes // 2, device, samples), self.rows)

    def fitting(self, work: Callable[[int], T], most: int | None = None) -> T:
        """Does work of up to `most` rows, and of half as many until memory lasts. A failure halves
        the size only once, however small its batch: the shortage may pass."""
        rows = self.rows
        while True:
            try:
                return work(rows)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.rows == 1:
                    raise RobfastError(NO_MEMORY) from error
            failed_rows = min(rows, most) if most else rows
            rows = max(failed_rows // 2, 1)
            self.rows //= 2
            self.workload = None
            for holder in self.holders:
                holder.shrink(self.rows)


def first_batch_size(length: int) -> int:
    """For the clean pass, before anything is known of the model."""
    return min(max(2**21 // length, 1), 64)


@contextmanager
def layer_sizes(model: Model | None) -> Iterator[list[int]]:
    """Collects the bytes that the model's layers put out."""
    sizes: list[int] = []

    def note_size(_module: nn.Module, _inputs: object, output: object) -> None:
        sizes.append(getattr(output, "nbytes", 0))

    modules = model.modules() if isinstance(model, nn.Module) else ()
    layers = [module for module in modules if not module._modules]
    hooks = [
        layer.register_forward_hook(note_size)
        for layer in layers
        if not isinstance(layer, torch.jit.ScriptModule)  # it takes no hooks
    ]
    try:
        yield sizes
    finally:
        for hook in hooks:
            hook.remove()


def best_batch_size(
    length: int, layer_bytes: int, device: torch.device, samples: int = GPU_SIZE
) -> int:
    """A power of two. `layer_bytes` is per image, and 0 for a model whose layers are hidden."""
    image_bytes = FLOAT_BYTES * length
    layer_bytes = layer_bytes or HIDDEN_LAYER_IMAGES * image_bytes
    row_bytes = layer_bytes + POOL_IMAGES * image_bytes
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        rows_in_memory = int(GPU_SHARE * free_bytes) // row_bytes
        busy_rows = max(ROWS_PER_SAMPLE * samples, FEWEST_ROWS)
        rows = min(busy_rows, GPU_SIZE, rows_in_memory)
    else:
        threads = torch.get_num_threads()
        rows_in_cache = threads * CPU_CACHE // layer_bytes
        fastest_rows = max(rows_in_cache, FEWEST_ROWS, threads)
        rows = min(fastest_rows, CPU_SIZE, CPU_MEMORY // row_bytes)
    return power_of_two_up_to(max(rows, 1))


def power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)

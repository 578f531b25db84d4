"""The batch size: chosen for the model and the device, and halved when memory runs out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar
from weakref import WeakSet

import torch
from torch import nn

from robfast.core.errors import RobfastError
from robfast.core.verdict import Model

T = TypeVar("T")

CPU_CACHE = 2**22  # bytes of activations per thread that a batch may take and still be fast
CPU_MEMORY = 2**31  # that it may take at all
FIRST_OUTPUTS = 2**28  # bytes that the outputs of the clean pass's batch may take
CPU_SIZES = 32, 256  # below the first, each operation's fixed cost outweighs the cache
GPU_SIZE, GPU_SHARE = 1024, 1 / 3  # of free memory: CUDA graphs take as much again
ROWS_PER_SAMPLE = 2  # that a job keeps busy for long
POOL_IMAGES = 3 * 24  # that the pool holds per row of a batch
NO_MEMORY = "out of memory even for one image; free some, or change device"
# What the CPU's allocator, CUDA, cuBLAS and cuDNN say, in a plain RuntimeError.
SIGNS = "can't allocate memory", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED"


def is_out_of_memory(error: BaseException) -> bool:
    has_sign = any(sign in str(error) for sign in SIGNS) and not isinstance(error, RobfastError)
    return has_sign or isinstance(error, MemoryError | torch.OutOfMemoryError)


class Holder(Protocol):
    def shrink(self, rows: int) -> None:
        """Frees what it keeps for larger batches."""


@dataclass
class BatchSize:
    rows: int
    is_provisional: bool = False
    needs: tuple[int, int, int] | None = None  # what `fit` was given
    holders: WeakSet[Holder] = field(default_factory=WeakSet)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "holders"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, holders=WeakSet())

    def fit(self, length: int, layer_bytes: int, samples: int, device: torch.device) -> None:
        """Once the clean pass has shown the size of the model's layers."""
        if self.is_provisional:
            self.needs, self.is_provisional = (length, layer_bytes, samples), False
            self.rows = best_batch_size(length, layer_bytes, device, samples)

    def hold(self, output_bytes: int) -> None:
        """The first size goes by the images, and a sample's outputs may be far larger."""
        if self.is_provisional:
            self.rows = min(self.rows, max(FIRST_OUTPUTS // output_bytes, 1))

    def widen(self, device: torch.device) -> None:
        """For reduced precision, unless the size is the caller's, or memory has run out."""
        if self.needs and device.type == "cuda":
            (length, layer_bytes, samples), self.needs = self.needs, None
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
            rows = max(min(rows, most or rows) // 2, 1)
            self.rows, self.needs = self.rows // 2, None
            for holder in self.holders:
                holder.shrink(self.rows)


def first_batch_size(length: int) -> int:
    """For the clean pass, before anything is known of the model."""
    return min(max(2**21 // length, 1), 64)


@contextmanager
def layer_sizes(model: Model | None) -> Iterator[list[int]]:
    """Collects the bytes that the model's layers put out."""
    sizes: list[int] = []
    modules = model.modules() if isinstance(model, nn.Module) else ()
    hooks = [
        module.register_forward_hook(lambda _, __, out: sizes.append(getattr(out, "nbytes", 0)))
        for module in modules
        if not (module._modules or isinstance(module, torch.jit.ScriptModule))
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
    layer_bytes = layer_bytes or 100 * 4 * length
    memory = layer_bytes + POOL_IMAGES * 4 * length
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
        rows = min(int(GPU_SHARE * free) // memory, GPU_SIZE, max(ROWS_PER_SAMPLE * samples, 32))
    else:
        (fewest, most), threads = CPU_SIZES, torch.get_num_threads()
        cached = threads * CPU_CACHE // layer_bytes
        rows = min(max(cached, fewest, threads), most, CPU_MEMORY // memory)
    return 1 << (max(rows, 1).bit_length() - 1)

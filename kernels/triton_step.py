"""Launches the Triton kernel."""

import torch
import triton
from torch import Tensor

from robfast._core import Stat
from robfast.kernels.table import Commands, as_words, upload
from robfast.kernels.triton_kernel import SUMS, step_kernel

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
BLOCK = 1024  # four floats a thread: one 16-byte load
LONGEST_CHUNK = 8 * BLOCK


def geometry(length: int) -> dict[str, int]:
    """Long rows are split, so that a few fill the device and their sums stay in its cache.

    The split depends on the length alone, so a row's sums are the same in any batch.
    """
    chunks = triton.next_power_of_2(triton.cdiv(length, LONGEST_CHUNK))
    chunk = triton.cdiv(length, chunks * BLOCK) * BLOCK
    return {"LENGTH": length, "CHUNK": chunk, "CHUNKS": chunks, "BLOCK": BLOCK}


def step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    _, slots, length = state.shape
    sizes = geometry(length)
    count, chunks = len(commands), sizes["CHUNKS"]
    table = upload(as_words(commands), state.device)
    partials = state.new_empty(count, SUMS.value, chunks)
    stats = state.new_empty(count, chunks, len(Stat))
    # Triton launches on the current device, whatever device the tensors are on.
    with torch.cuda.device(state.device if state.is_cuda else -1):
        for sums_only in (True, False) if chunks > 1 else (False,):
            arguments = (state, gradient, table, partials, stats, seed, slots)
            step_kernel[count, chunks](*arguments, **sizes, SUMS_ONLY=sums_only, **OPTIONS)
    return stats.sum(1) if chunks > 1 else stats[:, 0]

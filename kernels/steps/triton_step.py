"""Launches the Triton kernels."""

import numpy as np
import torch
import triton
from torch import Tensor

from robfast._core import Flag, Move, Norm
from robfast.core.errors import InputError
from robfast.kernels.steps.triton_ball import ball_kernel
from robfast.kernels.steps.triton_boundary import boundary_kernel
from robfast.kernels.steps.triton_kernel import SUMS, step_kernel
from robfast.kernels.steps.triton_threshold import SCRATCH_ROWS
from robfast.kernels.table import COLUMNS, Commands, as_words, takes_thresholds, upload

OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# Left to itself, ptxas spills for sm_80 to keep a threshold's search within 128 registers.
THRESHOLD_OPTIONS = OPTIONS | {"maxnreg": 192}
BLOCK = 1024  # four floats a thread: one 16-byte load
LONGEST_CHUNK = 8 * BLOCK
FAR = 1e30
NORMS = (Norm.LINF, Norm.L2, Norm.L1)  # those that the kernels implement


def geometry(length: int) -> dict[str, int]:
    """Long rows are split, so that a few fill the device and their sums stay in its cache.

    The split depends on the length alone, so a row's sums are the same in any batch.
    """
    chunks = triton.next_power_of_2(triton.cdiv(length, LONGEST_CHUNK))
    chunk = triton.cdiv(length, chunks * BLOCK) * BLOCK
    return {"LENGTH": length, "CHUNK": chunk, "CHUNKS": chunks, "BLOCK": BLOCK}


def sweep(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    _, slots, length = state.shape
    sizes = geometry(length)
    count, chunks = len(commands), sizes["CHUNKS"]
    table = upload(as_words(commands), state.device)
    partials = state.new_empty(count, SUMS.value, chunks)
    stats = state.new_empty(count, chunks, COLUMNS)
    # Triton launches on the current device, whatever device the tensors are on.
    with torch.cuda.device(state.device if state.is_cuda else -1):
        for sums_only in (True, False) if chunks > 1 else (False,):
            arguments = (state, gradient, table, partials, stats, seed, slots)
            step_kernel[count, chunks](*arguments, **sizes, SUMS_ONLY=sums_only, **OPTIONS)
    return stats.sum(1) if chunks > 1 else stats[:, 0]


def without_moves(commands: Commands) -> Commands:
    """The part of each command that is the same in every norm: KEEP, SAVE and the direction."""
    still = commands.copy()
    still["move"] = np.where(still["move"] == Move.ASCEND, Move.ASCEND, Move.STAY)
    still["flags"] = still["flags"] & ~int(Flag.TRAIL | Flag.PROBE | Flag.SLOPE) | Flag.REMEMBER
    still["size"] = still["inertia"] = still["noise"] = 0
    still["radius"], still["low"], still["high"] = FAR, -FAR, FAR
    return still


def step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    if not (by_row := takes_thresholds(commands)).any():
        return sweep(state, gradient, commands, seed)
    if not np.isin(commands["norm"], NORMS).all():
        raise InputError("the Triton step has no such norm; use Linf, L2 or L1")
    stats = sweep(state, gradient, np.where(by_row, without_moves(commands), commands), seed)
    (_, slots, length), is_fab = state.shape, commands["move"] >= Move.LINEARISE
    scratch = state.new_empty(len(commands), SCRATCH_ROWS.value, length)
    arguments = (state, gradient, upload(as_words(commands), state.device), scratch, stats)
    with torch.cuda.device(state.device if state.is_cuda else -1):
        for kernel, rows in ((ball_kernel, by_row & ~is_fab), (boundary_kernel, is_fab)):
            if rows.any():
                kernel[len(commands),](*arguments, seed, slots, LENGTH=length, **THRESHOLD_OPTIONS)
    return stats

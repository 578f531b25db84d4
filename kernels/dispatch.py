"""Chooses a back end, and checks a step's arguments before any kernel trusts them."""

import os
import warnings
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from robfast import _core
from robfast._core import Stat, check_commands
from robfast.core.errors import InputError, RobfastWarning, first_line
from robfast.kernels.steps import eager_step
from robfast.kernels.steps.comparison import COMMANDS, Backend, compare
from robfast.kernels.steps.eager_moves import Geometry, ThreatMoves
from robfast.kernels.table import COLUMNS, COMMAND, Commands, as_words, takes_thresholds

LONGEST_TRIAL = 2**18  # longer rows are tried a few at a time, which bounds the memory


def available_backends(device: torch.device | str = "cpu") -> list[str]:
    """The back ends that can run on the device, the default first."""
    kind, has_triton = torch.device(device).type, find_spec("triton") is not None
    if kind == "cpu":
        interpreted = has_triton and os.environ.get("TRITON_INTERPRET") == "1"
        return ["cpp", "triton", "eager"] if interpreted else ["cpp", "eager"]
    return ["triton", "eager"] if kind == "cuda" and has_triton else ["eager"]


def cpp_step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    """csrc/step/, on torch's CPU threads."""
    stats = np.empty((len(commands), COLUMNS), np.float32)
    threads = torch.get_num_threads()
    _core.step(state.numpy(), gradient.numpy(), as_words(commands), seed, threads, stats)
    return torch.from_numpy(stats)


def load(name: str) -> Backend:
    if name == "cpp":
        return cpp_step
    backend: Backend = import_module(f"robfast.kernels.steps.{name}_step").step
    return backend


def for_threat(threat: Geometry, shape: Sequence[int]) -> Backend:
    """The eager step for a threat with no fused kernel, on images of this shape. Give its commands
    the norm LINF: their sizes and radii are then plain lengths in the threat's own distance."""
    return partial(eager_step.step, moves=ThreatMoves(threat, shape))


def checked(name: str, device: torch.device, length: int, thresholds: bool = False) -> str:
    """The name, or "eager" if that back end fails a trial: a faulty step overstates robustness."""
    try:
        at_once = max(COMMANDS * LONGEST_TRIAL // length, 1)
        mismatch = compare(load(name), device, length, thresholds=thresholds, at_once=at_once)
        fault = None if mismatch.passed else f"differs from eager PyTorch: {mismatch}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver can fail in any way
        fault = f"failed: {first_line(error)}"
    if fault is None:
        return name
    warnings.warn(f"On {device} the {name} step {fault}. Using eager.", RobfastWarning, 2)
    return "eager"


@cache
def resolve(name: str | None, device: torch.device, length: int, thresholds: bool = False) -> str:
    """The back end to use. Triton compiles a kernel per row length, so each gets its trial. The
    kernels that search for `thresholds` are compiled and tried only for a job that needs them."""
    names = available_backends(device)
    name = name or names[0]
    if name not in names:
        raise InputError(f"backend {name!r} cannot run on {device}; use {' or '.join(names)}")
    for part in range(1 + thresholds):
        if name != "eager" and device.type != "cpu":
            name = checked(name, device, length, bool(part))
    return name


def step(
    state: Tensor,
    gradient: Tensor | None,
    commands: Commands,
    *,
    seed: int = 0,
    backend: str | None = None,
) -> Tensor:
    """Apply each command to its run slot of `state`, in place, and return a row of `Stat` for each.

    `gradient` has a row per ascending command, of any shape and layout, or is None if none ascends.
    """
    if state.ndim != 3 or state.dtype != torch.float32 or not state.is_contiguous():
        raise InputError("the state must be contiguous float32 of three axes; use new_state")
    planes, slots, length = state.shape
    if gradient is None:
        gradient = state[0, :0]
    if gradient.shape[1:].numel() != length or gradient.device != state.device:
        raise InputError(f"the gradient must have rows of {length} elements, on {state.device}")
    if getattr(commands, "dtype", None) != COMMAND or commands.ndim != 1:
        raise InputError("the commands must come from new_commands")
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be from 0 to 2**63 - 1, not {seed}")
    try:
        check_commands(as_words(commands), planes, slots, length, len(gradient))
    except ValueError as error:
        raise InputError(str(error)) from None
    run = load(resolve(backend, state.device, length, bool(takes_thresholds(commands).any())))
    if len(commands) == 0:
        return state.new_zeros(0, len(Stat))
    rows = gradient.detach().reshape(len(gradient), length).float().contiguous()
    return run(state, rows, commands, seed)[:, : len(Stat)]

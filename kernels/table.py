"""The step's two data structures, in the layout that csrc/command.h defines."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from robfast._core import COMMAND_FIELDS, Measure, Move, Norm, Plane, Stat

COMMAND = np.dtype(COMMAND_FIELDS)
COLUMNS = len(Stat) + len(Measure)  # of what a back end returns
Commands: TypeAlias = NDArray[Any]  # one COMMAND each


def column(measure: Measure) -> int:
    return len(Stat) + measure


def takes_thresholds(commands: Commands) -> NDArray[np.bool_]:
    """Whether each needs a search along its row: all in L2 and L1 do, and FAB's."""
    return np.asarray((commands["norm"] != Norm.LINF) | (commands["move"] >= Move.LINEARISE))


def uninitialised_state(
    slots: int, length: int, shelves: int, device: torch.device | str
) -> Tensor:
    """For callers that write each plane before it is read. Unused planes cost nothing on a CPU."""
    return torch.empty(Plane.SHELF + shelves, slots, length, dtype=torch.float32, device=device)


def new_state(
    slots: int, length: int, shelves: int = 1, device: torch.device | str = "cpu"
) -> Tensor:
    """Zeros, with the axes [plane, run slot, element]."""
    return uninitialised_state(slots, length, shelves, device).zero_()


def float32_at_most(values: ArrayLike) -> NDArray[np.float32]:
    exact = np.asarray(values, np.float64)
    rounded = exact.astype(np.float32)
    return np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)


def new_commands(count: int, **fields: ArrayLike) -> Commands:
    """A value or an array per field. The run slot (`slot`), the sample slot (`seat`) and the
    gradient's `row` count from 0 by default. Limits are rounded inward to float32."""
    defaults: dict[str, ArrayLike] = {
        "slot": np.arange(count),
        "seat": fields.get("slot", np.arange(count)),
        "row": np.arange(count),
        "radius": fields.get("eps", 0.0),
        "height": 1,
        "width": 1,
        "high": 1.0,
        "beta_scale": 1.0,
        "beta_floor": -math.inf,
    }
    commands = np.zeros(count, COMMAND)
    for name, value in (defaults | fields).items():
        if name in ("eps", "radius", "shrink", "high"):
            commands[name] = float32_at_most(value)
        elif name == "low":
            commands[name] = 0 - float32_at_most(np.negative(value))
        else:
            commands[name] = value
    return commands


def as_words(commands: Commands) -> NDArray[np.int32]:
    return np.ascontiguousarray(commands).view(np.int32).reshape(-1, len(COMMAND_FIELDS))


def upload(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it: only a pinned source makes the copy queue."""
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

"""Checks of the settings."""

import inspect
import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robfast.core.errors import InputError, first_line

T = TypeVar("T")
MOST_STEPS = 1_000_000  # a plan lists every step
Numbers: TypeAlias = Tensor | ArrayLike | None  # or text, with commas or spaces between them


class Normalisation(NamedTuple):
    """The model takes (pixels − mean) / std. Each has one value, or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def parse_numbers(name: str, values: Any) -> tuple[float, ...]:
    try:
        parts = re.findall(r"[^\s,;()\[\]]+", values) if isinstance(values, str) else None
        given = values if parts is None else list(map(float, parts))
        numbers = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten()
        if len(numbers) and numbers.float().isfinite().all():
            return tuple(numbers.tolist())
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{name} must be finite numbers, such as 0.5,0.25, not {repr(values)[:60]}")


def parse_normalisation(mean: Numbers, std: Numbers) -> Normalisation | None:
    if mean is None and std is None:
        return None
    means = parse_numbers("mean", 0 if mean is None else mean)
    deviations = parse_numbers("std", 1 if std is None else std)
    if min(deviations) <= 0:
        raise InputError(f"std must be above 0, not {min(deviations):g}")
    return Normalisation(means, deviations)


def check_whole(name: str, value: int, least: int, most: int) -> int:
    if not (isinstance(value, Integral) and least <= value <= most):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def check_function(name: str, function: Any, *arguments: str) -> None:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*arguments)
    except TypeError:
        raise InputError(f"{name} must be a function of {' and '.join(arguments)}") from None
    except ValueError:  # it is built in, and does not say what it takes
        pass


def check_seed(seed: int) -> int:
    return check_whole("seed", seed, 0, 2**63 - 1)


def parse_device(device: torch.device | str) -> torch.device:
    if str(device).startswith("mps"):
        raise InputError("Apple's GPUs lack the float64 that distances are checked in; use 'cpu'")
    try:
        return torch.empty(0, device=device).device  # gives "cuda" its index
    except (RuntimeError, AssertionError) as error:
        reason = first_line(error)
        raise InputError(f"device {device!r} cannot be used: {reason}") from None


def check_counts(least: int = 1, **counts: int | None) -> None:
    """Of an attack's steps, runs and the like."""
    for name, count in counts.items():
        if count is not None:
            check_whole(name, count, least, MOST_STEPS)


def choose(setting: str, name: str, options: Mapping[str, T]) -> T:
    key = str(name).strip().lower()
    if key not in options:
        raise InputError(f"unknown {setting} {name!r}; use one of {', '.join(options)}")
    return options[key]

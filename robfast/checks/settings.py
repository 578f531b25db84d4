"""Checks of the settings."""

import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robfast.errors import InputError, first_line
from robfast.verdict import UNIT, Bounds

Numbers: TypeAlias = Tensor | ArrayLike | None  # or text, with commas or spaces between them


class Normalisation(NamedTuple):
    """The model takes (pixels − mean) / std. Each has one value, or one for each channel."""

    mean: Sequence[float]
    std: Sequence[float]


def parse_eps(eps: float | str, bounds: Bounds = UNIT) -> float:
    """A number, or text such as "8/255"."""
    value: Any = eps
    if isinstance(eps, str):
        top, slash, bottom = eps.partition("/")
        try:
            value = float(top) / (float(bottom) if slash else 1)
        except (ValueError, ZeroDivisionError):
            value = None
    elif isinstance(eps, Tensor | np.ndarray) and math.prod(eps.shape) == 1:
        value = eps.item()
    if not isinstance(value, Real):
        raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}")
    radius = float(value)
    if not 0 <= radius <= bounds.span:
        hint = f"; did you mean {radius * bounds.span:g}/255?" if 1 < radius < 255 else ""
        raise InputError(
            f"eps must be from 0 to {bounds.span:g}, the pixels' range, not {radius:g}{hint}"
        )
    return radius


def parse_numbers(name: str, values: Any) -> tuple[float, ...]:
    try:
        parts = re.findall(r"[^\s,;()\[\]]+", values) if isinstance(values, str) else None
        given = values if parts is None else list(map(float, parts))
        numbers = torch.as_tensor(given, dtype=torch.float64).flatten()
        if len(numbers) and numbers.float().isfinite().all():
            return tuple(numbers.tolist())
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{name} must be finite numbers, such as 0.5,0.25, not {repr(values)[:60]}")


def parse_bounds(bounds: Numbers) -> Bounds:
    ends = UNIT if bounds is None else parse_numbers("bounds", bounds)
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise InputError(f"bounds must be the lowest and highest pixel, such as 0,255, not {ends}")
    return Bounds(*ends)


def parse_normalisation(mean: Numbers, std: Numbers) -> Normalisation | None:
    if mean is None and std is None:
        return None
    means = parse_numbers("mean", 0 if mean is None else mean)
    deviations = parse_numbers("std", 1 if std is None else std)
    if min(deviations) <= 0:
        raise InputError(f"std must be above 0, not {min(deviations):g}")
    return Normalisation(means, deviations)


def check_norm(norm: str) -> None:
    if str(norm).lower().replace("_", "").replace("-", "") not in ("linf", "inf", "l∞"):
        raise InputError(f"robfast evaluates only the Linf norm, not {norm!r}")


def check_whole(name: str, value: int, least: int, most: int) -> int:
    if not (isinstance(value, Integral) and least <= value <= most):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def check_seed(seed: int) -> int:
    return check_whole("seed", seed, 0, 2**63 - 1)


def parse_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device  # gives "cuda" its index
    except (RuntimeError, AssertionError) as error:
        reason = first_line(error)
        raise InputError(f"device {device!r} cannot be used: {reason}") from None

"""The threat model: which points an attacker may put in an image's place."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.settings import Numbers, parse_numbers
from robfast.core.text import radius_text


def float32_below(value: float) -> float:
    """The nearest float32 may be above a limit, and would let points past it."""
    rounded = np.float32(value)
    return float(rounded if float(rounded) <= value else np.nextafter(rounded, np.float32("-inf")))


class Bounds(NamedTuple):
    """The pixel range."""

    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def in_float32(self) -> tuple[float, float]:
        return 0 - float32_below(-self.low), float32_below(self.high)

    def __str__(self) -> str:
        return f"[{self.low:g}, {self.high:g}]"


UNIT = Bounds(0.0, 1.0)
NORMS = {"Linf": "L∞"}


@dataclass(frozen=True)
class Threat:
    eps: float
    bounds: Bounds = UNIT
    norm: str = "Linf"

    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        """Of each row from its clean row, in float64."""
        return (points.flatten(1).double() - clean.flatten(1)).abs_().amax(1)

    def allows(self, points: Tensor, clean: Tensor) -> Tensor:
        """Whether each row is within eps of its clean row, and in the pixel range."""
        pixels, (low, high) = points.flatten(1), self.bounds.in_float32
        is_near = self.distances(points, clean) <= self.eps
        return is_near & (pixels.amin(1) >= low) & (pixels.amax(1) <= high)

    def widened(self, by: float) -> "Threat":
        return replace(self, eps=max(self.eps + by, 0))

    def __str__(self) -> str:
        return f"{NORMS[self.norm]} ε = {radius_text(self.eps)}"


def parse_norm(norm: str) -> str:
    if str(norm).lower().replace("_", "").replace("-", "") not in ("linf", "inf", "l∞"):
        raise InputError(f"robfast evaluates only the Linf norm, not {norm!r}")
    return "Linf"


def parse_bounds(bounds: Numbers) -> Bounds:
    parts = bounds if isinstance(bounds, list | tuple) else [bounds]
    ends: tuple[float, ...] = (
        UNIT if bounds is None else sum((parse_numbers("bounds", part) for part in parts), ())
    )
    if len(ends) > 2 and len(ends) % 2 == 0:
        raise InputError(
            "bounds are one lowest and one highest pixel for all channels; if the images are "
            "normalised, give the pixels, with mean and std (--mean, --std)"
        )
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise InputError(f"bounds must be the lowest and highest pixel, such as 0,255, not {ends}")
    return Bounds(*ends)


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

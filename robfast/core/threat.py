"""The threat model: which points an attacker may put in an image's place."""

import math
import re
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.region import Region
from robfast.core.settings import Numbers, check_whole, parse_numbers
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
NORMS = {"Linf": "L∞", "L2": "L2", "L1": "L1"}
LARGEST_EPS = 1e12  # its square must fit in float32
ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1}


@dataclass(frozen=True)
class Threat:
    eps: float
    bounds: Bounds = UNIT
    norm: str = "Linf"
    region: Region | None = None  # with one, `eps` and `bounds` are the widest of any element

    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        """Of each row from its clean row, in float64."""
        change = points.flatten(1).double() - clean.flatten(1)
        if self.norm == "Linf":  # several times as fast as the general form
            return change.abs_().amax(1)
        lengths: Tensor = torch.linalg.vector_norm(change, ORDERS[self.norm], 1)
        return lengths

    def of_every_pixel(self, change: float, length: int) -> float:
        """The distance if each of so many pixels moves by so much."""
        return float(change * length ** (1 / ORDERS[self.norm]))

    def largest(self, length: int) -> float:
        """The radius that holds every image."""
        return self.of_every_pixel(self.bounds.span, length)

    def typical_change(self, length: int) -> float:
        """The root mean square over an example's pixels. In L1, a few go as far as they can."""
        if self.region and self.region.radii is not None:
            return float(self.region.radii.square().mean().sqrt())
        if self.norm == "Linf":
            return self.eps
        peak = self.eps if self.norm == "L2" else min(self.eps, self.bounds.span)
        return math.sqrt(self.eps * peak / length)

    def with_typical_change(self, change: float, length: int) -> "Threat":
        l2 = change * math.sqrt(length)
        radii = {"Linf": change, "L2": l2, "L1": max(l2, l2 * l2 / self.bounds.span)}
        return replace(self, eps=radii[self.norm])

    def in_range(self, points: Tensor) -> Tensor:
        pixels, (low, high) = points.flatten(1), self.bounds.in_float32
        return (pixels.amin(1) >= low) & (pixels.amax(1) <= high)

    def allows(self, points: Tensor, clean: Tensor) -> Tensor:
        """Whether each row is within eps of its clean row, and in the pixel range."""
        is_allowed = (self.distances(points, clean) <= self.eps) & self.in_range(points)
        if self.region:
            is_allowed &= self.region.allows(points, clean, self.eps, self.bounds)
        return is_allowed

    def widened(self, by: float) -> "Threat":
        return replace(
            self, eps=max(self.eps + by, 0), region=self.region and self.region.widened(by)
        )

    def less_rounding(self, rounding: float, length: int) -> "Threat":
        """So that examples are within eps of the images as they were given, too."""
        return self.widened(-self.of_every_pixel(rounding, length))

    @property
    def radius(self) -> str:
        return radius_text(self.eps) if self.norm == "Linf" else f"{self.eps:g}"

    def __str__(self) -> str:
        return f"{NORMS[self.norm]} ε = {self.radius}" + (f" {self.region}" if self.region else "")


def parse_norm(norm: str) -> str:
    key = re.sub(r"^l|[\s_-]", "", str(norm).strip().lower()).removesuffix(".0")
    names = {"inf": "Linf", "∞": "Linf", "2": "L2", "1": "L1"}
    if key not in names:
        raise InputError(f"unknown norm {norm!r}; use Linf, L2 or L1")
    return names[key]


def parse_bounds(bounds: Numbers) -> Bounds:
    parts = bounds if isinstance(bounds, list | tuple) else [bounds]
    ends: tuple[float, ...] = (
        UNIT if bounds is None else sum((parse_numbers("bounds", part) for part in parts), ())
    )
    if len(ends) > 2 and len(ends) % 2 == 0:
        raise InputError(
            "bounds are one lowest and one highest pixel for all channels, or two tensors that "
            "broadcast to a sample; if the images are normalised, give the pixels, with mean and "
            "std (--mean, --std)"
        )
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise InputError(f"bounds must be the lowest and highest pixel, such as 0,255, not {ends}")
    return Bounds(*ends)


def parse_eps(eps: float | str, bounds: Bounds = UNIT, norm: str = "Linf") -> float:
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
    if norm != "Linf":
        if not 0 <= radius <= LARGEST_EPS:
            raise InputError(f"eps must be from 0 to {LARGEST_EPS:g}, not {radius:g}")
    elif not 0 <= radius <= bounds.span:
        hint = f"; did you mean {radius * bounds.span:g}/255?" if 1 < radius < 255 else ""
        raise InputError(
            f"eps must be from 0 to {bounds.span:g}, the pixels' range, not {radius:g}{hint}"
        )
    return radius


def is_by_element(values: Any) -> bool:
    return isinstance(values, Tensor | np.ndarray) and math.prod(values.shape) != 1


def parse_elements(name: str, values: Any) -> Tensor:
    numbers = torch.tensor(parse_numbers(name, values), dtype=torch.float64, device="cpu")
    return numbers.view(np.shape(values) or (1,))


def parse_threat(eps: Any, bounds: Any, norm: str, levels: int | None = None) -> Threat:
    norm, low, high = parse_norm(norm), None, None
    radii = parse_elements("eps", eps) if is_by_element(eps) else None
    if isinstance(bounds, list | tuple) and len(bounds) == 2 and any(map(is_by_element, bounds)):
        low, high = (parse_elements("bounds", end) for end in bounds)
        bounds = float(low.min()), float(high.max())
    pixels = parse_bounds(bounds)
    if radii is not None:
        parse_eps(float(radii.min()), pixels)
    threat = Threat(
        parse_eps(eps if radii is None else float(radii.max()), pixels, norm), pixels, norm
    )
    if radii is None and low is None and levels is None:
        return threat
    if norm != "Linf":
        raise InputError(f"levels, and tensors for eps or bounds, are for Linf alone, not {norm}")
    levels = None if levels is None else check_whole("levels", levels, 2, 2**16)
    return replace(threat, region=Region(radii, low, high, levels))

"""The built-in threats, and the reading of one from what users give."""

import math
import re
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.region import Region
from robfast.core.settings import Numbers, check_whole, parse_numbers
from robfast.core.sparse import L0, Patch
from robfast.core.text import is_in_levels, radius_text
from robfast.core.threat import UNIT, Bounds, Threat

Norm: TypeAlias = str | type[Threat]


class Lp(Threat):
    """The step kernels project onto these balls."""

    order: ClassVar[float]

    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        change = points.flatten(1).double() - clean.flatten(1)
        lengths: Tensor = torch.linalg.vector_norm(change, self.order, 1)
        return lengths

    def of_every_pixel(self, change: float, shape: torch.Size) -> float:
        return float(change * shape.numel() ** (1 / self.order))

    def probes(self, clean: Tensor, signs: Tensor) -> Tensor:
        if self.region and self.region.is_by_element:
            return torch.where(signs < 0, *self.limits(clean))
        change = self.typical_change(clean.shape[1:])
        return (clean + change * signs).clamp_(*self.bounds.in_float32)


class Linf(Lp):
    order, kernel, overshoot = math.inf, "LINF", 1e-7

    def distances(self, points: Tensor, clean: Tensor) -> Tensor:
        # Several times as fast as vector_norm.
        return (points.flatten(1).double() - clean.flatten(1)).abs_().amax(1)

    def typical_change(self, shape: torch.Size) -> float:
        if self.region and self.region.radii is not None:
            return float(self.region.radii.square().mean().sqrt())
        return self.eps

    @classmethod
    def check_eps(cls, eps: float, bounds: Bounds) -> None:
        if not 0 <= eps <= bounds.span:
            hint = f"; did you mean {eps * bounds.span:g}/255?" if 1 < eps < 255 else ""
            raise InputError(
                f"eps must be from 0 to {bounds.span:g}, the pixels' range, not {eps:g}{hint}"
            )

    @property
    def radius(self) -> str:
        return radius_text(self.eps)

    @property
    def radius_in_paths(self) -> str:
        return f"{255 * self.eps:.0f}_255" if is_in_levels(self.eps) else self.radius

    def __str__(self) -> str:
        return f"L∞ ε = {self.radius}" + (f" {self.region}" if self.region else "")


class L2(Lp):
    order, kernel, overshoot = 2, "L2", 1e-5

    def typical_change(self, shape: torch.Size) -> float:
        return math.sqrt(self.eps * self.eps / shape.numel())


class L1(Lp):
    """An example moves a few pixels as far as they can go."""

    order, kernel, overshoot = 1, "L1", 1e-3

    def typical_change(self, shape: torch.Size) -> float:
        return math.sqrt(self.eps * min(self.eps, self.bounds.span) / shape.numel())

    def with_typical_change(self, change: float, shape: torch.Size) -> Self:
        l2 = change * math.sqrt(shape.numel())
        return replace(self, eps=max(l2, l2 * l2 / self.bounds.span))


THREATS: dict[str, type[Threat]] = {"Linf": Linf, "L2": L2, "L1": L1, "L0": L0, "patch": Patch}
NORMS = {"Linf": "L∞", "L2": "L2", "L1": "L1", "L0": "L0", "patch": "patch"}  # as they are printed


def axis_label(norm: str) -> str:
    sparse = {"L0": "pixels changed", "patch": "side of the patch, in pixels"}
    return sparse.get(norm, f"{NORMS.get(norm, norm)} radius ε")


def bare_norm(norm: str) -> str:
    """The same for "L2", "l_2" and 2.0."""
    bare = re.sub(r"^l|[\s_-]", "", str(norm).strip().lower())
    return bare.removesuffix(".0").replace("∞", "inf")


def parse_norm(norm: str) -> str:
    for name in THREATS:
        if bare_norm(name) == bare_norm(norm):
            return name
    *others, last = THREATS
    raise InputError(f"unknown norm {norm!r}; use {', '.join(others)} or {last}")


def threat_class(norm: Norm) -> type[Threat]:
    if isinstance(norm, type) and issubclass(norm, Threat):
        return norm
    if isinstance(norm, Threat):
        raise InputError(f"give the class as norm={type(norm).__name__}, and its radius as eps")
    return THREATS[parse_norm(norm)]


def parse_bounds(bounds: Numbers) -> Bounds:
    parts = bounds if isinstance(bounds, list | tuple) else [bounds]
    ends: tuple[float, ...] = (
        UNIT if bounds is None else sum((parse_numbers("bounds", part) for part in parts), ())
    )
    if len(ends) > 2 and len(ends) % 2 == 0:
        raise InputError(
            "bounds are one lowest and one highest pixel for all channels, or two tensors that "
            "broadcast to a sample",
            in_python="if the images are normalised, give the pixels, with mean and std",
            on_command_line="if the images are normalised, give the pixels, with --mean and --std",
        )
    if len(ends) != 2 or not ends[0] < ends[1]:
        raise InputError(f"bounds must be the lowest and highest pixel, such as 0,255, not {ends}")
    return Bounds(*ends)


def parse_eps(eps: float | str, bounds: Bounds = UNIT, norm: Norm = "Linf") -> float:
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
    threat_class(norm).check_eps(float(value), bounds)
    return float(value)


def is_by_element(values: Any) -> bool:
    return isinstance(values, Tensor | np.ndarray) and math.prod(values.shape) != 1


def parse_elements(name: str, values: Any) -> Tensor:
    numbers = torch.tensor(parse_numbers(name, values), dtype=torch.float64, device="cpu")
    return numbers.view(np.shape(values) or (1,))


def parse_threat(eps: Any, bounds: Any, norm: Norm, levels: int | None = None) -> Threat:
    kind, low, high = threat_class(norm), None, None
    radii = parse_elements("eps", eps) if is_by_element(eps) else None
    if isinstance(bounds, list | tuple) and len(bounds) == 2 and any(map(is_by_element, bounds)):
        low, high = (parse_elements("bounds", end) for end in bounds)
        bounds = float(low.min()), float(high.max())
    pixels = parse_bounds(bounds)
    if radii is not None:
        parse_eps(float(radii.min()), pixels)
    threat = kind(parse_eps(eps if radii is None else float(radii.max()), pixels, kind), pixels)
    if radii is None and low is None and levels is None:
        return threat
    if kind is not Linf:
        raise InputError(
            f"levels, and tensors for eps or bounds, are for Linf alone, not {threat.norm}"
        )
    levels = None if levels is None else check_whole("levels", levels, 2, 2**16)
    return replace(threat, region=Region(radii, low, high, levels))

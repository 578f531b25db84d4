"""Checks of an attack's settings, made when it is configured."""

from collections.abc import Mapping
from numbers import Integral
from typing import TypeVar

from robfast.errors import InputError

T = TypeVar("T")

MOST = 1_000_000  # a plan lists every step


def check_counts(least: int = 1, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and least <= count <= MOST):
            raise InputError(
                f"{name} must be a whole number from {least} to {MOST:,}, not {count!r}"
            )


def choose(setting: str, name: str, options: Mapping[str, T]) -> T:
    key = str(name).strip().lower()
    if key not in options:
        raise InputError(f"unknown {setting} {name!r}; use one of {', '.join(options)}")
    return options[key]

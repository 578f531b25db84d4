"""Lists of radii and threats, as they are typed."""

import re

from robfast.core.errors import InputError
from robfast.core.norms import parse_eps, parse_norm
from robfast.core.threat import LARGEST_EPS, Bounds

NUMERATOR_FROM = 0.25  # beside a fraction, a number this large may be meant to share its divisor
# A 0 is a radius only where it starts a longer list, as in 0,1,2.
DECIMAL_COMMA = re.compile(
    r"(?:^|;)\s*0\s*,\s*(\d+)\s*(?:;|$)|[:=,]\s*0,(\d+)\s*(?:[,;]|$)|^\s*0,(0\d+)"
)


def split(text: str) -> list[str]:
    if found := DECIMAL_COMMA.search(text):
        digits = next(filter(None, found.groups()))
        raise InputError(f"a comma separates radii; for one, write 0.{digits}")
    parts = re.split(r"[,;\r\n]|(?<=\d)\s+(?=[\w.])", text.removeprefix("\ufeff"))
    if not (kept := [part.strip() for part in parts if part.strip()]):
        raise InputError("the list of radii is empty; give one such as 8/255")
    return kept


def check_unambiguous(radii: list[str], norm: str) -> None:
    """1,8/255 could be 1 and 8/255, 1/255 and 8/255, or 1.8/255."""
    values = [parse_eps(radius, Bounds(0, LARGEST_EPS), norm) for radius in radii]
    for place, (radius, value) in enumerate(zip(radii, values, strict=True)):
        start = 0 if norm == "Linf" else place  # in L2, 128/255,1 is an ordinary list
        for other, smaller in zip(radii[start:], values[start:], strict=True):
            if "/" not in radius and "/" in other and NUMERATOR_FROM <= value > smaller:
                raise InputError(
                    f"{radius} beside {other} is ambiguous; write {radius}/"
                    f"{other.partition('/')[2].strip()}, or {radius}/1 for a radius of {radius}"
                )


def parse_radii(text: str, bounds: Bounds, norm: str) -> list[float]:
    check_unambiguous(radii := split(text), norm)
    return sorted({parse_eps(radius, bounds, norm) for radius in radii})


def parse_threats(given: list[str]) -> list[tuple[str, str]]:
    """`4/255,8/255,L2:0.5,1` means L∞ at 4/255 and 8/255, and L2 at 0.5 and 1."""
    threats = []
    for text in given:
        norm = "Linf"
        for part in split(text):
            named, _, radius = part.replace("=", ":").rpartition(":")
            norm = parse_norm(named) if named else norm
            threats.append((norm, radius.strip()))
    for norm in dict(threats):
        check_unambiguous([radius for own, radius in threats if own == norm], norm)
    return threats

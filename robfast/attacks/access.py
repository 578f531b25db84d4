"""The attack for a model that may only be queried."""

from dataclasses import dataclass
from functools import cached_property

from robfast.attacks.rays import RayS
from robfast.attacks.run import Attack, Plan
from robfast.attacks.square import Square, square_plan
from robfast.core import losses
from robfast.core.errors import InputError
from robfast.core.settings import MOST_STEPS, check_whole, choose

ACCESS = {name: name for name in ("gradients", "scores", "labels")}
USUAL_QUERIES = 5000
RESERVED = {"PacedSquare": 5, "RayS": 2}  # for the clean image, Square's start, and verification


@dataclass(frozen=True, kw_only=True)
class PacedSquare(Square):
    """Its windows shrink over its own queries as they would over 10,000."""

    name = "square"

    @cached_property
    def plan(self) -> Plan:
        return square_plan(self.queries, losses.margin, 10_000 / self.queries)


def parse_access(access: str) -> str:
    return choose("access", access, ACCESS)


def query_attack(access: str, queries: int | None, norm: str) -> Attack:
    """One that asks about each sample at most so many times in all."""
    total = check_whole("queries", USUAL_QUERIES if queries is None else queries, 10, MOST_STEPS)
    if access == "scores":
        return PacedSquare(queries=total - RESERVED["PacedSquare"])
    if norm != "Linf":
        raise InputError(f"with labels only, robfast attacks in Linf alone, not {norm}; use scores")
    return RayS(queries=total - RESERVED["RayS"])

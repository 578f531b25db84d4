"""The fused step: one launch moves many samples, each by its own command. See README.md."""

from robfast._core import Flag, Move, Norm, Plane, Rule, Stat
from robfast.kernels.dispatch import available_backends, step
from robfast.kernels.table import new_commands, new_state

__all__ = [
    "Flag",
    "Move",
    "Norm",
    "Plane",
    "Rule",
    "Stat",
    "available_backends",
    "new_commands",
    "new_state",
    "step",
]

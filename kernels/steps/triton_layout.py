"""The layout of csrc/command.h as Triton constants, the only globals that a kernel may read."""

from enum import IntEnum, IntFlag
from typing import Any

import triton.language as tl

from robfast._core import COMMAND_FIELDS, Flag, Measure, Move, Norm, Plane, Rule, Stat
from robfast.kernels import table

Field = IntEnum("Field", [name.upper() for name, _ in COMMAND_FIELDS], start=0)  # type: ignore[misc]
GROUPS: tuple[type[IntEnum | IntFlag], ...] = (Field, Flag, Move, Norm, Plane, Rule, Stat)

CONSTANTS: dict[str, Any] = {
    "WORDS": tl.constexpr(len(Field)),
    "COLUMNS": tl.constexpr(table.COLUMNS),
    **{f"MEASURE_{measure.name}": tl.constexpr(table.column(measure)) for measure in Measure},
    **{
        f"{group.__name__.upper()}_{name}": tl.constexpr(int(member))
        for group in GROUPS
        for name, member in group.__members__.items()
    },
}


def __getattr__(name: str) -> Any:
    """`layout.FIELD_SLOT`, `layout.MOVE_ASCEND` and so on."""
    if name not in CONSTANTS:
        raise AttributeError(name)
    return CONSTANTS[name]

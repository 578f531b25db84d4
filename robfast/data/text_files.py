"""Lists and tables that users type: class names, splits and label maps' numbering."""

import csv
import re
from pathlib import Path

from robfast.core.errors import InputError, first_line
from robfast.core.limits import check_limit

MOST_BYTES = 2**24
COLOUR = re.compile(r"#[0-9a-f]{6}")
WHOLE_NUMBER = re.compile(r"-?\d{1,9}(\.0*)?")


def read_lines(path: Path) -> dict[int, str]:
    """Those that are not blank, by their numbers."""
    try:
        check_limit(path.stat().st_size, MOST_BYTES, f"bytes in {path}", "check the file's name")
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it so") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it so")
    lines = enumerate(text.replace("\x1a", "").splitlines(), 1)
    filled = {number: line.strip() for number, line in lines if line.strip()}
    if not filled:
        raise InputError(f"{path} is empty")
    return filled


def read_class_names(path: Path) -> tuple[str, ...]:
    """One to a line, in the order of the model's outputs."""
    return tuple(" ".join(line.strip('"').split()) for line in read_lines(path).values())


def cells_of(line: str) -> list[str]:
    separator = next((mark for mark in "\t;,|" if mark in line), " ")
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def whole_number(cell: str) -> int | None:
    return int(cell.partition(".")[0]) if WHOLE_NUMBER.fullmatch(cell) else None


def read_label_table(path: Path) -> dict[int | str, int]:
    """Each stored value's class. A value is a number, or a colour such as "#804080"."""
    rows = {number: cells_of(line) for number, line in read_lines(path).items()}
    rows = {number: cells for number, cells in rows.items() if cells}
    columns = ["value", "class"]
    header = next((number for number in rows if {*columns} <= {*rows[number]}), None)
    if header is not None:
        columns = rows[header]
        rows = {number: cells for number, cells in rows.items() if number > header}
    table: dict[int | str, int] = {}
    for number, cells in rows.items():
        row = dict(zip(columns, cells, strict=False))
        stored = row.get("value", "")
        value = stored if COLOUR.fullmatch(stored) else whole_number(stored)
        label = whole_number(row.get("class", ""))
        if value is None or label is None or len(cells) != len(columns):
            raise InputError(
                f"line {number} of {path} is not a value and its class; write `value,class` as "
                "the first line, and then lines such as 7,0 or #804080,0"
            )
        if table.setdefault(value, label) != label:
            raise InputError(f"line {number} of {path} gives {value} a second class; keep one")
    if len({type(value) for value in table}) != 1:
        raise InputError(f"{path} needs rows of values that are all numbers, or all colours")
    return table

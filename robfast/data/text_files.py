"""Lists and tables that users type: class names, splits and label maps' numbering."""

import csv
import re
from pathlib import Path

from robfast.core.errors import InputError, first_line
from robfast.core.limits import check_limit

MOST_BYTES = 2**24
COLOUR = re.compile(r"#[0-9a-f]{6}")
COLUMNS = ["value", "class"]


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
    return [cell.strip().casefold() for cell in cells]


def whole_number(cell: str) -> int | None:
    """It may be written as `numpy.savetxt` does."""
    try:
        number = float(cell)
    except ValueError:
        return None
    return int(number) if number.is_integer() and abs(number) < 2**31 else None


def read_label_table(path: Path) -> dict[int | str, int]:
    """Each stored value's class. A value is a number, or a colour such as "#804080"."""
    lines = read_lines(path)
    rows = {number: cells_of(line) for number, line in lines.items()}
    header = next((number for number in rows if {*COLUMNS} <= {*rows[number]}), 0)
    columns = rows[header] if header else COLUMNS
    table: dict[int | str, int] = {}
    for number, cells in rows.items():
        if number <= header or not any(cells):
            continue
        row = dict(zip(columns, cells, strict=False))
        stored = row.get("value", "")
        value = stored if COLOUR.fullmatch(stored) else whole_number(stored)
        label = whole_number(row.get("class", ""))
        if value is None or label is None or any(cells[len(columns) :]):
            raise InputError(
                f"line {number} of {path}, {lines[number][:40]!r}, is not a value and its class; "
                "write the header value,class and then lines such as 7,0 or #804080,0"
            )
        if table.setdefault(value, label) != label:
            raise InputError(f"line {number} of {path} gives {value} a second class; keep one")
    if len({type(value) for value in table}) != 1:
        raise InputError(f"{path} needs rows of values that are all numbers, or all colours")
    return table

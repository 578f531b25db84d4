"""Figures and names as people read them."""

import csv
from datetime import timedelta
from io import StringIO
from typing import Any


def is_in_levels(eps: float) -> bool:
    return 0 < eps < 1 and round(eps * 255) / 255 == eps


def radius_text(eps: float, exact: bool = False) -> str:
    """As it is usually typed: 8/255, but 0.2 and not 51/255."""
    if is_in_levels(eps) and eps != round(eps, 2):
        return f"{eps * 255:.0f}/255"
    return repr(eps) if exact else f"{eps:g}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def spreadsheet_text(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text


def as_csv(rows: list[dict[str, Any]]) -> str:
    with StringIO() as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows({key: spreadsheet_text(row[key]) for key in row} for row in rows)
        return file.getvalue()

"""Tables and reports on a terminal."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from robfast.core.text import printable
from robfast.reports.tables import Report

WIDE = 140  # columns; in fewer, a cell's second part goes on a line of its own
UNLIMITED = 10_000
NARROW_HEADINGS = {
    "rank": "#",
    "AutoAttack": "Auto-\nAttack",
    "best known": "best\nknown",
    "published mCE": "published\nmCE",
}
TIGHT = (0, 1, 0, 0)  # padding that leaves one space between columns


def say(line: str) -> None:
    """Prints a line that has a path or a name in it."""
    print(printable(line))


def plain_console() -> Console:
    """Prints users' text as it is, even where it looks like Rich's markup. Into a pipe or a file
    it wraps no line, unless `COLUMNS` asks for that."""
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    width = None if has_width else UNLIMITED
    return Console(highlight=False, markup=False, emoji=False, width=width)


def right_aligned(*headings: str, **options: Any) -> list[Column]:
    return [Column(heading, justify="right", **options) for heading in headings]


def print_table(
    columns: Iterable[Column | str], rows: Iterable[Iterable[Text | str]], **style: Any
) -> None:
    """`style` is for Rich's `Table`. By default there are no borders."""
    style.setdefault("box", None)
    table = Table(*columns, pad_edge=False, show_edge=False, **style)
    for row in rows:
        table.add_row(*row)
    console = plain_console()
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def cell_text(column: str, text: str, is_narrow: bool) -> str:
    if column == "model":
        return printable(text)
    if is_narrow and column != "time":
        text = text.replace(" ", "\n", 1)
    return text.replace(", ", ",", 1)


def print_report(report: Report) -> None:
    console = plain_console()
    is_narrow = console.width < WIDE
    short_headings = NARROW_HEADINGS if is_narrow else {}
    for table in report.tables:
        grid = table.grid()
        columns = [
            Column(name, overflow="fold")
            if name == "model"
            else Column(short_headings.get(name, name), justify="right", no_wrap=True)
            for name in grid[0]
        ]
        rows = ([cell_text(name, text, is_narrow) for name, text in row.items()] for row in grid)
        console.print(printable(table.title), style="bold")
        print_table(columns, rows, box=box.SIMPLE_HEAD, padding=0)
        if table.attacks_line():
            console.print(printable(table.attacks_line()))
        for name, warning in table.remarks():
            console.print(printable(f"* {name}: {warning}"), style="yellow", soft_wrap=True)
        console.print()
    if report.tables:
        console.print(report.legend(), style="dim")
    for name, error in report.failures:
        console.print(printable(f"No result for {name}: {error}"), style="red", soft_wrap=True)

"""A report on a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from robfast.core.text import printable
from robfast.reports import cells
from robfast.reports.rows import Report

WIDE = 140  # columns; in fewer, a cell's second part goes on a line of its own


def show(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for table in report.tables:
        rows = cells.grid(table)
        shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0, show_edge=False)
        for name in rows[0]:
            heading = (
                name if console.width >= WIDE else {"rank": "#", "change": "±"}.get(name, name)
            )
            if name == "model":
                shown.add_column(heading, overflow="fold")
            else:
                shown.add_column(heading, justify="right", no_wrap=True)
        for row in rows:
            if console.width < WIDE:
                row = {
                    name: text if name in ("model", "time") else text.replace(" ", "\n", 1)
                    for name, text in row.items()
                }
            row["model"] = printable(row["model"])
            shown.add_row(*(Text(text.replace(", ", ",", n != "model")) for n, text in row.items()))
        console.print(printable(table.title), style="bold")
        console.print(shown)
        console.print(printable(cells.attacks_line(table)))
        for name, warning in cells.remarks(table):
            console.print(printable(f"* {name}: {warning}"), style="yellow", soft_wrap=True)
        console.print()
    if report.tables:
        console.print(cells.legend(report), style="dim")
    for name, error in report.failures:
        console.print(printable(f"No result for {name}: {error}"), style="red", soft_wrap=True)

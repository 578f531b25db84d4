"""`robfast report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from robfast.reports import terminal
from robfast.reports.rows import read_report


def report(
    results: Annotated[Path, Argument(help="A leaderboard's folder, or a results folder.")],
) -> None:
    """Show stored results, and write them as HTML, Markdown, LaTeX, CSV and JSON."""
    from robfast.reports.files import write_all  # matplotlib is slow to import

    found = read_report(results)
    terminal.show(found)
    first, *others = write_all(found, results)
    names = (path.suffix if path.stem == first.stem else path.name for path in others)
    print(f"wrote {first}, {', '.join(names)}")

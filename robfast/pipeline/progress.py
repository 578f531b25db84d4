"""The progress bar, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the samples finished and those found not robust."""
    if not shown:
        yield lambda finished, fallen: None
        return
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("robust ≤ {task.fields[robust]:.1%}"),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    console = Console(stderr=True)
    visible = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not visible) as bar:
        task = bar.add_task("", total=total, robust=1.0)
        yield lambda finished, fallen: bar.update(
            task, completed=finished, robust=max(1 - fallen / total, 0)
        )

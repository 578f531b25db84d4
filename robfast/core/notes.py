"""Notes on standard error: what robfast chose or skipped, where that is no reason for doubt."""

import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from robfast.core.text import printable

PRINTED: ContextVar[set[str] | None] = ContextVar("printed notes", default=None)


def print_line(text: str) -> None:
    """On a terminal it wraps between words."""
    line = printable(text)
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns
        line = textwrap.fill(line, width, subsequent_indent="  ", break_on_hyphens=False)
    print(line, file=sys.stderr)


def note(text: str) -> None:
    printed = PRINTED.get()
    if printed is None or text not in printed:
        print_line(f"note: {text}")
    if printed is not None:
        printed.add(text)


@contextmanager
def each_note_once() -> Iterator[None]:
    """For a command, whose jobs may all have the same model and data."""
    token = PRINTED.set(set())
    try:
        yield
    finally:
        PRINTED.reset(token)

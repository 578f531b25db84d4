"""Notes on standard error: what robfast chose or skipped, where that is no reason for doubt."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from robfast.core.text import printable

PRINTED: ContextVar[set[str] | None] = ContextVar("printed notes", default=None)


def note(text: str) -> None:
    printed = PRINTED.get()
    if printed is None or text not in printed:
        print(f"note: {printable(text)}", file=sys.stderr)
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

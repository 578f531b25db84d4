"""The one rule that joins attacks, earlier results and the clean pass: each gets the survivors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeAlias

from robfast.core.record import Record

# It adds to the records that it is given, and yields them as they are done.
Stage: TypeAlias = Callable[[Iterable[Record]], Iterator[list[Record]]]


def cascade(stages: Sequence[Stage], records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yields each record once: when its sample falls, or when the last stage is done with it."""
    *early, last = stages
    for stage in early:
        survivors = []
        for done in stage(records):
            survivors += [record for record in done if record.robust]
            yield [record for record in done if not record.robust]
        if not survivors:
            return
        records = sorted(survivors, key=attrgetter("id"))
    yield from last(records)

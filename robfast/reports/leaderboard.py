"""Runs a job on each entry, in its own folder. A worker takes whole models, so one fails alone."""

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from robfast.catalog.entry import Entry, read_entry
from robfast.core.errors import RobfastError, one_line
from robfast.core.text import printable
from robfast.core.workers import Workers
from robfast.reports import efforts
from robfast.reports.board_jobs import BoardJob
from robfast.store.formats import HEADER


def entries_in(board: Path) -> list[Entry]:
    """Those that have begun. A report names any that cannot be read."""
    entries = []
    for header in sorted(board.glob(f"*/{HEADER}")):
        with suppress(RobfastError):
            entries.append(read_entry(header.parent))
    return [entry for entry in entries if entry]


class Outcome(NamedTuple):
    error: str | None
    is_saved: bool  # False if it failed in a folder with earlier work, which is left unchanged


@dataclass(frozen=True)
class Leaderboard:
    root: Path
    job: BoardJob

    def attempt(self, entry: Entry, heading: str) -> Outcome:
        first = self.root / self.job.folder_name(entry)
        was_begun = (first / HEADER).exists()
        print(heading, file=sys.stderr)
        try:
            line = self.job.run(entry, first, was_begun)
        except (Exception, SystemExit) as error:  # the model's own code can do anything
            entry = replace(entry, error=one_line(error))
            line = f"failed: {printable(one_line(error))}"
        print(f"{heading}: {line}", file=sys.stderr)
        is_saved = not (entry.error and was_begun)
        if is_saved:
            for folder in efforts.begun(first) or [first]:
                entry.save(folder)
        gc.collect()  # hooks and tuned copies leave cycles that hold a model's memory
        return Outcome(entry.error, is_saved)

    def run(self, entries: list[Entry], workers: Workers) -> list[Outcome]:
        headings = [f"[{i}/{len(entries)}] {printable(e.name)}" for i, e in enumerate(entries, 1)]
        mine = workers.hand_out(range(len(entries)), 1)
        shares = workers.gather(lambda: [(i, self.attempt(entries[i], headings[i])) for i in mine])
        return [outcome for _, outcome in sorted(chain.from_iterable(shares))]

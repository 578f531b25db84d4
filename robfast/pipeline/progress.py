"""The progress bar, on standard error. It counts samples or, for a random model, passes: there
hundreds of samples may be under way at once, and none finishes for a long time."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from robfast.core.record import Record
from robfast.engine.loop import Engine

REFRESH_SECONDS = 0.2
SPEED_SECONDS = 600  # over which the speed is measured; one batch may take a minute


class Work(NamedTuple):
    done: float
    total: float


class PassMeter:
    """One worker's passes so far, and an estimate of all that it will take."""

    def __init__(self) -> None:
        self.records: list[Record] = []  # that any worker is to attack
        self.passes_before: dict[int, int] = {}  # by id
        self.usual_passes = 0.0  # of a sample
        self.engine: Engine | None = None
        self.finished: set[int] = set()

    def begin(self, records: list[Record], usual_passes: float) -> None:
        self.records = records
        self.passes_before = {record.id: record.forwards + record.backwards for record in records}
        self.usual_passes = usual_passes

    def finish(self, records: Iterable[Record]) -> None:
        self.finished.update(record.id for record in records if record.id in self.passes_before)

    def passes_by_id(self) -> dict[int, int]:
        passes = {
            record.id: record.forwards + record.backwards - self.passes_before[record.id]
            for record in self.records
        }
        if self.engine:
            for slot, active in self.engine.searches.active.items():
                forwards, backwards, _ = self.engine.scheduler.counts(slot)
                passes[active.record.id] += self.engine.model.draws * (forwards + backwards)
        return passes

    def work(self, workers: int) -> Work:
        """The first samples to finish are the cheapest, so their mean takes the place of the usual
        number only as they become the many."""
        passes = self.passes_by_id()
        done = sum(passes.values())
        own_samples = max(len(self.records) / workers, len(self.finished), 1)
        finished_passes = sum(passes[index] for index in self.finished)
        unfinished = own_samples - len(self.finished)
        each = (finished_passes + unfinished * self.usual_passes) / own_samples
        return Work(done, max(finished_passes + unfinished * each, done + unfinished))


@contextmanager
def progress_bar(
    samples: int, shown: bool, passes: Callable[[], Work] | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the samples finished and those found not robust."""
    console = Console(stderr=True)
    if not (shown and (console.is_terminal or console.is_jupyter)):
        yield lambda finished, fallen: None
        return
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    bar = Progress(*columns, console=console, transient=True, speed_estimate_period=SPEED_SECONDS)
    task = bar.add_task("setting up" if passes else "", total=None if passes else samples)
    last_count = -math.inf

    def show_samples(finished: int, fallen: int) -> None:
        robust = max(1 - fallen / samples, 0)
        bar.update(task, completed=finished, description=f"robust ≤ {robust:.1%}")

    def show_passes(finished: int, fallen: int) -> None:
        nonlocal last_count
        if passes is None or time.monotonic() < last_count + REFRESH_SECONDS:
            return
        last_count = time.monotonic()
        done, total = passes()
        if done:
            description = f"passes, {min(finished, samples)}/{samples} images"
            bar.update(task, completed=done, total=round(total), description=description)

    with bar:
        yield show_passes if passes else show_samples

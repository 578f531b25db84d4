"""Where a job's finished records go: to memory, or to a folder that a later invocation resumes."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from robfast.core.errors import InputError, writing
from robfast.core.record import Record
from robfast.engine.job import Job
from robfast.results.logs import Log
from robfast.results.store import Store

COMMIT_SECONDS = 2
COMMIT_BYTES = 2**25


class MemoryWriter:
    def __init__(self, identity: dict[str, Any], job: Job) -> None:
        self.examples: dict[int, Tensor] = {}
        self.store = Store(identity, self.examples)
        self.store.threat = job.threat  # which may be the caller's own, as may the objective
        if job.objective.stored() is None:
            self.store.objective = job.objective

    def add(self, records: list[Record], facts: dict[str, Any]) -> None:
        self.store.facts = [facts]
        for record in records:
            self.store.records[record.id] = record
            if record.adversarial is not None:
                self.examples[record.id] = record.adversarial


class FolderWriter:
    """Commits records soon after they come."""

    def __init__(self, path: Path, keeps_images: bool) -> None:
        self.log, self.keeps_images = Log(path), keeps_images
        self.facts: dict[str, Any] = {}
        self.committed = self.called = time.monotonic()

    def add(self, records: list[Record], facts: dict[str, Any]) -> None:
        """Call it after every engine step. It takes the examples out of the records."""
        self.facts = facts
        for record in records:
            self.log.add(record, self.keeps_images)
            record.adversarial = None
        now = time.monotonic()
        next_call, self.called = now + (now - self.called), now
        is_due = self.log.rows and next_call - self.committed >= COMMIT_SECONDS
        if is_due or len(self.log.pixels) >= COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        self.log.commit(self.facts)
        self.committed = time.monotonic()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The kernel's lock ends with its process, so a killed job leaves nothing in the way."""
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        marker = (path / ".lock").open("a")
    with marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another job is writing to {path}; wait for it, or stop it") from None
        except OSError:
            pass  # a file system without locks: two jobs would only repeat each other's work
        yield

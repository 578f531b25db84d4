"""Where a job's finished records go: to memory, or to a folder that a later invocation resumes."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from uuid import uuid4

from msgspec import to_builtins
from torch import Tensor

from robfast.core.errors import InputError, writing
from robfast.core.job_spec import JobSpec
from robfast.core.notes import note
from robfast.core.objective import Objective
from robfast.core.record import Record
from robfast.core.threat import Threat
from robfast.store.facts import Facts
from robfast.store.formats import HEADER, Header, sealed
from robfast.store.logs import Log
from robfast.store.store import Store

COMMIT_SECONDS = 2
COMMIT_BYTES = 2**25


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".draft-{uuid4().hex}")
        try:
            with draft.open("w") as file:
                json.dump(content, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def check_has_no_records(path: Path) -> None:
    if any(path.glob("records-*")):
        raise InputError(f"{path} has records but no {HEADER}; choose another folder")


def write_header(path: Path, header: Header) -> None:
    check_has_no_records(path)
    write_json(path / HEADER, sealed(to_builtins(header, str_keys=True)))


class MemoryWriter:
    def __init__(self, spec: JobSpec, threat: Threat, objective: Objective) -> None:
        self.examples: dict[int, Tensor] = {}
        self.store = Store(spec, threat, objective, self.examples)

    def add(self, records: list[Record], facts: Facts) -> None:
        self.store.facts = [facts]
        for record in records:
            self.store.records[record.id] = record
            if record.adversarial is not None:
                self.examples[record.id] = record.adversarial


class FolderWriter:
    """Commits records soon after they come."""

    def __init__(self, path: Path, keeps_images: bool) -> None:
        self.log = Log(path)
        self.keeps_images = keeps_images
        self.facts: Facts | None = None
        self.last_commit = time.monotonic()
        self.last_call = self.last_commit

    def add(self, records: list[Record], facts: Facts) -> None:
        """Call it after every engine step. It takes the examples out of the records."""
        self.facts = facts
        for record in records:
            self.log.add(record, self.keeps_images)
            record.adversarial = None
        now = time.monotonic()
        next_call = now + (now - self.last_call)
        self.last_call = now
        is_due = self.log.waiting_records and next_call - self.last_commit >= COMMIT_SECONDS
        if is_due or len(self.log.waiting_pixels) >= COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        if self.facts is not None:
            self.log.commit(self.facts)
        self.last_commit = time.monotonic()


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


@contextmanager
def rescue_folder(how_to_go_on: str = "give it as out (--out)") -> Iterator[Path]:
    """A temporary folder. It is kept only if the block fails with finished samples in it."""
    path = Path(mkdtemp(prefix="robfast-"))
    is_kept = False
    try:
        yield path
    except BaseException:
        is_kept = any(path.rglob("records-*"))
        if is_kept:
            note(f"finished samples are kept in {path}; to go on, {how_to_go_on}")
        raise
    finally:
        if not is_kept:
            shutil.rmtree(path)

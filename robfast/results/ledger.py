"""Where a job's finished records go: to memory, or to a folder that a later sitting resumes."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from filelock import FileLock, Timeout

from robfast.engine.job import Record
from robfast.errors import InputError, RobfastError
from robfast.results.folder import Folder, Writer, start_or_resume, writing
from robfast.workers import Workers


class Ledger:
    def __init__(self, finished: dict[int, bool], writer: Writer | None) -> None:
        self.finished, self.writer = finished, writer  # earlier sittings' ids, and if robust
        self.records: list[Record] = []
        self.fallen_before, self.fallen = len(finished) - sum(finished.values()), 0

    def add(self, records: list[Record]) -> None:
        self.records += records
        self.fallen += sum(record.verdict != "robust" for record in records)
        if self.writer:
            self.writer.add(records)

    def progress(self, workers: int) -> tuple[int, int]:
        """The samples finished, and those not robust, taking each worker to be like this one."""
        done = len(self.finished) + workers * len(self.records)
        return done, self.fallen_before + workers * self.fallen


@contextmanager
def memory_ledger(
    identity: Callable[[], dict[str, Any]], provenance: dict[str, Any]
) -> Iterator[Ledger]:
    """If the job is cut short, what it had finished goes to a temporary folder to resume from."""
    ledger, started = Ledger({}, None), time.monotonic()
    try:
        yield ledger
    except BaseException:
        if any(record.correct for record in ledger.records):  # so an attack has finished some
            with suppress(RobfastError, OSError):  # a function has no identity; a disk fills up
                job, path = identity(), Path(mkdtemp(prefix="robfast-"))
                start_or_resume(path, job)
                with closing(Writer(path, True, provenance)) as writer:
                    writer.opened = started
                    writer.add(ledger.records)
                kept = f"{len(ledger.records)} finished samples are kept in {path}"
                print(f"note: {kept}; to go on, give it as out (--out)", file=sys.stderr)
        raise


@contextmanager
def folder_ledger(
    path: Path, identity: dict[str, Any], provenance: dict[str, Any], workers: Workers
) -> Iterator[Ledger]:
    """On leaving it without an error, every worker's records are committed."""

    def claim() -> dict[int, bool]:
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(path / ".lock", timeout=0))
            except Timeout:
                raise InputError(
                    f"another job is writing to {path}; wait for it, or stop it"
                ) from None
            except NotImplementedError:
                pass  # a file system without locks: two jobs would only repeat each other's work
        return start_or_resume(path, identity)

    with ExitStack() as stack:
        finished, writer = workers.lead(claim), Writer(path, identity["images"], provenance)
        stack.callback(writer.close)
        yield Ledger(finished, writer)
        workers.gather(writer.commit)


def finished_folder(path: Path) -> Folder:
    folder = Folder(path)
    if len(folder.records) < folder.count:
        raise InputError(
            f"{path} has only {len(folder.records)} of {folder.count} samples; "
            "run its job again to finish it"
        )
    return folder

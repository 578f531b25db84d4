"""One invocation of a job: open its store, and take the unfinished samples through the stages."""

import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from operator import add
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple
from uuid import uuid4

from robfast.core.record import Passes, Record
from robfast.data.sources import unchanged
from robfast.engine.job import Job
from robfast.engine.tracer import in_order
from robfast.model.fingerprint import fingerprint_of, further_fingerprints
from robfast.model.judge import Judge
from robfast.pipeline.progress import progress_bar
from robfast.pipeline.reuse import EarlierResult, check_resumable
from robfast.pipeline.stages import Runtime, Stage, Stages, through
from robfast.results.folder import HEADER, Folder, finished_folder, write_header
from robfast.results.identity import environment, settings_of, stored_identity
from robfast.results.result import Result, result_of
from robfast.results.store import Store
from robfast.results.stored import source_of
from robfast.results.writers import FolderWriter, MemoryWriter, locked


class Storage(NamedTuple):
    out: Path | None
    keeps_images: bool
    survivors_of: Path | None
    provenance: dict[str, Any]  # the caller's own facts


class Invocation:
    def __init__(
        self, job: Job, model: Judge, runtime: Runtime, storage: Storage, started: float
    ) -> None:
        self.stages, self.model, self.source = Stages(job, model, runtime), model, model.source
        self.job = replace(job, stop_rule=self.stages.job.stop_rule)
        self.storage, self.workers, self.started = storage, runtime.workers, started
        self.settings = settings_of(self.job, model)
        self.provenance = storage.provenance | environment(model.device)
        self.provenance["invocation"] = self.workers.lead(lambda: uuid4().hex)
        self.earlier = storage.survivors_of and EarlierResult(
            storage.survivors_of, self.own_identity, model, self.workers
        )
        self.overhead_before = self.earlier.folder.overhead if self.earlier else Passes()

    @cached_property
    def own_identity(self) -> dict[str, Any]:
        return self.settings | stored_identity(self.job, self.model, self.storage.keeps_images)

    def identity(self) -> dict[str, Any]:
        return self.own_identity | {"survivors_of": self.earlier and self.earlier.folder.identity}

    def fingerprints(self) -> dict[str, Any]:
        """An earlier result's is passed on, so that a report can tell both are of one model."""
        own = self.earlier and self.earlier.folder.fingerprint
        own = own or fingerprint_of(self.model, self.job.threat)
        return {"fingerprint": own} | further_fingerprints(self.model, self.job.threat)

    def facts(self) -> dict[str, Any]:
        facts = self.provenance | self.stages.facts()
        overhead = list(map(add, self.overhead_before, facts["overhead"]))
        return facts | {"overhead": overhead, "seconds": time.monotonic() - self.started}

    def run(self, shows_progress: bool) -> Result:
        if self.storage.out:
            folder = self.into_folder(self.storage.out, shows_progress)
            return result_of(folder, partial(source_of, folder, self.source))
        clean = partial(unchanged, self.source, self.source.checksum())
        writer = MemoryWriter(self.settings, self.job)
        try:
            self.work({}, writer, shows_progress)
        except BaseException:
            if any(record.correct for record in writer.store.records.values()):
                with suppress(Exception):  # the disk may be full, or the model beyond use
                    self.rescue(writer.store)
            raise
        trace = in_order(self.stages.trace) if self.job.trace else None
        return result_of(writer.store, clean, trace)

    def work(
        self, finished: dict[int, bool], writer: MemoryWriter | FolderWriter, shows_progress: bool
    ) -> None:
        """`finished` says of each sample that needs no more work whether it is robust."""
        labels = enumerate(self.source.labels.tolist())
        todo = [Record(index, label) for index, label in labels if index not in finished]
        stages: list[Stage] = [self.stages.clean_pass, self.stages.attack]
        done, fallen, facts = len(finished), len(finished) - sum(finished.values()), self.facts()
        with progress_bar(len(self.source), shows_progress) as show:
            for records in through([self.earlier, *stages] if self.earlier else stages, todo):
                if records:  # each other worker is taken to be like this one
                    done, facts = done + self.workers.count * len(records), self.facts()
                    fallen += self.workers.count * sum(not record.robust for record in records)
                writer.add(records, facts)
                show(done, fallen)

    def into_folder(self, path: Path, shows_progress: bool) -> Folder:
        with ExitStack() as stack:
            finished = self.workers.lead(lambda: self.claim(path, stack))
            writer = FolderWriter(path, self.storage.keeps_images)
            stack.callback(writer.commit)
            if len(finished) < len(self.source):
                self.work(finished, writer, shows_progress)
            self.workers.gather(writer.commit)
        return finished_folder(path)

    def resumed(self, path: Path) -> Folder | None:
        if not (path / HEADER).exists():
            return None
        folder, command = Folder(path), str(self.provenance.get("command"))
        command = command if command.startswith(("robfast evaluate", "robfast curve")) else ""
        check_resumable(folder, self.identity(), self.model, self.job.attacks, command)
        return folder

    def claim(self, path: Path, until: ExitStack) -> dict[int, bool]:
        """Any refusal comes before the first write."""
        identity, folder = self.identity(), self.resumed(path)
        until.enter_context(locked(path))
        if folder := folder or self.resumed(path):  # another job may just have begun it
            return {index: record.robust for index, record in folder.records.items()}
        write_header(path, identity, self.fingerprints())
        return {}

    def rescue(self, store: Store) -> None:
        """What a job in memory had finished goes to a temporary folder, to resume from."""
        identity, fingerprints = self.identity(), {}
        with suppress(Exception, KeyboardInterrupt):  # the model may be what failed
            fingerprints = self.fingerprints()
        write_header(path := Path(mkdtemp(prefix="robfast-")), identity, fingerprints)
        writer = FolderWriter(path, keeps_images=True)
        writer.add(list(store.records.values()), self.facts())
        writer.commit()
        kept = f"{len(store.records)} finished samples are kept in {path}"
        print(f"note: {kept}; to go on, give it as out (--out)", file=sys.stderr)

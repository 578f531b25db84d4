"""One invocation of a job: open its store, and take the unfinished samples through the stages."""

import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from msgspec import structs

from robfast.core.errors import InputError
from robfast.core.job_spec import JobSpec
from robfast.core.record import Passes, Record
from robfast.data.sources import unchanged
from robfast.engine.job import Job
from robfast.engine.tracer import in_order
from robfast.model.fingerprint import Fingerprints, fingerprints_of
from robfast.model.independence import check_still_steady
from robfast.model.judge import Judge
from robfast.pipeline.description import environment, spec_of, with_digests
from robfast.pipeline.progress import progress_bar
from robfast.pipeline.resume import check_resumable
from robfast.pipeline.reuse import EarlierResult
from robfast.pipeline.stages import Runtime, Stage, Stages, through
from robfast.results.findings import due_for_audit
from robfast.results.result import Result, result_of
from robfast.results.stored import source_of
from robfast.store.facts import Facts
from robfast.store.folder import Folder, finished_folder
from robfast.store.formats import HEADER, Header
from robfast.store.store import Store
from robfast.store.writers import FolderWriter, MemoryWriter, locked, rescue_folder, write_header


class Storage(NamedTuple):
    out: Path | None
    keeps_images: bool
    survivors_of: Path | None
    provenance: dict[str, Any]  # the caller's own facts


class Invocation:
    def __init__(
        self, job: Job, judge: Judge, runtime: Runtime, storage: Storage, started: float
    ) -> None:
        self.stages = Stages(job, judge, runtime)
        # As it was asked for, and is stored. `stages.job` is fitted to the model, and is what runs.
        self.job = replace(job, objective=judge.objective, stop_rule=self.stages.job.stop_rule)
        self.judge = judge
        self.source = judge.source
        self.storage = storage
        self.workers = runtime.workers
        self.started = started
        self.has_worked = False  # so the job was not finished already
        self.id = self.workers.lead(lambda: uuid4().hex)
        self.environment = environment(judge.device)
        self.spec = spec_of(self.job, judge, storage.keeps_images)

        self.earlier: EarlierResult | None = None
        self.earlier_overhead = Passes()
        if storage.survivors_of:
            folder = Folder(storage.survivors_of)
            self.earlier = EarlierResult(folder, self.digested_spec, judge, self.workers)
            self.earlier_overhead = folder.overhead

    def run(self, shows_progress: bool) -> Result:
        if self.storage.out:
            return self.run_into_folder(self.storage.out, shows_progress)
        return self.run_in_memory(shows_progress)

    def run_into_folder(self, path: Path, shows_progress: bool) -> Result:
        with ExitStack() as stack:
            finished = self.workers.lead(lambda: self.claim(path, stack))
            writer = FolderWriter(path, self.storage.keeps_images)
            stack.callback(writer.commit)
            if len(finished) < len(self.source):
                self.work(finished, writer, shows_progress)
            self.workers.gather(writer.commit)
            folder = finished_folder(path)
            if due_for_audit(folder.records.values()):
                self.audit_fully(folder, writer)
                self.workers.gather(writer.commit)
                folder = finished_folder(path)
            try:
                self.workers.gather(lambda: check_still_steady(self.judge.probe))
            except InputError:
                writer.log.remove()  # or a report would show verdicts that do not hold
                raise
        return result_of(folder, partial(source_of, folder, self.source))

    def run_in_memory(self, shows_progress: bool) -> Result:
        clean_images = partial(unchanged, self.source, self.source.checksum())
        writer = MemoryWriter(self.spec, self.job.threat, self.job.objective)
        try:
            self.work({}, writer, shows_progress)
            self.audit_fully(writer.store, writer)
        except BaseException:
            # Neither step may hide the job's own error: the disk may be full.
            with ExitStack() as stack:
                with suppress(Exception):
                    self.save_attacked(writer.store, stack.enter_context(rescue_folder()))
                raise
        trace = in_order(self.stages.trace) if self.job.trace else None
        return result_of(writer.store, clean_images, trace)

    def work(
        self, finished: dict[int, bool], writer: MemoryWriter | FolderWriter, shows_progress: bool
    ) -> None:
        """`finished` says of each sample that needs no more work whether it is robust."""
        self.has_worked = True
        labels = self.source.labels.tolist()
        todo = [Record(index, label) for index, label in enumerate(labels) if index not in finished]
        stages: list[Stage] = [self.stages.clean_pass, self.stages.attack]
        if self.earlier:
            stages.insert(0, self.earlier.take_over)

        done = len(finished)
        fallen = done - sum(finished.values())
        facts = self.facts()
        meter = self.stages.meter
        passes = partial(meter.work, self.workers.count) if self.judge.is_random else None
        with progress_bar(len(self.source), shows_progress, passes) as show:
            for records in through(stages, todo):
                if records:
                    if self.earlier:
                        self.earlier.keep_worse_points(records)
                    facts = self.facts()
                    # Each other worker is taken to be like this one.
                    done += self.workers.count * len(records)
                    fallen += self.workers.count * sum(not record.robust for record in records)
                    meter.finish(records)
                writer.add(records, facts)
                show(done, fallen)

    def audit_fully(self, store: Store, writer: MemoryWriter | FolderWriter) -> None:
        for records in self.stages.full_audit(list(store.records.values())):
            writer.add(records, self.facts())

    def facts(self) -> Facts:
        """As they stand now."""
        known: dict[str, Any] = self.environment | self.stages.facts()
        forwards, backwards = known.pop("overhead")
        before = self.earlier_overhead
        return Facts(
            invocation=self.id,
            seconds=time.monotonic() - self.started,
            overhead=(before.forwards + forwards, before.backwards + backwards),
            provenance=self.storage.provenance,
            revision=self.spec.revision,
            **known,
        )

    @cached_property
    def digested_spec(self) -> JobSpec:
        return with_digests(self.spec, self.job, self.judge)

    def stored_spec(self) -> JobSpec:
        earlier = self.earlier.folder.spec if self.earlier else None
        return structs.replace(self.digested_spec, survivors_of=earlier)

    def fingerprints(self) -> Fingerprints:
        """An earlier result's is passed on, so that a report can tell both are of one model."""
        earlier = self.earlier.folder.fingerprints.model if self.earlier else None
        return fingerprints_of(self.judge, self.job.threat, earlier)

    def claim(self, path: Path, until: ExitStack) -> dict[int, bool]:
        """Locks the folder, and says of each finished sample whether it is robust. Any refusal
        comes before the first write."""
        spec = self.stored_spec()
        folder = self.begun_folder(path, spec)
        until.enter_context(locked(path))
        folder = folder or self.begun_folder(path, spec)  # another job may just have begun it
        if folder:
            return {index: record.robust for index, record in folder.records.items()}
        write_header(path, Header(spec, self.fingerprints()))
        return {}

    def begun_folder(self, path: Path, spec: JobSpec) -> Folder | None:
        if not (path / HEADER).exists():
            return None
        folder = Folder(path)
        check_resumable(folder, spec, self.judge)
        return folder

    def save_attacked(self, store: Store, path: Path) -> None:
        """Writes what a job in memory has finished, if that is more than the clean pass."""
        records = list(store.records.values())
        if not any(record.correct or record.has_worst_point for record in records):
            return
        spec = self.stored_spec()
        fingerprints = Fingerprints()
        with suppress(Exception, KeyboardInterrupt):  # the model may be what failed
            fingerprints = self.fingerprints()
        write_header(path, Header(spec, fingerprints))
        writer = FolderWriter(path, keeps_images=True)
        writer.add(records, self.facts())
        writer.commit()

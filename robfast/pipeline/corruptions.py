"""A corruption job's stages: check the model, resume the folder, and classify what is left."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import structs
from rich.console import Console
from rich.progress import track

from robfast.core.errors import InputError
from robfast.data.corrupted import Corrupted
from robfast.data.sources import Source
from robfast.model.fingerprint import fingerprint_of, has_same_outputs, weights_digest
from robfast.model.independence import FoundRandom
from robfast.model.judge import Judge
from robfast.results.identity import SHOWN_OF_A_DIGEST
from robfast.store.corruptions import (
    CorruptionHeader,
    CorruptionRecord,
    CorruptionSpec,
    CorruptionStore,
    read_corruptions,
)
from robfast.store.formats import HEADER
from robfast.store.writers import check_has_no_records, locked, rescue_folder


def with_full_batch_checked(judge: Judge) -> Judge:
    """As an evaluation does after its clean pass."""
    first_batch = range(min(judge.batch.rows, len(judge.source)))
    try:
        judge.check_places(judge.clean_pass(first_batch).witnesses)
    except FoundRandom:
        return judge.as_random()
    return judge


def count_correct(judge: Judge, source: Source, title: str) -> int:
    """A tie goes to the first class, as in RobustBench."""
    correct = 0
    for ids, images in source.batches(range(len(source)), judge.batch.rows):
        if images.shape[1:] != judge.source.shape:
            raise InputError(f"the images of {title} have another size than the first kind's")
        outputs = judge.outputs(images)
        if not outputs.amax(1).isfinite().all():
            raise InputError(
                f"the model's logits are NaN or infinite on {title}; check its weights and "
                "normalisation"
            )
        correct += int((outputs.argmax(1).cpu() == source.labels[ids]).sum())
    return correct


def header_of(judge: Judge, data: Corrupted) -> CorruptionHeader:
    mean, std = judge.normalisation or (None, None)
    suite = data.suite
    spec = CorruptionSpec(
        data=suite.name,
        n=len(data.labels),
        weights=weights_digest(judge),
        mean=mean,
        std=std,
        kinds=None if suite.is_published else suite.kinds,
        severities=None if suite.is_published else suite.severities,
        own_set=suite.is_own,
    )
    fingerprint = fingerprint_of(judge, judge.probe.threat)
    return CorruptionHeader(spec, judge.classes, judge.is_random, fingerprint)


def new_records(
    judge: Judge, data: Corrupted, store: CorruptionStore, shows_progress: bool
) -> Iterator[CorruptionRecord]:
    finished = {(record.kind, record.severity) for record in store.records}
    parts = [part for part in data.suite.parts if part not in finished]
    console = Console(stderr=True)
    is_shown = shows_progress and (console.is_terminal or console.is_jupyter)
    for kind, severity in track(parts, "", console=console, transient=True, disable=not is_shown):
        started = time.monotonic()
        judge.seed_draws(kind, severity)  # so that a resumed job draws the same
        title = f"{kind} at severity {severity}"
        correct = count_correct(judge, data.source(kind, severity), title)
        yield CorruptionRecord(kind, severity, correct, time.monotonic() - started)


def with_digest(record: CorruptionRecord, data: Corrupted) -> CorruptionRecord:
    return structs.replace(record, digest=data.digest(record.kind, record.severity))


def differences(ours: CorruptionSpec, theirs: CorruptionSpec) -> str:
    changes = []
    for name, here in structs.asdict(ours).items():
        there = getattr(theirs, name)
        if name == "weights":
            if not (here and there):
                continue  # a function has none to compare
            here = here[:SHOWN_OF_A_DIGEST]
            there = there[:SHOWN_OF_A_DIGEST]
        if name in ("kinds", "severities"):
            here = ", ".join(map(str, here or ["all"]))
            there = ", ".join(map(str, there or ["all"]))
        if here != there:
            changes.append(f"{name} {there} there, {here} here")
    return "; ".join(changes)


def resumed(path: Path, judge: Judge, data: Corrupted) -> CorruptionStore:
    """What the folder has of this very job. It refuses any other."""
    header = header_of(judge, data)
    if not (path / HEADER).exists():
        check_has_no_records(path)
        return CorruptionStore(header)
    store = read_corruptions(path)
    changes = differences(header.identity, store.header.identity)
    if changes:
        raise InputError(f"{path} holds another job ({changes}); choose another folder")
    for record in store.records:
        if record != with_digest(record, data):
            raise InputError(
                f"{path} was made from other images or labels of {record.kind} at severity "
                f"{record.severity}; choose another folder"
            )
    fingerprint = store.header.fingerprint
    if not (fingerprint and has_same_outputs(judge, judge.probe.threat, fingerprint)):
        raise InputError(
            f"{path} was made with another model: its outputs differ. If its code or "
            "preprocessing has changed, measure it afresh in another folder"
        )
    return store


def into_folder(judge: Judge, data: Corrupted, path: Path, shows_progress: bool) -> CorruptionStore:
    with locked(path):
        store = resumed(path, judge, data)
        for record in new_records(judge, data, store, shows_progress):
            store.records.append(with_digest(record, data))
            store.write(path)
    return store


def in_memory(judge: Judge, data: Corrupted, shows_progress: bool) -> CorruptionStore:
    """If it is cut short, what it had finished goes to a temporary folder, to resume from."""
    store = CorruptionStore(header_of(judge, data))
    with rescue_folder() as path:
        try:
            for record in new_records(judge, data, store, shows_progress):
                store.records.append(record)
        except BaseException:
            if store.records:
                with suppress(Exception):  # the disk may be full, or the data beyond reading
                    store.records = [with_digest(record, data) for record in store.records]
                    store.write(path)
            raise
    return store

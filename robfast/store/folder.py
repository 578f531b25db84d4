"""Opens a results folder: job.json, and each worker's records. docs/formats.md has the format."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from msgspec import convert

from robfast.core.errors import InputError, first_line
from robfast.core.norms import THREATS
from robfast.core.record import Note, Record
from robfast.data.sources import Source
from robfast.store import migrations
from robfast.store.audits import read_audit
from robfast.store.examples import Place, StoredExamples
from robfast.store.facts import Facts
from robfast.store.formats import (
    CORRUPTIONS,
    HEADER,
    VERSION,
    Commit,
    Header,
    StoredRecord,
    is_intact,
    reading,
)
from robfast.store.logs import ExampleInFile, read_log
from robfast.store.store import Store

HEADER_FIX = "restore it, or run the job again in another folder"


def newer_format(path: Path, version: int) -> InputError:
    return InputError(f"{path} has a newer format ({version}); upgrade robfast to read it")


def read_header_content(path: Path) -> dict[str, Any]:
    """Of any kind of job, with a `version` that this release knows."""
    file = path / HEADER
    if not file.is_file():
        raise InputError(f"{path} is not a results folder: it has no {HEADER}")
    with reading(file):
        text = file.read_bytes()
    try:
        content: dict[str, Any] = json.loads(text)
        version = convert(content["version"], int)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a results folder: {first_line(error)}") from None
    if version > VERSION:
        raise newer_format(path, version)
    return content


def read_header(path: Path) -> tuple[Header, int]:
    """And the version in which it was written."""
    content = read_header_content(path)
    version = content["version"]
    if content.get("kind") == CORRUPTIONS:
        raise InputError(
            f"{path} holds a corruption job, which has no attack and no examples; "
            "`robfast report` shows it"
        )
    with reading(path / HEADER, HEADER_FIX):
        if version < VERSION:
            content = migrations.migrated_header(content)
        elif not is_intact(content):
            raise ValueError("it is not as it was written")
        return convert(content, Header), version


def replaces(record: Record, known: Record) -> bool:
    """A full audit searches a survivor again, and where locks fail two jobs may both finish a
    sample. The worse case stands, or else the one that was audited."""
    if record.broken != known.broken:
        return record.broken
    return Note.AUDITED in record.notes - known.notes


class Folder(Store):
    """As it was when it was opened."""

    examples: StoredExamples

    def __init__(self, path: Path) -> None:
        header, version = read_header(path)
        spec = header.identity
        with reading(path / HEADER, HEADER_FIX):  # each refuses values that it cannot take
            objective = spec.objective()
            threat = spec.threat() if spec.norm in THREATS else None
            self.normalisation = spec.normalisation()
        if threat is None or objective is None:
            raise newer_format(path, version)

        self.path = path
        self.count = spec.n
        self.shape = torch.Size(spec.shape)
        self.fingerprints = header.fingerprints
        examples = StoredExamples(path, self.shape)
        super().__init__(spec, threat, objective, examples)
        for log in sorted(path.resolve().glob("records-*")):
            with reading(log):
                if log.suffix == ".jsonl":
                    self.read_worker(log, read_log(log, version))
                elif log.suffix == ".sqlite":
                    self.read_worker(log, migrations.read_database(log))
        self.audit = read_audit(path, spec, self.records)

    def read_worker(self, log: Path, commits: Iterable[Commit]) -> None:
        facts: dict[str, Any] = {}
        has_commits = False
        for commit in commits:
            has_commits = True
            facts |= commit.facts
            for stored in commit.records:
                self.add(stored, log)
        if has_commits:
            facts.setdefault("revision", self.spec.revision)  # older logs name none
            self.facts.append(convert(facts, Facts))

    def add(self, stored: StoredRecord, log: Path) -> None:
        if stored.id >= self.count:
            raise ValueError(f"there is no sample {stored.id}")
        record = stored.record()
        known = self.records.get(record.id)
        if known is None or replaces(record, known):
            self.records[record.id] = record
            if record.broken or record.has_worst_point:
                self.examples.places[record.id] = self.place_of(stored, log)

    def place_of(self, stored: StoredRecord, log: Path) -> Place | None:
        if not self.spec.keeps_images:
            return None
        if log.suffix == ".sqlite":
            return migrations.ExampleInDatabase(log, stored.id)
        if stored.example is None:
            raise ValueError(f"sample {stored.id} has no example")
        return ExampleInFile(log, stored.example, stored.checksum)

    def check_examples(self, source: Source, ids: Iterable[int]) -> None:
        """For damage that reading these examples would not show."""
        for index in ids:
            self.examples.check_against_record(self.records[index], self.threat, source)

    @property
    def is_finished(self) -> bool:
        return len(self.records) == self.count


def finished_folder(path: Path) -> Folder:
    folder = Folder(path)
    if not folder.is_finished:
        raise InputError(
            f"{path} has only {len(folder.records)} of {folder.count} samples; "
            "run its job again to finish it"
        )
    return folder


def at_one_radius(path: Path) -> Folder:
    folder = finished_folder(path)
    if folder.is_curve:
        raise InputError(
            f"{path} holds a curve, which has no one radius; `robfast export` lists its distances"
        )
    return folder

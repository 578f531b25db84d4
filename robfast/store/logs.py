"""A worker's files in a results folder: a log of records, and their examples. They are only
appended to, and by that worker alone, so they need no lock, and reading them changes nothing."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from msgspec import convert, to_builtins

from robfast.core.errors import writing
from robfast.core.record import Record
from robfast.store import migrations
from robfast.store.facts import Facts
from robfast.store.formats import Commit, StoredRecord, is_intact, sealed


def examples_beside(log: Path) -> Path:
    return log.with_name(log.name.replace("records", "examples")).with_suffix(".f32")


class ExampleInFile(NamedTuple):
    log: Path
    offset: int
    checksum: int | None  # older folders have none

    @property
    def file(self) -> Path:
        return examples_beside(self.log)

    def read(self, size: int) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.read(size)


def append(path: Path, data: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Log:
    """It makes its files with the first commit."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"records-{time.time_ns()}-{uuid4().hex[:8]}.jsonl"
        self.waiting_records: list[StoredRecord] = []
        self.waiting_pixels = bytearray()
        self.written_bytes = 0  # of examples
        self.written_facts: dict[str, Any] = {}
        self.last_checksum = 0

    def add(self, record: Record, keeps_example: bool) -> None:
        stored = StoredRecord.of(record)
        if record.adversarial is not None and keeps_example:
            pixels = record.adversarial.numpy().astype("<f4", copy=False).tobytes()
            stored.example = self.written_bytes + len(self.waiting_pixels)
            stored.checksum = zlib.crc32(pixels)
            self.waiting_pixels += pixels
        self.waiting_records.append(stored)

    def commit(self, facts: Facts) -> None:
        """The examples go first, so that a whole line never names one that is missing."""
        records = self.waiting_records
        pixels = self.waiting_pixels
        self.waiting_records = []
        self.waiting_pixels = bytearray()
        if pixels:
            append(examples_beside(self.path), bytes(pixels))
            self.written_bytes += len(pixels)
        if records:
            self.append_line(to_builtins(facts), records)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        examples_beside(self.path).unlink(missing_ok=True)

    def append_line(self, facts: dict[str, Any], records: list[StoredRecord]) -> None:
        known = self.written_facts
        news = {
            key: value for key, value in facts.items() if key not in known or known[key] != value
        }
        line = sealed(to_builtins(Commit(news, records), str_keys=True), self.last_checksum)
        append(self.path, json.dumps(line).encode() + b"\n")
        self.written_facts = facts
        self.last_checksum = line["checksum"]


def read_log(path: Path, folder_version: int) -> Iterator[Commit]:
    last_checksum = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.endswith(b"\n") and line.startswith((b"{", b"\0")):
                return  # its worker is writing it, or was killed then
            content = json.loads(line)
            if migrations.is_old_line(content, folder_version):
                content = migrations.migrated_line(content)
            elif is_intact(content, last_checksum):
                last_checksum = content["checksum"]
            else:
                raise ValueError(f"line {number} is not as it was written")
            yield convert(content, Commit)

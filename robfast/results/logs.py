"""A worker's files in a results folder. They are only appended to, and by that worker alone, so
they need no lock, and reading them changes nothing. docs/formats.md has the format."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from robfast.core.errors import writing
from robfast.core.record import Note, Record
from robfast.results.damage import RECORD, check_keys

FIELDS = "id label verdict attack target margin forwards backwards had_slope".split()  # noqa: SIM905
OPTIONAL = "distance", "hits", "measured"


class Place(NamedTuple):
    """Of an example."""

    read: Callable[[int], bytes]  # so many bytes of it
    checksum: int | None = None  # older folders have none


class Commit(NamedTuple):
    facts: dict[str, Any]
    records: list[Record]
    pixels: dict[int, Place]  # by id


def append(path: Path, data: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def examples_beside(log: Path) -> Path:
    return log.with_name(log.name.replace("records", "examples")).with_suffix(".f32")


class Log:
    """It makes its files with the first commit."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"records-{time.time_ns()}-{uuid4().hex[:8]}.jsonl"
        self.rows: list[dict[str, Any]] = []
        self.pixels, self.written = bytearray(), 0
        self.facts: dict[str, Any] = {}

    def add(self, record: Record, keeps_example: bool) -> None:
        row = {name: getattr(record, name) for name in FIELDS}
        row["notes"] = sorted(note.name.lower() for note in record.notes)
        row |= {name: value for name in OPTIONAL if (value := getattr(record, name)) is not None}
        if record.adversarial is not None and keeps_example:
            pixels = record.adversarial.numpy().astype("<f4", copy=False).tobytes()
            row |= {"example": self.written + len(self.pixels), "checksum": zlib.crc32(pixels)}
            self.pixels += pixels
        self.rows.append(row)

    def commit(self, facts: dict[str, Any]) -> None:
        """The examples first, so that a whole line never names one that is missing."""
        rows, pixels, self.rows, self.pixels = self.rows, self.pixels, [], bytearray()
        if pixels:
            append(examples_beside(self.path), bytes(pixels))
            self.written += len(pixels)
        if rows:
            news = {k: v for k, v in facts.items() if k not in self.facts or self.facts[k] != v}
            append(self.path, json.dumps({"facts": news, "records": rows}).encode() + b"\n")
            self.facts = facts


def read_bytes(path: Path, offset: int, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(count)


def read_log(path: Path) -> Iterator[Commit]:
    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") and line.startswith((b"{", b"\0")):
                return  # its worker is writing it, or was killed then
            commit, records, pixels = json.loads(line), [], dict[int, Place]()
            for row in commit["records"]:
                check_keys(row, RECORD)
                notes = {Note[name.upper()] for name in row["notes"]}
                fields = {name: row[name] for name in FIELDS} | {n: row.get(n) for n in OPTIONAL}
                records.append(Record(**fields, notes=notes))
                if "example" in row:
                    read = partial(read_bytes, examples_beside(path), row["example"])
                    pixels[row["id"]] = Place(read, row.get("checksum"))
            yield Commit(commit["facts"], records, pixels)

"""The results folder of a corruption job. docs/formats.md has the format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct, convert, to_builtins

from robfast.core.errors import InputError
from robfast.data.corrupted import SUITES_BY_NAME, Choice, Suite
from robfast.model.fingerprint import Fingerprint
from robfast.store import migrations
from robfast.store.folder import HEADER_FIX, read_header_content
from robfast.store.formats import CORRUPTIONS, HEADER, Count, is_intact, reading, sealed
from robfast.store.writers import write_json

RECORDS = "records-corruptions.json"


class CorruptionSpec(Struct, frozen=True, omit_defaults=True):
    """What job this is. Each record has the digest of its own images."""

    data: str  # the set's name
    n: int
    weights: str | None  # None for a function
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    # A standard set that is taken whole has none of these.
    kinds: tuple[str, ...] | None = None
    severities: tuple[int, ...] | None = None
    own_set: bool = False

    def suite(self) -> Suite:
        if self.own_set:
            return Suite(self.data, self.kinds or (), self.severities or (), is_own=True)
        return SUITES_BY_NAME[self.data].narrowed(Choice(self.kinds, self.severities))


class CorruptionHeader(Struct, frozen=True, tag_field="kind", tag=CORRUPTIONS):
    """job.json"""

    identity: CorruptionSpec
    classes: int
    random_model: bool
    fingerprint: Fingerprint | None


class CorruptionRecord(Struct, frozen=True):
    """The images of one kind and severity."""

    kind: str
    severity: int
    correct: Count
    seconds: float | None  # None in a board of version 1
    digest: str = ""  # of the images and labels; it takes time, so a job in memory has none


@dataclass
class CorruptionStore:
    header: CorruptionHeader
    records: list[CorruptionRecord] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """The records' checksum goes on from the header's, so that they fit no other."""
        header = sealed(to_builtins(self.header))
        if not (path / RECORDS).exists():
            write_json(path / HEADER, header)
        records = sealed({"records": to_builtins(self.records)}, header["checksum"])
        write_json(path / RECORDS, records)


def holds_corruptions(path: Path) -> bool:
    return (path / HEADER).is_file() and read_header_content(path).get("kind") == CORRUPTIONS


def read_corruptions(path: Path) -> CorruptionStore:
    header = read_header_content(path)
    if header.get("kind") != CORRUPTIONS:
        raise InputError(f"{path} holds another job (an attack); choose another folder")
    with reading(path / HEADER, HEADER_FIX):
        if not is_intact(header):
            raise ValueError("it is not as it was written")
        store = CorruptionStore(convert(header, CorruptionHeader))
    if (path / RECORDS).exists():
        with reading(path / RECORDS):
            content = json.loads((path / RECORDS).read_bytes())
            if not is_intact(content, header["checksum"]):
                raise ValueError("it is not as it was written")
            store.records = convert(content["records"], list[CorruptionRecord])
    return store


def read_board_file(file: Path) -> tuple[dict[str, Any], CorruptionStore]:
    """A model's file in a board of version 1: the fields of its `Entry`, and its figures."""
    with reading(file):
        entry, header, records = migrations.migrated_corruptions(json.loads(file.read_bytes()))
        return entry, CorruptionStore(
            convert(header, CorruptionHeader), convert(records, list[CorruptionRecord])
        )

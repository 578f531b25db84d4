"""The files of a results folder as types, which docs/formats.md describes.

They are parsed by `json`, since a margin may be `Infinity`, and then checked by msgspec."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from msgspec import Meta, Struct

from robfast.core.errors import InputError, RobfastError, first_line
from robfast.core.job_spec import JobSpec
from robfast.core.record import Note, Record
from robfast.model.fingerprint import Fingerprints

VERSION = 3
HEADER = "job.json"
CORRUPTIONS = "corruptions"  # the `kind` in the header of such a job; an attack's has none

Count = Annotated[int, Meta(ge=0)]
VerdictName = Literal["wrong", "robust", "broken", "thin"]


class Header(Struct, frozen=True):
    """job.json"""

    identity: JobSpec
    fingerprints: Fingerprints


class StoredRecord(Struct, kw_only=True, omit_defaults=True):
    """A `Record`, which explains the fields, and where its example is."""

    id: Count
    label: int
    verdict: VerdictName
    attack: str | None
    target: int | None
    margin: float
    forwards: Count
    backwards: Count
    had_slope: bool | None
    notes: list[str]
    proxy: Count | None = None
    distance: int | float | None = None
    hits: list[str] | None = None
    measured: list[Any] | None = None
    example: Count | None = None  # its offset in the worker's file of examples
    checksum: int | None = None  # of the example; older folders have none

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(
            id=record.id,
            label=record.label,
            verdict=cast(VerdictName, record.verdict),
            attack=record.attack,
            target=record.target,
            margin=record.margin,
            forwards=record.forwards,
            backwards=record.backwards,
            had_slope=record.had_slope,
            notes=sorted(note.name.lower() for note in record.notes),
            proxy=record.proxy,
            distance=record.distance,
            hits=None if record.hits is None else list(record.hits),
            measured=None if record.measured is None else list(record.measured),
        )

    def record(self) -> Record:
        return Record(
            id=self.id,
            label=self.label,
            verdict=self.verdict,
            attack=self.attack,
            target=self.target,
            margin=self.margin,
            forwards=self.forwards,
            backwards=self.backwards,
            had_slope=self.had_slope,
            notes={Note[name.upper()] for name in self.notes},
            proxy=self.proxy,
            distance=self.distance,
            hits=self.hits,
            measured=self.measured,
        )


class Commit(Struct):
    """A line of a worker's log."""

    facts: dict[str, Any]  # those fields of `Facts` that are new or changed
    records: list[StoredRecord]


def checksum_of(content: dict[str, Any], previous: int = 0) -> int:
    """Of all but its own `checksum`, whatever the spacing and the order of keys."""
    covered = {key: value for key, value in content.items() if key != "checksum"}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode(), previous)


def sealed(content: dict[str, Any], previous: int = 0) -> dict[str, Any]:
    """With its version and checksum. A line's checksum goes on from the `previous` line's, so that
    a lost line shows too."""
    versioned = {"version": VERSION} | content
    return versioned | {"checksum": checksum_of(versioned, previous)}


def is_intact(content: dict[str, Any], previous: int = 0) -> bool:
    return content.get("checksum") == checksum_of(content, previous)


@contextmanager
def reading(path: Path, fix: str = "remove it and run the job again") -> Iterator[None]:
    """Turns any failure to read a file into one line that names it."""
    try:
        yield
    except OSError as error:  # says nothing of the file's content
        raise RobfastError(f"cannot read {path}: {error}; mend that and try again") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        what = f"at the key {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged ({what}); {fix}") from None

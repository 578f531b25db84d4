"""A results folder: job.json, and a SQLite file of records for each worker of each sitting.

No file has two writers, since cluster file systems lock badly. docs/results.md has the format.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from robfast.attacks.run import Note
from robfast.engine.job import Record
from robfast.errors import InputError, RobfastError, first_line
from robfast.results.identity import differences

VERSION = 1
COMMIT_SECONDS = 2
COMMIT_BYTES = 2**25
COLUMNS = "id, verdict, attack, target, margin, forwards, backwards, had_slope, notes, overhead"
SCHEMA = f"""
PRAGMA page_size = 16384;
BEGIN;
PRAGMA user_version = {VERSION};
CREATE TABLE samples (
    id INTEGER PRIMARY KEY, verdict TEXT NOT NULL, attack TEXT, target INTEGER, margin REAL,
    forwards INTEGER NOT NULL, backwards INTEGER NOT NULL, had_slope INTEGER,
    notes TEXT NOT NULL, overhead INTEGER NOT NULL
);
CREATE TABLE images (id INTEGER PRIMARY KEY, pixels BLOB NOT NULL);
CREATE TABLE sitting (id INTEGER PRIMARY KEY, provenance TEXT NOT NULL);
COMMIT;
"""


def as_row(r: Record) -> tuple[Any, ...]:
    notes = ",".join(sorted(note.name.lower() for note in r.notes))
    return (
        r.id,
        r.verdict,
        r.attack,
        r.target,
        r.margin,
        r.forwards,
        r.backwards,
        r.had_slope,
        notes,
        r.overhead,
    )


def from_row(row: tuple[Any, ...]) -> Record:
    index, verdict, attack, target, margin, forwards, backwards, had_slope, notes, overhead = row
    correct, broken = {"wrong": (False, False), "robust": (True, False)}.get(verdict, (True, True))
    record = Record(
        index, forwards, backwards, correct, broken, verdict == "thin", attack, target, margin
    )
    record.had_slope, record.overhead = None if had_slope is None else bool(had_slope), overhead
    record.notes = {Note[name.upper()] for name in notes.split(",") if name}
    return record


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise RobfastError(
            f"cannot write {path}: {first_line(error)}; mend that and run the same job again"
        ) from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with (draft := path.with_name(f".draft-{uuid4().hex}")).open("w") as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Writable where it may be, so that SQLite can undo the transaction of a killed worker."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=rw", 60, uri=True)) as db:
            db.execute("PRAGMA trusted_schema = OFF")
            yield db
    except (sqlite3.Error, ValueError, KeyError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); remove it and run the job again"
        ) from None


class Folder(Mapping[int, Tensor]):
    """A folder as it was when it was opened. As a mapping, it has the adversarial images."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            header = json.loads((path / "job.json").read_bytes())
            if header["version"] != VERSION:
                raise InputError(
                    f"{path} has format {header['version']}; upgrade robfast to read it"
                )
            self.identity: dict[str, Any] = header["identity"]
            self.count, self.shape = int(self.identity["n"]), torch.Size(self.identity["shape"])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a results folder: {first_line(error)}") from None
        self.records: dict[int, Record] = {}
        self.homes: dict[int, Path] = {}
        self.sittings: list[dict[str, Any]] = []
        for file in sorted(path.glob("records-*.sqlite")):
            self.read(file)

    def read(self, file: Path) -> None:
        with reading(file) as db:
            if db.execute("PRAGMA user_version").fetchone()[0] == 0:
                return  # its worker was killed before it had made the tables
            # One transaction, so that a running job's commit cannot fall between the queries.
            db.execute("BEGIN")
            self.sittings += [
                json.loads(text) for (text,) in db.execute("SELECT provenance FROM sitting")
            ]
            for record in map(from_row, db.execute(f"SELECT {COLUMNS} FROM samples")):
                if not 0 <= record.id < self.count:
                    raise ValueError(f"there is no sample {record.id}")
                # Where locks fail, two jobs may both finish a sample. The worse case stands.
                if record.id not in self.records or (record.broken and record.id not in self.homes):
                    self.records[record.id] = record
                    if record.broken:
                        self.homes[record.id] = file

    def __getitem__(self, index: int) -> Tensor:
        if not self.identity["images"]:
            raise InputError(f"{self.path} was written without its adversarial images")
        with reading(self.homes[index]) as db:
            row = db.execute("SELECT pixels FROM images WHERE id = ?", (index,)).fetchone()
            if row is None:
                raise ValueError(f"sample {index} has no image")
            return torch.from_numpy(
                np.frombuffer(row[0], "<f4").reshape(self.shape).astype(np.float32)
            )

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self.homes))

    def __contains__(self, index: object) -> bool:
        return index in self.homes

    def __len__(self) -> int:
        return len(self.homes)


def start_or_resume(path: Path, identity: dict[str, Any]) -> dict[int, bool]:
    """The ids that are finished already, and whether each is robust."""
    if not (path / "job.json").exists():
        if any(path.glob("records-*.sqlite")):
            raise InputError(f"{path} has records but no job.json; choose another folder")
        write_json(path / "job.json", {"version": VERSION, "identity": identity})
    folder = Folder(path)
    if changed := differences(identity, folder.identity, (k for k in identity if k != "revision")):
        raise InputError(f"{path} holds another job ({changed}); choose another folder")
    if identity["revision"] != folder.identity["revision"] and len(folder.records) < folder.count:
        raise InputError(
            f"{path} was begun with another revision of the attack; finish it with the robfast "
            "that began it, or choose another folder"
        )
    return {index: record.verdict == "robust" for index, record in folder.records.items()}


class Writer:
    """Commits records soon after they come. It makes its file with the first of them."""

    def __init__(self, path: Path, keeps_images: bool, provenance: dict[str, Any]) -> None:
        self.file = path / f"records-{time.time_ns()}-{uuid4().hex[:8]}.sqlite"
        self.keeps_images, self.provenance = keeps_images, provenance
        self.db: sqlite3.Connection | None = None
        self.rows: list[tuple[Any, ...]] = []
        self.images: list[tuple[int, bytes]] = []
        self.opened = self.committed = self.called = time.monotonic()

    def add(self, records: list[Record]) -> None:
        """Call it after every tick. It takes the images out of the records."""
        for record in records:
            if record.adversarial is not None and self.keeps_images:
                self.images.append(
                    (record.id, record.adversarial.numpy().astype("<f4", copy=False).tobytes())
                )
            self.rows.append(as_row(record))
            record.adversarial = None
        now = time.monotonic()
        next_call, self.called = now + (now - self.called), now
        is_large = self.images and len(self.images) * len(self.images[0][1]) >= COMMIT_BYTES
        if is_large or next_call - self.committed >= COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        rows, images, self.rows, self.images = self.rows, self.images, [], []
        if not rows:
            return
        provenance = json.dumps(self.provenance | {"seconds": time.monotonic() - self.opened})
        with writing(self.file):
            if self.db is None:
                self.db = sqlite3.connect(self.file, 60)
                self.db.executescript(SCHEMA)
            with self.db:
                self.db.executemany("INSERT INTO samples VALUES (?,?,?,?,?,?,?,?,?,?)", rows)
                self.db.executemany("INSERT INTO images VALUES (?,?)", images)
                self.db.execute("REPLACE INTO sitting VALUES (0, ?)", (provenance,))
        self.committed = time.monotonic()

    def close(self) -> None:
        try:
            self.commit()
        finally:
            if self.db is not None:
                self.db.close()

"""Reads a worker's SQLite file of format 1 as if it were a log. docs/formats.md has the format."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from robfast.core.record import Note, Record
from robfast.results.logs import Commit, Place

COLUMNS = "id", "verdict", "attack", "target", "margin", "forwards", "backwards"


def migrated(identity: dict[str, Any]) -> dict[str, Any]:
    earlier = identity.get("survivors_of")
    implied = {"norm": "Linf", "goal": "untargeted", "mean": None, "std": None, "bounds": None}
    return implied | identity | {"survivors_of": earlier and migrated(earlier)}


@contextmanager
def opened(path: Path) -> Iterator[sqlite3.Connection]:
    """Without locks, which some file systems lack, unless a cut-off commit must be undone."""
    mode = "mode=rw" if Path(f"{path}-journal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", 60, uri=True)) as db:
            db.execute("PRAGMA trusted_schema = OFF")
            db.row_factory = sqlite3.Row
            yield db
    except sqlite3.Error as error:
        is_damage = error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
        raise (ValueError if is_damage else OSError)(error) from None


def read_pixels(path: Path, index: int, _: int) -> bytes:
    with opened(path) as db:
        row = db.execute("SELECT pixels FROM images WHERE id = ?", (index,)).fetchone()
    return bytes(row["pixels"] if row else b"")


def read_database(path: Path) -> Iterator[Commit]:
    with opened(path) as db:
        if db.execute("PRAGMA user_version").fetchone()["user_version"] == 0:
            return  # its worker was killed before it had made the tables
        rows = db.execute("SELECT * FROM samples").fetchall()
        sittings = db.execute("SELECT provenance FROM sitting").fetchall()
    records = [Record(label=-1, **{name: row[name] for name in COLUMNS}) for row in rows]
    for record, row in zip(records, rows, strict=True):
        record.had_slope = None if row["had_slope"] is None else bool(row["had_slope"])
        record.notes = {Note[name.upper()] for name in row["notes"].split(",") if name}
    for sitting in sittings:  # one, or none if nothing was committed
        facts = json.loads(sitting["provenance"])
        facts |= {"invocation": facts.pop("sitting"), "overhead": (0, 0)}  # it is in the records
        facts["random_model"] = any(Note.RANDOM_MODEL in record.notes for record in records)
        pixels = {r.id: Place(partial(read_pixels, path, r.id)) for r in records if r.broken}
        yield Commit(facts, records, pixels)

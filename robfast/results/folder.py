"""A results folder: job.json, and each worker's records. docs/results.md has the format."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from robfast.core.classification import stored_objective
from robfast.core.errors import InputError, RobfastError, first_line, writing
from robfast.core.norms import THREATS
from robfast.model.fingerprint import Fingerprint
from robfast.results.format_1 import migrated, read_database
from robfast.results.logs import read_log
from robfast.results.store import Store

VERSION = 2
HEADER = "job.json"
READERS = {".jsonl": read_log, ".sqlite": read_database}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with (draft := path.with_name(f".draft-{uuid4().hex}")).open("w") as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def write_header(path: Path, identity: dict[str, Any], fingerprint: Fingerprint | None) -> None:
    if any(path.glob("records-*")):
        raise InputError(f"{path} has records but no {HEADER}; choose another folder")
    header = {"version": VERSION, "identity": identity, "fingerprint": fingerprint}
    write_json(path / HEADER, header)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # says nothing of the file's content
        raise RobfastError(f"cannot read {path}: {error}; mend that and try again") from None
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); remove it and run the job again"
        ) from None


class StoredExamples(Mapping[int, Tensor]):
    """Reads each when it is asked for."""

    def __init__(self, path: Path, shape: torch.Size, are_kept: bool) -> None:
        self.path, self.shape, self.are_kept = path, shape, are_kept
        self.places: dict[int, tuple[Path, Callable[[int], bytes] | None]] = {}

    def __getitem__(self, index: int) -> Tensor:
        if not self.are_kept:
            raise InputError(f"{self.path} was written without its adversarial images")
        file, read = self.places[index]
        with reading(file):
            pixels = np.frombuffer(read(4 * self.shape.numel()) if read else b"", "<f4")
            return torch.from_numpy(pixels.reshape(self.shape).astype(np.float32))

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self.places))

    def __len__(self) -> int:
        return len(self.places)


class Folder(Store):
    """As it was when it was opened."""

    def __init__(self, path: Path) -> None:
        if not (path / HEADER).is_file():
            raise InputError(f"{path} is not a results folder: it has no {HEADER}")
        with reading(path / HEADER):
            text = (path / HEADER).read_bytes()
        try:
            version = (header := json.loads(text))["version"]
            if is_known := version in (1, VERSION):
                identity = migrated(header["identity"])
                self.count, self.shape = int(identity["n"]), torch.Size(identity["shape"])
                is_known = identity["norm"] in THREATS and bool(
                    stored_objective(identity["goal"], self.count)
                )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a results folder: {first_line(error)}") from None
        if not is_known:
            raise InputError(f"{path} has a newer format ({version}); upgrade robfast to read it")
        self.path, self.fingerprint = path, header.get("fingerprint")
        super().__init__(identity, examples := StoredExamples(path, self.shape, identity["images"]))
        for file in sorted(path.resolve().glob("records-*")):
            if file.suffix in READERS:
                with reading(file):
                    self.read(file, examples)

    def read(self, file: Path, examples: StoredExamples) -> None:
        facts: dict[str, Any] = {}
        for commit in READERS[file.suffix](file):
            facts |= commit.facts
            for record in commit.records:
                if not 0 <= record.id < self.count:
                    raise ValueError(f"there is no sample {record.id}")
                # Where locks fail, two jobs may both finish a sample. The worse case stands.
                known = self.records.get(record.id)
                if known is None or (record.broken and not known.broken):
                    self.records[record.id] = record
                    if record.broken or record.hits:
                        examples.places[record.id] = file, commit.pixels.get(record.id)
        self.facts += [facts] if facts else []

    @property
    def is_finished(self) -> bool:
        return len(self.records) == self.count


def finished_folder(path: Path) -> Folder:
    if not (folder := Folder(path)).is_finished:
        raise InputError(
            f"{path} has only {len(folder.records)} of {folder.count} samples; "
            "run its job again to finish it"
        )
    return folder


def at_one_radius(path: Path) -> Folder:
    if (folder := finished_folder(path)).is_curve:
        raise InputError(
            f"{path} holds a curve, which has no one radius; `robfast export` lists its distances"
        )
    return folder

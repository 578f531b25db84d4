"""A results folder: job.json, and each worker's records. docs/formats.md has the format."""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from robfast.core.classification import stored_objective
from robfast.core.errors import InputError, first_line, writing
from robfast.core.norms import THREATS
from robfast.data.sources import Source
from robfast.model.fingerprint import NOISE
from robfast.results.damage import FACTS, FINGERPRINTS, IDENTITY, check_keys, reading
from robfast.results.format_1 import migrated, read_database
from robfast.results.logs import Place, read_log
from robfast.results.store import Store

VERSION = 2
HEADER = "job.json"
READERS = {".jsonl": read_log, ".sqlite": read_database}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".draft-{uuid4().hex}")
        try:
            with draft.open("w") as file:
                json.dump(content, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_header(path: Path, identity: dict[str, Any], fingerprints: dict[str, Any]) -> None:
    if any(path.glob("records-*")):
        raise InputError(f"{path} has records but no {HEADER}; choose another folder")
    write_json(path / HEADER, {"version": VERSION, "identity": identity, **fingerprints})


class StoredExamples(Mapping[int, Tensor]):
    """Reads each when it is asked for."""

    def __init__(self, path: Path, shape: torch.Size, are_kept: bool) -> None:
        self.path, self.shape, self.are_kept = path, shape, are_kept
        self.places: dict[int, tuple[Path, Place | None]] = {}
        self.are_checked = True  # unless the reader judges each one itself

    def __getitem__(self, index: int) -> Tensor:
        if not self.are_kept:
            raise InputError(f"{self.path} was written without its adversarial images")
        file, place = self.places[index]
        with reading(file):
            data = place.read(4 * self.shape.numel()) if place else b""
            if not place or (self.are_checked and place.checksum not in (None, zlib.crc32(data))):
                raise ValueError(f"the example of sample {index} is not as it was written")
            pixels = np.frombuffer(data, "<f4")
            return torch.from_numpy(pixels.reshape(self.shape).astype(np.float32))

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self.places))

    def __len__(self) -> int:
        return len(self.places)


class Folder(Store):
    """As it was when it was opened."""

    examples: StoredExamples

    def __init__(self, path: Path) -> None:
        if not (path / HEADER).is_file():
            raise InputError(f"{path} is not a results folder: it has no {HEADER}")
        with reading(path / HEADER):
            text = (path / HEADER).read_bytes()
        try:
            version = (header := json.loads(text))["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a results folder: {first_line(error)}") from None
        with reading(path / HEADER, "restore it, or run the job again in another folder"):
            check_keys(header, {"version": int})
            is_known = version in (1, VERSION) and self.read_header(header, path)
        if not is_known:
            raise InputError(f"{path} has a newer format ({version}); upgrade robfast to read it")
        for file in sorted(path.resolve().glob("records-*")):
            if file.suffix in READERS:
                with reading(file):
                    self.read(file)

    def read_header(self, header: dict[str, Any], path: Path) -> bool:
        """False if its threat or goal is of a later release."""
        identity = earlier = migrated(header["identity"])
        if "region" in identity:  # it is recent, so what older ones imply would hide damage
            check_keys(header["identity"], IDENTITY)
        while earlier:
            check_keys(earlier, IDENTITY)
            earlier = earlier["survivors_of"]
        self.count, self.shape = int(identity["n"]), torch.Size(identity["shape"])
        if identity["norm"] not in THREATS or not stored_objective(identity["goal"], self.count):
            return False
        check_keys(header, FINGERPRINTS)
        self.path, self.header, self.fingerprint = path, header, header.get("fingerprint")
        for stored in filter(None, (self.fingerprint, header.get("surrogate"))):
            classes, outputs = (np.array(stored[key]) for key in ("classes", "outputs"))
            if classes.shape != outputs.shape or len(classes) != len(NOISE) or classes.min() < 0:
                raise ValueError("its fingerprint is malformed")
        super().__init__(identity, StoredExamples(path, self.shape, identity["images"]))
        _ = self.threat, self.normalisation  # each refuses values that it cannot take
        return True

    def read(self, file: Path) -> None:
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
                    if record.broken or record.hits or record.measured:
                        self.examples.places[record.id] = file, commit.pixels.get(record.id)
        if facts or (self.records and not self.facts):
            check_keys(facts, FACTS)
            self.facts.append(facts)

    def check_examples(self, source: Source, ids: Iterable[int]) -> None:
        """Those without a checksum must be allowed, and as far from their images as recorded."""
        for index in filter(self.examples.places.__contains__, ids):
            (file, place), record = self.examples.places[index], self.records[index]
            if place is None or place.checksum is not None or not self.examples.are_checked:
                continue
            pair = self.examples[index][None], source.read([index]).cpu()
            distance, then = float(self.threat.distances(*pair)), record.distance
            has_moved = then is not None and not record.hits and not math.isclose(distance, then)
            with reading(file):
                if has_moved or not self.threat.allows(*pair):
                    raise ValueError(f"the example of sample {index} is not as it was written")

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

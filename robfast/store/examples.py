"""A folder's examples, each read and checked when it is asked for."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.record import Record
from robfast.core.threat import Threat
from robfast.data.sources import Source
from robfast.store.formats import reading
from robfast.store.logs import ExampleInFile
from robfast.store.migrations import ExampleInDatabase

Place: TypeAlias = ExampleInFile | ExampleInDatabase


def reading_example(place: Place) -> AbstractContextManager[None]:
    if place.file == place.log:
        return reading(place.file)
    return reading(place.file, f"remove it and {place.log.name}, and run the job again")


class StoredExamples(Mapping[int, Tensor]):
    def __init__(self, folder: Path, shape: torch.Size) -> None:
        self.folder = folder
        self.shape = shape
        self.size = 4 * shape.numel()  # of each, in bytes
        self.are_checked = True  # unless the reader judges each one itself
        self.places: dict[int, Place | None] = {}  # None if the job kept no images

    def __getitem__(self, index: int) -> Tensor:
        place = self.places[index]
        if place is None:
            raise InputError(f"{self.folder} was written without its adversarial images")
        with reading_example(place):
            data = place.read(self.size)
            if len(data) != self.size:
                raise ValueError(f"the example of sample {index} is cut off")
            if self.are_checked and place.checksum not in (None, zlib.crc32(data)):
                raise ValueError(f"the example of sample {index} is not as it was written")
        pixels = np.frombuffer(data, "<f4").reshape(self.shape)
        return torch.from_numpy(pixels.astype(np.float32))

    def __contains__(self, index: object) -> bool:
        return index in self.places

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self.places))

    def __len__(self) -> int:
        return len(self.places)

    def check_ends(self) -> None:
        """Reads the last example of each file, which shows if the file was cut."""
        in_files = [
            (place, index)
            for index, place in self.places.items()
            if isinstance(place, ExampleInFile)
        ]
        last_by_file = {place.log: index for place, index in sorted(in_files)}
        for index in last_by_file.values():
            _ = self[index]

    def check_against_record(self, record: Record, threat: Threat, source: Source) -> None:
        """An example with no checksum must be allowed, and as far from its image as recorded."""
        place = self.places.get(record.id)
        if place is None or place.checksum is not None or not self.are_checked:
            return
        example = self[record.id][None]
        clean = source.read([record.id]).cpu()
        is_intact = bool(threat.allows(example, clean))
        if is_intact and record.distance is not None and not record.hits:
            is_intact = math.isclose(float(threat.distances(example, clean)), record.distance)
        if not is_intact:
            with reading_example(place):
                raise ValueError(f"the example of sample {record.id} is not as it was written")

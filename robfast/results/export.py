"""A result as a tensor file, or as a table with a row per sample."""

import csv
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from robfast.core.record import Record
from robfast.core.text import spreadsheet_text
from robfast.data.sources import Source

FIELDS = ("id", "verdict", "attack", "target", "margin", "forwards", "backwards")


def write_tensor(path: Path, source: Source, found: Mapping[int, Tensor]) -> None:
    """Through a file on the same disk, so that the tensor need not fit in memory."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        raw, draft = Path(scratch, "raw"), Path(scratch, "draft")
        with raw.open("wb") as file:
            for index, clean in source.stream(range(len(source))):
                file.write(found.get(index, clean).numpy().tobytes())
        mapped = torch.from_file(
            str(raw), True, len(source) * source.shape.numel(), dtype=torch.float32, device="cpu"
        )
        with draft.open("wb") as file:
            torch.save(mapped.view(-1, *source.shape), file)
        draft.replace(path)


def write_csv(path: Path, records: Mapping[int, Record], is_curve: bool = False) -> None:
    fields = (*FIELDS, "smallest_distance") if is_curve else FIELDS
    labels = {i: None if record.label < 0 else record.label for i, record in records.items()}
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = (
            [*(spreadsheet_text(getattr(records[i], name)) for name in fields), labels[i]]
            for i in sorted(records)
        )
        csv.writer(file).writerows([[*fields, "label"], *rows])

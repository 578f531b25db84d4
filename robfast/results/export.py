"""Exports a result as a tensor file, a CSV with a row per sample, or 8-bit pictures."""

import csv
import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.norms import Lp
from robfast.core.record import Record
from robfast.core.text import spreadsheet_text
from robfast.core.threat import Threat
from robfast.core.verdict import FOOLED
from robfast.data.checks import as_pixels
from robfast.data.layouts import in_model_layout
from robfast.data.sources import Source
from robfast.model.judge import Judge
from robfast.store.store import Store

FIELDS = ("id", "verdict", "attack", "target", "margin", "forwards", "backwards")


def write_tensor(path: Path, source: Source, examples: Mapping[int, Tensor]) -> None:
    """Through a file on the same disk, so that the tensor need not fit in memory."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        raw = Path(scratch, "raw")
        draft = Path(scratch, "draft")
        with raw.open("wb") as file:
            for index, clean in source.stream(range(len(source))):
                image = in_model_layout(examples.get(index, clean)[None], source.channels_last)
                file.write(image.numpy().tobytes())
        mapped = torch.from_file(
            str(raw), True, len(source) * source.shape.numel(), dtype=torch.float32, device="cpu"
        )
        with draft.open("wb") as file:
            torch.save(mapped.view(-1, *source.model_shape), file)
        draft.replace(path)


def row_of(store: Store, record: Record) -> dict[str, Any]:
    row = {name: getattr(record, name) for name in FIELDS}
    if store.is_curve:
        row["smallest_distance"] = record.smallest_distance
    row["label"] = None if record.label < 0 else record.label
    if not store.objective.has_classes:
        del row["label"], row["target"]
    if not store.has_verdicts:
        del row["verdict"], row["attack"], row["margin"]
    if task := store.task:
        for side, measured in zip(("clean", "attacked"), record.measured or (), strict=True):
            row[f"{side}_{task.value_title.replace(' ', '_')}"] = task.value(measured)
    return row


def write_csv(path: Path, store: Store) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(row_of(store, store.records[0]))
        for index in sorted(store.records):
            writer.writerow(map(spreadsheet_text, row_of(store, store.records[index]).values()))


def rounded_within(wanted: Tensor, centre: Tensor, radius: float, p: float) -> tuple[Tensor, bool]:
    """Rounds towards the centre, then the worst-rounded pixels to nearest while in the ball."""
    shape = wanted.shape
    wanted = wanted.flatten()
    centre = centre.flatten()
    nearest = wanted.round()
    below = wanted.floor()
    above = wanted.ceil()
    inner = torch.where((below - centre).abs() <= (above - centre).abs(), below, above)
    costs = (inner - centre).abs() ** p
    room = radius**p - costs.sum()
    order = (inner - wanted).abs().argsort(descending=True)
    taken = order[((nearest - centre).abs() ** p - costs)[order].cumsum(0) <= room]
    inner[taken] = nearest[taken]
    return inner.clamp(0, 255).byte().view(shape), bool(room >= 0)


def nearest_levels(example: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, bool]:
    """The nearest 8-bit image in the ball, and whether the ball has one at all."""
    eps = threat.eps
    bounds = threat.bounds

    def in_levels(pixels: Tensor) -> Tensor:
        return (pixels.double() - bounds.low) * 255 / bounds.span

    centre = in_levels(clean)
    wanted = in_levels(example)
    # An 8-bit pixel is at its level exactly, and 8/255 is eight levels, whatever floats make of it.
    centre = torch.where(as_pixels(centre.round().byte(), bounds) == clean, centre.round(), centre)
    if threat.is_discrete:  # rounding a clean pixel that is between levels would change it
        levels = wanted.round().clamp(0, 255).byte()
        return levels, bool(threat.allows(as_pixels(levels, bounds)[None], clean[None]))
    radius = eps * 255 / bounds.span
    if isinstance(threat, Lp) and threat.order < math.inf:
        return rounded_within(wanted, centre, radius, threat.order)
    radius = round(radius) if math.isclose(radius, round(radius), rel_tol=1e-12) else radius
    if threat.region:
        lowest, highest = threat.region.box(clean, eps, bounds)
        low = (in_levels(lowest) - 1e-3).ceil()
        high = (in_levels(highest) + 1e-3).floor()
    else:
        low = (centre - radius).ceil().clamp(min=0)
        high = (centre + radius).floor().clamp(max=255)
    return wanted.round().clamp(low, high).byte(), bool((low <= high).all())


def write_pictures(
    folder: Path, judge: Judge, examples: Mapping[int, Tensor], threat: Threat
) -> int:
    """Writes a PNG for each example, and index.csv.

    Rounding can undo an example, so each is classified again. Returns how many fool the model.
    """
    source = judge.source
    shape = source.shape
    if len(shape) < 2 or shape[:-2] not in ((), (1,), (3,)):
        raise InputError(f"a PNG has one channel or three, and these samples are {tuple(shape)}")
    folder.mkdir(exist_ok=True)
    rows = []
    fooling = 0
    for index, clean in source.stream(examples):
        levels, is_inside = nearest_levels(examples[index], clean, threat)
        planes = levels.reshape(-1, *shape[-2:])
        path = folder / f"{index}.png"
        Image.fromarray(planes.permute(1, 2, 0).squeeze(2).numpy()).save(path)
        with Image.open(path) as picture:
            saved = torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
        logits = judge.outputs(as_pixels(saved.reshape(1, *shape), source.bounds))
        label = source.labels[index, None]
        verdict = int(judge.judged(logits, *judge.columns_and_ids([index]))[0])
        fools = is_inside and verdict in FOOLED
        if fools:
            fooling += 1
        rows.append((path.name, int(label), int(logits.argmax()), int(is_inside), int(fools)))
    with (folder / "index.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "label", "prediction", "in_ball", "fools"), *rows])
    return fooling

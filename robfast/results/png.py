"""Adversarial examples as 8-bit pictures. Rounding can undo one, so each is checked again."""

import csv
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.goal import Goal
from robfast.core.threat import ORDERS, Threat
from robfast.core.verdict import FOOLED
from robfast.data.checks import as_pixels
from robfast.data.sources import Source


def rounded_within(wanted: Tensor, centre: Tensor, radius: float, p: float) -> tuple[Tensor, bool]:
    """Rounds inwards, and then outwards the pixels that lose most, while the ball has room."""
    shape, wanted, centre = wanted.shape, wanted.flatten(), centre.flatten()
    nearest = wanted.round()
    below, above = wanted.floor(), wanted.ceil()
    inner = torch.where((below - centre).abs() <= (above - centre).abs(), below, above)
    costs = (inner - centre).abs() ** p
    room, order = radius**p - costs.sum(), (inner - wanted).abs().argsort(descending=True)
    taken = order[((nearest - centre).abs() ** p - costs)[order].cumsum(0) <= room]
    inner[taken] = nearest[taken]
    return inner.clamp(0, 255).byte().view(shape), bool(room >= 0)


def nearest_levels(example: Tensor, clean: Tensor, threat: Threat) -> tuple[Tensor, bool]:
    """The nearest 8-bit image in the ball, and whether the ball has one at all."""
    eps, bounds = threat.eps, threat.bounds
    centre, wanted = ((x.double() - bounds.low) * 255 / bounds.span for x in (clean, example))
    # An 8-bit pixel is at its level exactly, and 8/255 is eight levels, whatever floats make of it.
    centre = torch.where(as_pixels(centre.round().byte(), bounds) == clean, centre.round(), centre)
    radius = eps * 255 / bounds.span
    if threat.norm != "Linf":
        return rounded_within(wanted, centre, radius, ORDERS[threat.norm])
    radius = round(radius) if math.isclose(radius, round(radius), rel_tol=1e-12) else radius
    if threat.region:
        ends = threat.region.box(clean, eps, bounds)
        low, high = ((end.double() - bounds.low) * 255 / bounds.span for end in ends)
        low, high = (low - 1e-3).ceil(), (high + 1e-3).floor()
        return wanted.round().clamp(low, high).byte(), bool((low <= high).all())
    low, high = (centre - radius).ceil().clamp(min=0), (centre + radius).floor().clamp(max=255)
    return wanted.round().clamp(low, high).byte(), bool((low <= high).all())


def write_pictures(
    folder: Path,
    source: Source,
    examples: Mapping[int, Tensor],
    threat: Threat,
    goal: Goal,
    classify: Callable[[Tensor], Tensor],
) -> int:
    """Writes a PNG for each example, and index.csv. Returns how many still fool the model."""
    if len(shape := source.shape) < 2 or shape[:-2] not in ((), (1,), (3,)):
        raise InputError(f"a PNG has one channel or three, and these samples are {tuple(shape)}")
    folder.mkdir(exist_ok=True)
    rows, fooling = [], 0
    for index, clean in source.stream(examples):
        levels, is_inside = nearest_levels(examples[index], clean, threat)
        planes, path = levels.reshape(-1, *shape[-2:]), folder / f"{index}.png"
        Image.fromarray(planes.permute(1, 2, 0).squeeze(2).numpy()).save(path)
        with Image.open(path) as picture:
            saved = torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)
        logits = classify(as_pixels(saved.reshape(1, *shape), source.bounds).contiguous()).cpu()
        label = source.labels[index, None]
        verdict = int(goal.judged(logits, label, torch.tensor([index], device="cpu"))[0])
        fools = is_inside and verdict in FOOLED
        fooling += fools
        rows.append((path.name, int(label), int(logits.argmax()), int(is_inside), int(fools)))
    with (folder / "index.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "label", "prediction", "in_ball", "fools"), *rows])
    return fooling

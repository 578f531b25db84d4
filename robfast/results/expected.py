"""A random model's accuracy, from draws that no search has seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robfast.core.goal import Goal, margins_of
from robfast.core.record import Record
from robfast.core.verdict import FOOLED, Model
from robfast.model.batching import BatchSize
from robfast.model.classify import outputs

# The first draws only say how many to take. If they counted too, the mean would be biased.
FIRST_DRAWS, FEW_DRAWS, MANY_DRAWS = 6, 4, 40
SETTLED = 3.5  # standard deviations between the mean margin and 0
STUDENT_95 = 2.02  # for MANY_DRAWS


class Estimate(NamedTuple):
    """With its 95% interval for the choice of draws, on these images."""

    accuracy: float
    low: float
    high: float


def estimate(hits: Sequence[str]) -> Estimate:
    """The samples' nth draws may come from one call, so they count as one cluster."""
    table = np.zeros((max(map(len, hits)),))
    shares = [row.count("1") / len(row) for row in hits]
    for row, share in zip(hits, shares, strict=True):
        misses = np.array([*map(int, row)]) - share
        table[: len(row)] += misses / math.sqrt(len(row) * (len(row) - 1))
    accuracy = sum(shares) / len(hits)
    # The last term stands for a flip too rare to have been drawn.
    half = STUDENT_95 * float(np.linalg.norm(table)) / len(hits) + 1 / sum(map(len, hits))
    return Estimate(accuracy, max(accuracy - half, 0), min(accuracy + half, 1))


def expected_of(records: Sequence[Record]) -> tuple[Estimate, Estimate] | None:
    if len(hits := [record.hits for record in records if record.hits]) < len(records):
        return None
    return estimate([clean for clean, _ in hits]), estimate([attacked for _, attacked in hits])


class Outcomes(NamedTuple):
    hits: list[str]
    logits: Tensor  # the mean
    margins: Tensor  # the mean


def draw(
    model: Model,
    images: Tensor,
    labels: Tensor,
    ids: Tensor,
    goal: Goal,
    device: torch.device,
    size: BatchSize,
) -> Outcomes:
    """Most draws go to the images whose outcome is in doubt."""
    logits = [outputs(model, images, device, size).float() for _ in range(FIRST_DRAWS)]
    margins = torch.stack([margins_of(goal.seen(part, labels, ids), labels) for part in logits])
    in_doubt = margins.mean(0).abs() < SETTLED * margins.std(0)
    hits, rows = [""] * len(images), torch.arange(len(images), device="cpu")
    for nth in range(MANY_DRAWS if in_doubt.any() else FEW_DRAWS):
        rows = rows[in_doubt] if nth == FEW_DRAWS else rows
        verdicts, _ = goal.judged(
            outputs(model, images[rows], device, size), labels[rows], ids[rows]
        )
        for row, verdict in zip(rows.tolist(), verdicts.tolist(), strict=True):
            hits[row] += "0" if verdict in FOOLED else "1"
    return Outcomes(hits, torch.stack(logits).mean(0), margins.mean(0))

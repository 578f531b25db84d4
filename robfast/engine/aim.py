"""A batch's outputs as the job's goal sees them."""

import torch
from torch import Tensor

from robfast.core.goal import UNTARGETED, Goal
from robfast.core.verdict import Model


def aimed(goal: Goal, rows: Tensor, classes: int, labels: Tensor, ids: Tensor) -> Tensor:
    """`rows` has the outputs, and any scores after them."""
    parts = torch.split(rows, classes, 1)
    parts = parts if goal.follows_order else parts[:1] * len(parts)
    return torch.cat([goal.seen(part, labels, ids) for part in parts], 1)


def aiming(goal: Goal, model: Model, classes: int, labels: Tensor, ids: Tensor) -> Model:
    return lambda images: aimed(goal, model(images).float(), classes, labels, ids)


def first_row(goal: Goal, row: list[float], classes: int, label: int, index: int) -> list[float]:
    """Of a clean image, for an attack to pick its targets from."""
    if goal is UNTARGETED:
        return row
    raw = torch.tensor([row], device="cpu")
    seen = aimed(
        goal, raw, classes, torch.tensor([label], device="cpu"), torch.tensor([index], device="cpu")
    ).view(-1, classes)
    raw[0, label] = -torch.inf
    seen[:, raw[0, :classes].topk(goal.spared).indices] = -torch.inf
    return seen.flatten().tolist()

"""A batch's trip through the model: logits, losses, and the losses' gradient."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from robfast.losses import Loss

Model: TypeAlias = Callable[[Tensor], Tensor]
Objective: TypeAlias = Callable[[Tensor], Tensor]  # from logits to one loss per row


def objective(groups: Sequence[tuple[Loss, int]], labels: Tensor, targets: Tensor) -> Objective:
    """Each loss takes the next so many rows."""

    def evaluate(logits: Tensor) -> Tensor:
        if len(groups) == 1:
            return groups[0][0](logits, labels, targets)
        losses, counts = zip(*groups, strict=True)
        pieces = (torch.split(rows, list(counts)) for rows in (logits, labels, targets))
        return torch.cat([loss(*rows) for loss, *rows in zip(losses, *pieces, strict=True)])

    return evaluate


def forward_pass(model: Model, images: Tensor, goal: Objective) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        logits = model(images).float()
        return logits, goal(logits)


def gradient_pass(model: Model, images: Tensor, goal: Objective) -> tuple[Tensor, Tensor, Tensor]:
    """Asking autograd for the images' gradient alone skips every weight gradient."""
    with torch.enable_grad():
        logits = model(images.requires_grad_()).float()
        losses = goal(logits)
    if not losses.requires_grad:
        return logits, losses, torch.zeros_like(images)
    ones = torch.ones_like(losses)
    (gradient,) = torch.autograd.grad(losses, images, ones, materialize_grads=True)
    return logits.detach(), losses.detach(), gradient

"""A batch's trip through the model: logits, losses, and the losses' gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.losses import Loss, targeted_margin
from robfast.core.verdict import Model


def value_and_slope(
    loss: Loss, logits: Tensor, labels: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    if loss is targeted_margin:  # most passes of the default attack; autograd takes ten launches
        slope = torch.zeros_like(logits).scatter_(1, targets[:, None], 1.0)
        return loss(logits, labels, targets), slope.scatter_(1, labels[:, None], -1.0)
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        values = loss(logits, labels, targets)
        return values.detach(), torch.autograd.grad(values.sum(), logits)[0]


def on_columns(columns: slice, loss: Loss) -> Loss:
    return lambda logits, labels, targets: loss(logits[:, columns], labels, targets)


class Losses(NamedTuple):
    """What each row of a batch climbs."""

    groups: Sequence[tuple[Loss, int]]  # each loss takes the next so many rows
    labels: Tensor
    targets: Tensor

    def split(self, logits: Tensor) -> list[tuple[Loss, Tensor, Tensor, Tensor]]:
        if len(self.groups) == 1:
            return [(self.groups[0][0], logits, self.labels, self.targets)]
        losses, counts = zip(*self.groups, strict=True)
        pieces = (torch.split(rows, list(counts)) for rows in (logits, self.labels, self.targets))
        return list(zip(losses, *pieces, strict=True))

    def values(self, logits: Tensor) -> Tensor:
        return joined([loss(*rows) for loss, *rows in self.split(logits)])

    def with_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = zip(*(value_and_slope(*part) for part in self.split(logits)), strict=True)
        return joined(values), joined(slopes)


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def forward_pass(model: Model, images: Tensor, losses: Losses) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        logits = model(images).float()
        return logits, losses.values(logits)


def gradient_pass(
    model: Model, images: Tensor, losses: Losses
) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
    """Logits, losses, and the backward pass, so that the first two can be sent to the host first.

    Asking autograd for the images' gradient alone skips every weight gradient.
    """
    with torch.enable_grad():
        output = model(images.requires_grad_()).float()
    logits = output.detach()
    values, slopes = losses.with_slopes(logits)

    def backward() -> Tensor:
        if not output.requires_grad:
            return torch.zeros_like(images)
        # A scalar, since `grad_outputs` makes torch import sympy, which takes half a second.
        with torch.enable_grad():
            total = (output * slopes).sum()
        return torch.autograd.grad(total, images, materialize_grads=True)[0]

    return logits, values, backward


def mean_pass(
    model: Model, images: Tensor, losses: Losses, draws: int, is_forward: bool
) -> tuple[Tensor, Tensor, Callable[[], Tensor] | None]:
    """The mean of a random model's passes (EOT). Each draw is a call of its own."""
    totals: list[Tensor] = []
    for _ in range(draws):
        if is_forward:
            parts = [*forward_pass(model, images.clone(), losses)]
        else:
            logits, values, backward = gradient_pass(model, images.detach().clone(), losses)
            parts = [logits, values, backward()]
        shares = [part / draws for part in parts]
        totals = [a + b for a, b in zip(totals, shares, strict=True)] if totals else shares
    return totals[0], totals[1], None if is_forward else lambda: totals[2]

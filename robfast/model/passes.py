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
    """Each row's loss, and its gradient with respect to the logits."""
    if loss is targeted_margin:  # most passes of the default attack; autograd takes ten launches
        slope = torch.zeros_like(logits)
        slope.scatter_(1, targets[:, None], 1.0)
        slope.scatter_(1, labels[:, None], -1.0)
        return loss(logits, labels, targets), slope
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
        """Each loss, with the logits, labels and targets of its rows."""
        losses = [loss for loss, _ in self.groups]
        if len(losses) == 1:
            return [(losses[0], logits, self.labels, self.targets)]
        counts = [count for _, count in self.groups]
        groups = zip(
            losses,
            torch.split(logits, counts),
            torch.split(self.labels, counts),
            torch.split(self.targets, counts),
            strict=True,
        )
        return list(groups)

    def values(self, logits: Tensor) -> Tensor:
        groups = self.split(logits)
        return joined([loss(rows, labels, targets) for loss, rows, labels, targets in groups])

    def with_slopes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        values = []
        slopes = []
        for loss, rows, labels, targets in self.split(logits):
            value, slope = value_and_slope(loss, rows, labels, targets)
            values.append(value)
            slopes.append(slope)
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

    def add_share(mean: Tensor | None, draw: Tensor) -> Tensor:
        return draw / draws if mean is None else mean + draw / draws

    mean_logits = None
    mean_values = None
    mean_gradient = None
    for _ in range(draws):
        if is_forward:
            logits, values = forward_pass(model, images.clone(), losses)
        else:
            logits, values, backward = gradient_pass(model, images.detach().clone(), losses)
            mean_gradient = add_share(mean_gradient, backward())
        mean_logits = add_share(mean_logits, logits)
        mean_values = add_share(mean_values, values)
    assert mean_logits is not None
    assert mean_values is not None
    if mean_gradient is None:
        return mean_logits, mean_values, None
    return mean_logits, mean_values, lambda: mean_gradient

"""What attacks ascend. A loss maps logits, labels and targets to one value per row."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Loss: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

GUARD = 1e-12  # in DLR's denominators
LEAST_PROBABILITY = 2**-126  # the smallest normal float32


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    rival = logits.detach().scatter(1, labels[:, None], -torch.inf).argmax(1)
    return targeted_margin(logits, labels, rival)


def soft_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Towards all the near classes at once. Unlike cross-entropy, it never saturates."""
    return logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - pick(logits, labels)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return pick(logits, targets) - pick(logits, labels)


def log_margin(probabilities: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return margin(probabilities.clamp(min=LEAST_PROBABILITY).log(), labels, targets)


def targeted_log_margin(probabilities: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return targeted_margin(probabilities.clamp(min=LEAST_PROBABILITY).log(), labels, targets)


def dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    top = logits.topk(3).values
    return margin(logits, labels, targets) / (top[:, 0] - top[:, 2] + GUARD)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    top = logits.topk(4).values
    spread = top[:, 0] - (top[:, 2] + top[:, 3]) / 2
    return targeted_margin(logits, labels, targets) / (spread + GUARD)


BY_NAME: dict[str, Loss] = {"ce": cross_entropy, "margin": margin, "dlr": dlr}
CLASSES_NEEDED: dict[Loss, int] = {dlr: 3, targeted_dlr: 4}
AS_MARGINS: dict[Loss, Loss] = {cross_entropy: margin, dlr: margin, targeted_dlr: targeted_margin}

"""Where torchattacks' version of an attack is not robfast's."""

from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from robfast.attacks.pgd import PGD
from robfast.attacks.run import Plan
from robfast.core import losses
from robfast.core.errors import InputError
from robfast.core.norms import L2
from robfast.core.threat import per_row


def summed_cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    """Of each image, for rows of probabilities or maps of classes."""
    if labels.shape not in (outputs.shape, (len(outputs), *outputs.shape[2:])):
        raise InputError(
            f"labels of shape {tuple(labels.shape)} do not fit outputs of shape "
            f"{tuple(outputs.shape)}; give class numbers, or a probability for each class"
        )
    labels = labels.float() if labels.shape == outputs.shape else labels.long()
    values = F.cross_entropy(outputs.float(), labels, reduction="none")
    return values.reshape(len(outputs), -1).sum(1)


def towards_label(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return -losses.cross_entropy(logits, labels, targets)


class TargetedPGD(PGD):
    """It lowers the cross-entropy to the label."""

    @cached_property
    def plan(self) -> Plan:
        return replace(super().plan, loss=towards_label)


class L2FromInside(L2):
    """A random start is at a uniformly drawn distance, where L2's is on the sphere."""

    kernel = None  # type: ignore[assignment]

    def project(self, points: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        shares = (radii / self.distances(points, clean)).nan_to_num(1).clamp(max=1)
        exact = clean + per_row(shares, clean) * (points.double() - clean)
        # Towards the clean image, since the nearest float32 may be outside the ball.
        inside = exact.float().nextafter(clean)
        return inside.clamp(*self.bounds.in_float32)

    def add_noise(
        self, points: Tensor, clean: Tensor, uniform: Tensor, sizes: Tensor, radii: Tensor
    ) -> Tensor:
        direction, shares = torch.randn_like(points), torch.rand_like(sizes)
        return self.ascend(points, clean, direction, sizes * shares, radii)

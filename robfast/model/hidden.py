"""How much of a model's slope its gradient shows. Small changes of the image tell the true one."""

import torch
from torch import Tensor

from robfast.core import losses
from robfast.core.record import Passes
from robfast.core.threat import Bounds
from robfast.core.verdict import Model
from robfast.model.passes import Objective, gradient_pass

PROBES = 8
IMAGES = 8
# Shares of the pixel range. Kinks spoil large changes, and rounding small ones, so a healthy
# model's gradient is borne out at one of them at least.
SIZES = 2**-12, 2**-8, 2**-5
HEALTHY = 0.9  # the least share, of the squared slope


class SlopeMeter:
    def __init__(self, model: Model, bounds: Bounds, rows: int) -> None:
        self.model, self.bounds, self.rows, self.passes = model, bounds, rows, Passes()
        self.generator = torch.Generator().manual_seed(0)

    def shown(self, image: Tensor, size: float, probes: int) -> float:
        """The squared cosine between the changes that the gradient promises, and the true ones."""
        (low, high), step = self.bounds, size * self.bounds.span
        draws = torch.rand(probes + 1, *image.shape, generator=self.generator, device="cpu")
        draws = draws.to(image.device)
        # Off the range's ends and off ties, where the true slope is a convention.
        centre = image.lerp(low + (high - low) * draws[0], 0.02).clamp(low + step, high - step)
        moves = step * (2 * draws[1:] - 1)
        with torch.no_grad():
            points = torch.cat([centre + moves, centre - moves])
            parts = [self.model(part).float().clone() for part in torch.split(points, self.rows)]
        outputs = torch.cat(parts)
        label, target = outputs[:1].topk(2).indices.T
        goal = Objective([(losses.targeted_margin, 1)], label, target)
        slope = gradient_pass(self.model, centre[None].clone(), goal)[2]()
        self.passes = self.passes.plus(2 * probes + 1, 1)
        margins = (outputs[:, target] - outputs[:, label]).double().view(2, probes)
        true, promised = margins[0] - margins[1], (moves * slope).flatten(1).double().sum(1)
        if not true.any():
            return 1.0
        share = (true @ promised).clamp(min=0) ** 2 / ((true @ true) * (promised @ promised))
        return float(share.nan_to_num(0))

    def visible_share(self, images: Tensor) -> float:
        """1 for a healthy model, which usually takes one look."""
        if self.shown(images[0], SIZES[0], PROBES // 2) > 0.995:
            return 1.0
        best = 0.0
        for size in SIZES:
            shares = torch.tensor(
                [self.shown(image, size, PROBES) for image in images[:IMAGES]], device="cpu"
            )
            if (best := max(best, float(shares.quantile(0.5)))) >= HEALTHY:
                return 1.0
        return best

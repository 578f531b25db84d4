"""How much of a model's slope its gradient shows. Finite differences tell the true slope."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robfast.core import losses
from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.model.passes import Losses, gradient_pass
from robfast.model.probing import FAILURES

PROBES = 8
IMAGES = 8
# Shares of the pixel range. Activations switch within large changes, and rounding spoils small
# ones, so a healthy model's gradient is borne out at one of them at least.
SIZES = 2**-12, 2**-8, 2**-5
HEALTHY = 0.9  # the least share, of the squared slope
HALF_TYPES = torch.float16, torch.bfloat16


def widened(value: Any) -> Any:
    """An operation's argument, with float32 in place of half precision."""
    if type(value) in (list, tuple):
        return type(value)(widened(item) for item in value)
    if isinstance(value, Tensor) and value.dtype in HALF_TYPES:
        return value.float()
    if isinstance(value, torch.dtype) and value in HALF_TYPES:
        return torch.float32
    return value


class InFloat32(TorchFunctionMode):
    """Runs every operation in float32, whatever the model casts to, and under its own autocast."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        options = {name: widened(value) for name, value in (kwargs or {}).items()}
        if not torch.is_autocast_enabled(self.device.type):
            return func(*widened(args), **options)
        with torch.autocast(self.device.type, enabled=False):
            return func(*widened(args), **options)


def visible_share(model: Model, images: Tensor, threat: Threat, rows: int, passes: Passes) -> float:
    """1 for a healthy model. It is measured in float32, since rounding in half precision both
    looks like a hidden slope and can conceal one."""

    def in_float32(batch: Tensor) -> Tensor:
        with InFloat32(batch.device):
            return model(batch)

    with suppress(*FAILURES):  # TorchScript in half precision takes no float32
        return measured_share(in_float32, images, threat, rows, passes)
    return measured_share(model, images, threat, rows, passes)


def measured_share(
    model: Model, images: Tensor, threat: Threat, rows: int, passes: Passes
) -> float:
    """A healthy model usually takes one measurement."""
    generator = torch.Generator().manual_seed(0)

    def agreement(image: Tensor, size: float, probes: int) -> float:
        """The squared cosine between the changes that the gradient predicts, and the true ones."""
        low, high = threat.limits(image[None])
        step = ((high - low) / 4).clamp(max=size * threat.bounds.span)
        draws = torch.rand(probes + 1, *image.shape, generator=generator, device="cpu")
        draws = draws.to(image.device)
        # Away from the range's ends and from ties, where the true slope is a convention.
        centre = image.lerp(low + (high - low) * draws[0], 0.02).clamp(low + step, high - step)
        moves = step * (2 * draws[1:] - 1)
        with torch.no_grad():
            points = torch.cat([centre + moves, centre - moves]).clamp_(low, high)
            outputs = torch.cat([model(part).float().clone() for part in torch.split(points, rows)])
        label, target = outputs[:1].topk(2).indices.T
        margin = Losses([(losses.targeted_margin, 1)], label, target)
        slope = gradient_pass(model, centre.clone(), margin)[2]()
        passes.add(2 * probes + 1, 1)
        margins = (outputs[:, target] - outputs[:, label]).double().view(2, probes)
        true, predicted = margins[0] - margins[1], (moves * slope).flatten(1).double().sum(1)
        if not true.any():
            return 1.0
        share = (true @ predicted).clamp(min=0) ** 2 / ((true @ true) * (predicted @ predicted))
        return float(share.nan_to_num(0))

    if agreement(images[0], SIZES[0], PROBES // 2) > 0.995:
        return 1.0
    best = 0.0
    for size in SIZES:
        shares = [agreement(image, size, PROBES) for image in images[:IMAGES]]
        if (best := max(best, float(torch.tensor(shares, device="cpu").quantile(0.5)))) >= HEALTHY:
            return 1.0
    return best

"""Piecewise-linear activations that run torch's own function forward, and a smooth one backward."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from robfast.kernels.activation.slopes import Spread, Window, shared_gradient, sigmoid_slope

Call: TypeAlias = Callable[[Tensor], Tensor]

POOLING_SPREAD = 2  # pixels compete by their difference, which moves more than either


class WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor, call: Call) -> Tensor:
        ctx.save_for_backward(slope)
        if (y := call(x)) is x:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


class WithShares(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, widths: Tensor, scales: Tensor, call: Call, window: Window
    ) -> Tensor:
        ctx.save_for_backward(x, widths, scales)
        ctx.window = window
        return call(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        x, widths, scales = ctx.saved_tensors
        shared = shared_gradient(x.detach(), gradient, Spread(widths, scales), ctx.window)
        return shared, None, None, None, None


class Ramp(NamedTuple):
    """A function of slope 1 between `low` and `high`, and of slope `leak` beyond them."""

    low: float | None = 0.0
    high: float | None = None
    leak: float | Tensor | None = None
    is_closed: bool = False  # the true slope at either end is 1

    def soften(self, call: Call, x: Tensor, spread: Spread) -> Tensor:
        at = x.detach()
        depths = [] if self.low is None else [at - self.low if self.low else at]
        depths += [] if self.high is None else [self.high - at]
        slopes = [sigmoid_slope(depth, spread, self.is_closed) for depth in depths]
        slope = slopes[0] if len(slopes) == 1 else slopes[0] * slopes[1]
        if self.leak is not None:
            slope = self.leak + (1 - self.leak) * slope
        if torch.compiler.is_compiling():  # which cannot trace `mark_dirty`, and fuses all this
            y = call(copy := at.clone())
            sloped = y + slope * (x - at)
            return x.copy_(sloped) if y is copy else sloped
        apply: Callable[..., Tensor] = WithSlope.apply
        return apply(x, slope, call)


class MaxPool(NamedTuple):
    window: Window

    def soften(self, call: Call, x: Tensor, spread: Spread) -> Tensor:
        apply: Callable[..., Tensor] = WithShares.apply
        return apply(x, POOLING_SPREAD * spread.widths, spread.scales, call, self.window)

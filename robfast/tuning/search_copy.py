"""The model that the search runs: rewritten, then compiled and captured at fixed batch sizes."""

from collections.abc import Callable
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from robfast.engine.passes import Model
from robfast.tuning.options import Tuning
from robfast.tuning.rewrite import rewritten

SMALLEST_BUCKET = 8
# fp16 loses numbers below 6e-8, so each row's loss is scaled until Σ|output · slope| is this.
FP16_LOSS = 1024


class Rescaled(torch.autograd.Function):
    """Multiplies the gradient by what `factor` says when the backward pass gets here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor(gradient).view(-1, *[1] * (gradient.ndim - 1)), None


def with_scaled_gradients(model: Model, images: Tensor) -> Tensor:
    scales = []

    def scale(slope: Tensor) -> Tensor:
        scales.append(FP16_LOSS / (slope * sizes).abs().nansum(1).clamp(min=1e-30))
        return scales[0]

    rescale: Callable[..., Tensor] = Rescaled.apply
    outputs = model(rescale(images, lambda _: 1 / scales[0]))
    sizes = outputs.detach()
    return rescale(outputs, scale)


def run(network: nn.Module, dtype: torch.dtype | None, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, dtype, dtype is not None, cache_enabled=False):
        logits: Tensor = network(images)
    return logits.float()


def capture(model: Model, images: Tensor) -> Model:
    """Forward and backward CUDA graphs for this batch size."""
    mode = torch.cuda.get_sync_debug_mode()
    with torch.cuda.device(images.device), torch.enable_grad():
        model(images.clone().requires_grad_())
        # A capture that fails midway can leave CUDA unusable, so look for the usual cause first.
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(images.clone().requires_grad_())
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        graphed: Any = torch.cuda.make_graphed_callables(model, (images.clone().requires_grad_(),))
    return graphed  # type: ignore[no-any-return]


class SearchCopy:
    """`images` is a batch of the full size if the tuning compiles or captures."""

    def __init__(self, model: nn.Module, images: Tensor, tuning: Tuning) -> None:
        self.tuning, self.full = tuning, len(images)
        self.network = network = rewritten(model, images[:2], tuning)
        dtype = tuning.dtype
        self.eager: Model = lambda x: run(network, dtype, x)
        self.compiled = self.eager
        if Tuning.COMPILE in tuning:
            # Dynamo allows a few compilations per code object, so each copy gets its own.
            own = torch.compile(FunctionType(run.__code__.replace(), globals()), dynamic=False)
            self.compiled = lambda x: own(network, dtype, x)
        self.buckets: dict[int, Model] = {}
        if Tuning.GRAPHS in tuning:
            halves = (self.full >> shift for shift in range(self.full.bit_length(), 0, -1))
            self.buckets = {
                n: capture(self.eager, images[:n]) for n in halves if n >= SMALLEST_BUCKET
            }
            self.buckets[self.full] = capture(self.compiled, images)

    def __call__(self, images: Tensor) -> Tensor:
        if Tuning.FP16 in self.tuning and images.requires_grad:
            return with_scaled_gradients(self.dispatch, images)
        return self.dispatch(images)

    def dispatch(self, images: Tensor) -> Tensor:
        count = len(images)
        for size, graph in self.buckets.items():
            if count < size:
                padding = images[:1].detach().expand(size - count, *images.shape[1:])
                return graph(torch.cat([images, padding]))[:count]
            if count == size:
                return graph(images)
        # Forward passes are a small part of the time, and not worth a second compilation.
        is_usual = count == self.full and images.requires_grad
        return self.compiled(images) if is_usual else self.eager(images)

    def refresh(self, model: nn.Module, images: Tensor) -> None:
        """Take the model's current weights, in place, so that compiled code and graphs see them."""
        networks = self.network, rewritten(model, images[:2], self.tuning)
        ours, current = (chain(n.parameters(), n.buffers()) for n in networks)
        for old, new in zip(ours, current, strict=True):
            old.copy_(new)

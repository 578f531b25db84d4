"""The model that the search runs: rewritten, then compiled and captured."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from robfast.core.record import Passes
from robfast.core.verdict import Model
from robfast.search.smoothing import PLAIN, Smoothing
from robfast.tuning.compiling import compile_blocks, compiled, repeated_blocks
from robfast.tuning.cuda_graphs import Graphs, Pass, warm_up
from robfast.tuning.fused_activations import FusedActivations
from robfast.tuning.fused_copy import FusedCopy
from robfast.tuning.options import Tuning
from robfast.tuning.precision import tensors_of
from robfast.tuning.rewrite import rewritten
from robfast.tuning.waits import switches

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


def run(
    network: nn.Module,
    dtype: torch.dtype | None,
    smoothing: Smoothing,
    images: Tensor,
    *widths: Tensor,
) -> Tensor:
    with torch.autocast(images.device.type, dtype, dtype is not None, cache_enabled=False):
        logits: Tensor = smoothing.run(network, images, *widths) if widths else network(images)
    return logits.float()


def by_size(compiled: Pass, full: int, eager: Pass, *inputs: Tensor) -> Tensor:
    """Forward passes are a small part of the time, and not worth a second compilation."""
    is_usual = len(inputs[0]) == full and inputs[0].requires_grad
    return compiled(*inputs) if is_usual else eager(*inputs)


class SearchCopy:
    """`images` is a batch of the full size if the tuning compiles or captures. `passes` counts
    those that compiling and capturing take."""

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        tuning: Tuning,
        smoothing: Smoothing = PLAIN,
        passes: Passes | None = None,
    ) -> None:
        passes = passes or Passes()
        self.tuning = tuning
        self.smoothing = smoothing
        self.network = rewritten(model, images[:2], tuning)
        self.form: Pass = partial(run, self.network, tuning.autocast, smoothing)
        if Tuning.COMPILE in tuning:
            self.compile(images, passes)
        if Tuning.GRAPHS in tuning:
            self.form = Graphs(self.form, images, smoothing, passes)

    @property
    def graphs(self) -> Graphs | None:
        return self.form if isinstance(self.form, Graphs) else None

    def compile(self, images: Tensor, passes: Passes) -> None:
        """Its repeated blocks, or else the whole of it for a full batch."""
        autocast = self.tuning.autocast
        is_fused = isinstance(self.network, FusedActivations)
        unfused = self.network.get_submodule("network") if is_fused else self.network
        blocks = repeated_blocks(unfused)
        if blocks:
            passes.add(len(images[:2]))
            compile_blocks(unfused, blocks, partial(run, unfused, autocast, PLAIN, images[:2]))
        else:
            whole = partial(compiled(run), self.network, autocast, self.smoothing)
            self.form = partial(by_size, whole, len(images), self.form)
        # The compiler lays out its kernels for the first size that it sees.
        widths = [] if self.smoothing.is_plain else [images.new_zeros(len(images))]
        passes.add(len(images), len(images))
        warm_up(self.form, images, *widths)

    def with_graphs(self, images: Tensor, passes: Passes) -> "SearchCopy":
        """It shares this copy's weights and compiled code."""
        other = copy.copy(self)
        other.tuning |= Tuning.GRAPHS
        other.form = Graphs(self.form, images, self.smoothing, passes)
        return other

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        more = [] if widths is None else [widths]
        if Tuning.FP16 in self.tuning and images.requires_grad:
            return with_scaled_gradients(lambda x: self.form(x, *more), images)
        return self.form(images, *more)

    def refresh(self, model: nn.Module, images: Tensor, smoothing: Smoothing) -> None:
        """Take the model's current weights, in place, so that compiled code and graphs see them."""
        self.smoothing.adopt(smoothing)
        current = rewritten(model, images[:2], self.tuning)
        if self.graphs and switches(current) != switches(self.network):
            self.graphs.shrink(self.graphs.largest)
        for old, new in zip(tensors_of(self.network), tensors_of(current), strict=True):
            old.copy_(new)


Copy: TypeAlias = SearchCopy | FusedCopy


def new_copy(
    model: nn.Module,
    images: Tensor,
    tuning: Tuning,
    smoothing: Smoothing = PLAIN,
    passes: Passes | None = None,
) -> Copy:
    if Tuning.FUSED in tuning:
        return FusedCopy(model, images, smoothing)
    return SearchCopy(model, images, tuning, smoothing, passes)

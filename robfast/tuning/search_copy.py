"""The model that the search runs: rewritten, then compiled and captured at fixed batch sizes."""

import gc
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any, TypeAlias
from weakref import finalize

import torch
from torch import Tensor, nn

from robfast.core.verdict import Model
from robfast.search.smoothing import PLAIN, Smoothing
from robfast.tuning.fused_copy import FusedCopy
from robfast.tuning.options import Tuning
from robfast.tuning.rewrite import rewritten

SMALLEST_BUCKET = 8
# fp16 loses numbers below 6e-8, so each row's loss is scaled until Σ|output · slope| is this.
FP16_LOSS = 1024
Pass = Callable[..., Tensor]  # of images, and of their soft slopes' widths if it is smoothed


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


def capture(model: Pass, images: Tensor, *widths: Tensor) -> Pass:
    """Forward and backward CUDA graphs for this batch size."""
    mode = torch.cuda.get_sync_debug_mode()
    # Torch leaves its side stream current if a capture fails. This context puts ours back.
    own_stream = torch.cuda.stream(torch.cuda.current_stream(images.device))
    with torch.cuda.device(images.device), own_stream, torch.enable_grad():
        model(images.clone().requires_grad_(), *widths)
        # A capture that fails midway can leave CUDA unusable, so look for the usual cause first.
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(images.clone().requires_grad_(), *widths)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        inputs = images.clone().requires_grad_(), *widths
        graphed: Any = torch.cuda.make_graphed_callables(model, inputs)
    return graphed  # type: ignore[no-any-return]


def release(graphs: dict[int, Pass], above: int = 0) -> None:
    """Torch holds a graph in a reference cycle. Left there, it would keep its memory, and would
    spoil a later capture if it were collected during that."""
    for size in [size for size in graphs if size > above]:
        del graphs[size]
    gc.collect()


def padded(rows: Tensor, size: int) -> Tensor:
    return torch.cat([rows, rows[:1].detach().expand(size - len(rows), *rows.shape[1:])])


class Graphs:
    """Captured passes by batch size, in rising order. Any larger batch takes the `fallback`."""

    def __init__(
        self, forms: dict[int, Pass], fallback: Pass, images: Tensor, smoothing: Smoothing
    ) -> None:
        self.buckets, self.fallback = dict[int, Pass](), fallback
        gc.collect()  # any graphs of a capture that failed
        finalize(self, release, self.buckets).atexit = False
        for size, form in forms.items():
            widths = [] if smoothing.is_plain else [images.new_zeros(size)]
            self.buckets[size] = capture(form, images[:size], *widths)

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        count, inputs = len(images), [images] if widths is None else [images, widths]
        for size, graph in self.buckets.items():
            if count < size:
                return graph(*(padded(rows, size) for rows in inputs))[:count]
            if count == size:
                return graph(*inputs)
        return self.fallback(*inputs)

    def shrink(self, rows: int) -> None:
        release(self.buckets, above=rows)


class SearchCopy:
    """`images` is a batch of the full size if the tuning compiles or captures."""

    def __init__(
        self, model: nn.Module, images: Tensor, tuning: Tuning, smoothing: Smoothing = PLAIN
    ) -> None:
        self.tuning, self.smoothing, self.full = tuning, smoothing, len(images)
        self.network = network = rewritten(model, images[:2], tuning)
        dtype = tuning.autocast
        self.eager: Pass = partial(run, network, dtype, smoothing)
        self.compiled = self.eager
        if Tuning.COMPILE in tuning:
            # Dynamo allows a few compilations per code object, so each copy gets its own.
            own = torch.compile(FunctionType(run.__code__.replace(), globals()), dynamic=False)
            self.compiled = partial(own, network, dtype, smoothing)
        self.graphs: Graphs | None = None
        if Tuning.GRAPHS in tuning:
            halves = (self.full >> shift for shift in range(self.full.bit_length(), 0, -1))
            forms = {half: self.eager for half in halves if half >= SMALLEST_BUCKET}
            self.graphs = Graphs(forms | {self.full: self.compiled}, self.eager, images, smoothing)

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        more = [] if widths is None else [widths]
        if Tuning.FP16 in self.tuning and images.requires_grad:
            return with_scaled_gradients(lambda x: self.dispatch(x, *more), images)
        return self.dispatch(images, *more)

    def dispatch(self, *inputs: Tensor) -> Tensor:
        if self.graphs:
            return self.graphs(*inputs)
        # Forward passes are a small part of the time, and not worth a second compilation.
        is_usual = len(inputs[0]) == self.full and inputs[0].requires_grad
        return self.compiled(*inputs) if is_usual else self.eager(*inputs)

    def refresh(self, model: nn.Module, images: Tensor, smoothing: Smoothing) -> None:
        """Take the model's current weights, in place, so that compiled code and graphs see them."""
        self.smoothing.adopt(smoothing)
        networks = self.network, rewritten(model, images[:2], self.tuning)
        ours, current = (chain(n.parameters(), n.buffers()) for n in networks)
        for old, new in zip(ours, current, strict=True):
            old.copy_(new)


Copy: TypeAlias = SearchCopy | FusedCopy


def new_copy(
    model: nn.Module, images: Tensor, tuning: Tuning, smoothing: Smoothing = PLAIN
) -> Copy:
    if Tuning.FUSED in tuning:
        return FusedCopy(model, images, smoothing)
    return SearchCopy(model, images, tuning, smoothing)

"""Replays passes as CUDA graphs, at the batch sizes that have proved common.

All graphs on a device share one stream and one memory pool. cuBLAS keeps a workspace for each
stream, and torch frees it when any graph of that stream ends (pytorch/pytorch#193402). Nothing runs
on this stream but captures, so its workspace lies in the pool, which lasts as long as any graph.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from robfast.core.record import Passes
from robfast.search.smoothing import Smoothing

SMALLEST_SIZE = 8
COMMON_CALLS = 8  # a capture takes the host about as long as so many calls without a graph
Pass = Callable[..., Tensor]  # of images, and of their soft slopes' widths if it is smoothed


@dataclass
class Shared:
    """By the graphs of one device. Jobs take turns, so no two use it at once."""

    stream: torch.cuda.Stream
    graphs: WeakSet[torch.cuda.CUDAGraph] = field(default_factory=WeakSet)
    replays: int = 0  # of forward graphs; each overwrites what the last one saved

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        other = next(iter(self.graphs), None)
        pool = None if other is None else other.pool()
        # Torch leaves our stream current if a capture fails. This context puts the caller's back.
        callers_stream = torch.cuda.stream(torch.cuda.current_stream())
        capture = torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local")
        with callers_stream, without_collection(), capture:
            yield
        self.graphs.add(graph)


@cache
def shared_on(device: torch.device) -> Shared:
    with torch.cuda.device(device):
        return Shared(torch.cuda.Stream())  # type: ignore[no-untyped-call]


@contextmanager
def without_collection() -> Iterator[None]:
    """An older graph that ended during a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def refusing_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def warm_up(model: Pass, images: Tensor, *widths: Tensor) -> None:
    """One gradient pass, in which kernels are compiled and chosen."""
    with torch.enable_grad():
        images = images.detach().clone().requires_grad_()
        torch.autograd.grad(model(images, *widths).sum(), images)


class Captured:
    """A forward and a backward graph, with the tensors that they read and write."""

    def __init__(self, model: Pass, images: Tensor, *widths: Tensor) -> None:
        self.shared = shared_on(images.device)
        self.inputs = [tensor.detach().clone() for tensor in (images, *widths)]
        self.forward = torch.cuda.CUDAGraph()
        self.backward = torch.cuda.CUDAGraph()
        leaf = self.inputs[0].detach().requires_grad_()
        with torch.cuda.device(images.device), torch.enable_grad():
            # A capture that fails midway can leave CUDA unusable. The usual cause is a wait.
            with refusing_waits():
                warm_up(model, *self.inputs)
            with self.shared.capturing(self.forward):
                outputs = model(leaf, *self.inputs[1:])
            self.slope = torch.zeros_like(outputs)
            with self.shared.capturing(self.backward):
                (self.gradient,) = torch.autograd.grad(outputs, leaf, self.slope)
        self.outputs = outputs.detach()

    def __call__(self, *inputs: Tensor) -> Tensor:
        replay: Callable[..., Tensor] = Replay.apply
        return replay(self, *inputs)


class Replay(torch.autograd.Function):
    """Results are copied out of the pool, since the next graph may write there."""

    @staticmethod
    def forward(ctx: Any, captured: Captured, *inputs: Tensor) -> Tensor:
        for static, given in zip(captured.inputs, inputs, strict=True):
            static.copy_(given)
        captured.forward.replay()
        captured.shared.replays += 1
        ctx.captured = captured
        ctx.replay = captured.shared.replays
        return captured.outputs.clone()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        captured = ctx.captured
        if ctx.replay != captured.shared.replays:
            raise RuntimeError("another CUDA graph ran between a forward and its backward pass")
        captured.slope.copy_(slope)
        captured.backward.replay()
        of_widths = [None for _ in captured.inputs[1:]]
        return None, captured.gradient.clone(), *of_widths


def padded(rows: Tensor, size: int) -> Tensor:
    if len(rows) == size:
        return rows
    return torch.cat([rows, rows[:1].detach().expand(size - len(rows), *rows.shape[1:])])


def padded_size(rows: int) -> int:
    """A multiple of 8. Above 32 there are four sizes to each doubling."""
    step = max(SMALLEST_SIZE, 2 ** (rows - 1).bit_length() // 8)
    return (rows + step - 1) // step * step


class Graphs:
    """`images` is a full batch. The smallest size is captured at once, to show that it can be."""

    def __init__(self, model: Pass, images: Tensor, smoothing: Smoothing, passes: Passes) -> None:
        self.model = model
        self.passes = passes  # counts the warm-ups; a capture itself computes nothing
        self.largest = len(images)
        self.calls: Counter[int] = Counter()
        self.captured: dict[int, Pass] = {}

        first = images[:SMALLEST_SIZE]
        widths = [] if smoothing.is_plain else [first.new_zeros(len(first))]
        passes.add(len(first), len(first))
        warm_up(model, first, *widths)  # a kernel's first use may wait for the device
        self.capture(first, *widths)

    def capture(self, images: Tensor, *widths: Tensor) -> None:
        self.passes.add(len(images), len(images))
        self.captured[len(images)] = Captured(self.model, images, *widths)

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        inputs = [images] if widths is None else [images, widths]
        if len(images) > self.largest:
            return self.model(*inputs)
        size = min(padded_size(len(images)), self.largest)
        self.calls[size] += 1
        if size not in self.captured and self.calls[size] == COMMON_CALLS:
            # Without the memory, or if the model waits at this size, it goes on without a graph.
            with suppress(RuntimeError):
                self.capture(*(padded(rows, size) for rows in inputs))
        if size not in self.captured:
            return self.model(*inputs)
        return self.captured[size](*(padded(rows, size) for rows in inputs))[: len(images)]

    def shrink(self, rows: int) -> None:
        """The pool is freed only with its last graph. Sizes that stay common are captured again."""
        self.largest = min(self.largest, rows)
        self.captured.clear()
        self.calls.clear()

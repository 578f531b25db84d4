"""The user's model as the engine calls it: float32 pixels in, logits out."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from robfast.core.verdict import Model
from robfast.data.layouts import in_model_layout, with_classes_first
from robfast.model.bpda import Bridges, Bridging
from robfast.model.chains import Checkpointing, in_steps
from robfast.model.heads import Head


class Normalise(nn.Module):
    """One mean and one deviation for each channel, or one for all."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            tensor = torch.tensor(values, dtype=torch.float32, device="cpu")
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.ndim - 2)
        return (x - self.mean.view(shape)) / self.std.view(shape)


class Chain(NamedTuple):
    """The modules that run many times in a pass, and are checkpointed."""

    steps: list[str]  # their names
    spared_bytes: int  # of the layers' outputs, for each image
    generators: set[str]  # that the model draws from


class Adapter(nn.Module):
    """The checks find its settings once, so that a pass checks nothing."""

    def __init__(
        self,
        model: Model,
        normalise: Normalise | None,
        channels_last: bool = False,
        gives_maps: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.normalise = normalise
        self.channels_last = channels_last
        self.gives_maps = gives_maps  # of logits, which have an axis of classes
        self.dtype = torch.float32
        self.head = Head()
        self.workarounds: tuple[Callable[[], AbstractContextManager[object]], ...] = ()
        self.copies_input = False  # the model writes to it
        self.pairs_lone_images = False  # the model drops the axis of a batch of one
        self.detaches = False  # the model has no gradient, and may fail if it is asked for one
        self.enables_grad = False  # the model takes gradients in its forward pass
        self.bridges: Bridges = {}
        self.chain: Chain | None = None

    def with_bridges(self, bridges: Bridges) -> "Adapter":
        other = copy.copy(self)
        other.bridges = bridges
        return other

    def prepared(self, x: Tensor) -> Tensor:
        if self.normalise:
            x = self.normalise(x)
        return in_model_layout(x, self.channels_last).to(self.dtype, copy=self.copies_input)

    def in_own_layout(self, output: object, model_input: Tensor) -> object:
        if not (self.channels_last and self.gives_maps):
            return output
        height, width = model_input.shape[1:3]
        return tree_map_only(
            (Tensor, np.ndarray),
            lambda maps: with_classes_first(torch.as_tensor(maps), height, width),
            output,
        )

    def call(self, model_input: Tensor) -> object:
        if not self.enables_grad:
            return self.in_own_layout(self.model(model_input), model_input)
        with torch.enable_grad():
            return self.in_own_layout(self.model(model_input), model_input)

    def output(self, x: Tensor, may_detach: bool = True) -> object:
        if self.detaches and may_detach:
            with torch.no_grad():
                return self.call(self.prepared(x.detach()))
        if not (self.workarounds and x.requires_grad):
            return self.call(self.prepared(x))
        with ExitStack() as stack:
            for workaround in self.workarounds:
                stack.enter_context(workaround())
            return self.call(self.prepared(x))

    def in_steps(self, x: Tensor, bridging: Bridging | None) -> AbstractContextManager[None]:
        if not (self.chain and isinstance(self.model, nn.Module)):
            return nullcontext()
        checkpointing = None
        if x.requires_grad:
            generators = self.chain.generators
            checkpointing = Checkpointing(x.device, generators, self.workarounds, bridging)
        return in_steps(
            [self.model.get_submodule(name) for name in self.chain.steps], checkpointing
        )

    def logits(self, x: Tensor, may_detach: bool = True) -> Tensor:
        if self.pairs_lone_images and len(x) == 1:
            return self.logits(torch.cat([x, x]), may_detach)[:1]
        logits: Tensor = self.head.logits(self.output(x, may_detach))
        is_elsewhere = isinstance(logits, Tensor) and logits.device != x.device
        return logits.to(x.device) if is_elsewhere else logits

    def bridged(self, x: Tensor, bridging: Bridging) -> Tensor:
        with self.in_steps(x, bridging), bridging:
            return bridging.reconnected(self.logits(x, may_detach=False))

    def forward(self, x: Tensor) -> Tensor:
        if self.bridges and x.requires_grad:
            return self.bridged(x, Bridging(self.bridges))
        if self.chain:
            with self.in_steps(x, None):
                return self.logits(x)
        return self.logits(x)

    def as_given(self) -> Model:
        """A function stays a function: its layers can be neither seen nor copied."""
        return self if isinstance(self.model, nn.Module) else self.forward

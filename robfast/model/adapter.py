"""The user's model as the engine calls it: float32 pixels in, logits out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from torch import Tensor, nn

from robfast.core.verdict import Model
from robfast.model.heads import Head


class Normalise(nn.Module):
    """One mean and one deviation for each channel, or one for all."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer(
            "mean", torch.tensor(mean, dtype=torch.float32, device="cpu"), persistent=False
        )
        self.register_buffer(
            "std", torch.tensor(std, dtype=torch.float32, device="cpu"), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.ndim - 2))
        return (x - self.mean.view(shape)) / self.std.view(shape)


class Adapter(nn.Module):
    """The checks find its settings once, so that a pass checks nothing."""

    def __init__(self, model: Model, normalise: Normalise | None) -> None:
        super().__init__()
        self.model, self.normalise = model, normalise
        self.dtype = torch.float32
        self.head = Head()
        self.workarounds: tuple[Callable[[], AbstractContextManager[object]], ...] = ()
        self.copies_input = self.pairs_lone_images = self.detaches = False

    def around(self, model: Model) -> "Adapter":
        """The same settings, for this model."""
        other = Adapter(model, self.normalise)
        flags = "copies_input", "pairs_lone_images", "detaches"
        for name in ("dtype", "head", "workarounds", *flags):
            setattr(other, name, getattr(self, name))
        return other

    def prepared(self, x: Tensor) -> Tensor:
        return (self.normalise(x) if self.normalise else x).to(self.dtype, copy=self.copies_input)

    def output(self, x: Tensor) -> object:
        if self.detaches:
            with torch.no_grad():
                return self.model(self.prepared(x.detach()))
        if not (self.workarounds and x.requires_grad):
            return self.model(self.prepared(x))
        with ExitStack() as stack:
            for workaround in self.workarounds:
                stack.enter_context(workaround())
            return self.model(self.prepared(x))

    def forward(self, x: Tensor) -> Tensor:
        if self.pairs_lone_images and len(x) == 1:
            return self.forward(torch.cat([x, x]))[:1]
        logits: Tensor = self.head.logits(self.output(x))
        return logits

    def as_given(self) -> Model:
        """A function stays a function: its layers can be neither seen nor copied."""
        return self if isinstance(self.model, nn.Module) else self.forward

"""A whole convolutional network on the kernels of csrc/cpu/: one call for each direction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast import _core
from robfast._core import IMAGE, NOTHING, PANEL, Activation, Operation
from robfast.kernels.cpu.filters import filters, in_whole_panels
from robfast.kernels.cpu.layers import WIDEST

Floats: TypeAlias = NDArray[np.float32]
Rows: TypeAlias = NDArray[np.int64]
Shape: TypeAlias = tuple[int, ...]  # channels, height and width


@dataclass(eq=False)
class Layer:
    """activation(operation(scale · source + shift) + addend). A source of None is the image."""

    operation: Operation
    source: "Layer | None"
    shape: Shape  # of its output
    window: tuple[int, int, int] = 1, 1, 0  # size, stride and padding
    weight: Tensor | None = None  # with two axes, it takes its source flattened
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    addend: "Layer | None" = None
    activation: Activation = Activation.NONE
    ramp: tuple[float, float, float, bool] = 0, math.inf, 0, False  # as in csrc/cpu/network.h
    spreads: Tensor | None = None


def widened(shape: Shape) -> Shape:
    return shape[0] + -shape[0] % PANEL, *shape[1:]


def packed(layer: Layer, numbers: dict[Layer | None, int], image: Shape) -> _core.Layer:
    """Every layer but the last gives whole panels of channels."""
    is_last = numbers[layer] == max(numbers.values())
    takes, both = image if layer.source is None else widened(layer.source.shape), None
    if (weight := layer.weight) is not None:
        if layer.source:
            is_flat = weight.ndim == 2
            weight = in_whole_panels(weight.view(-1, *layer.source.shape) if is_flat else weight, 1)
            if is_flat:
                weight = weight.permute(0, 2, 3, 1).flatten(1)[:, :, None, None]
                takes = weight.shape[1:]
        weight = weight if is_last else in_whole_panels(weight)
        pair = filters(weight, layer.bias, *layer.window[1:], layer.scale, layer.source is None)
        both = [direction.arrays() for direction in pair]

    def array(channels: Tensor | None, size: int) -> Floats | None:
        return None if channels is None else in_whole_panels(channels)[:size].numpy()

    gives = layer.shape if is_last else widened(layer.shape)
    return _core.Layer(
        operation=layer.operation,
        source=numbers[layer.source],
        addend=numbers[layer.addend] if layer.addend else NOTHING,
        takes=takes,
        gives=gives,
        window=[*layer.window, 1, 0],
        filters=both,
        scale=array(layer.scale, takes[0]),
        shift=array(layer.shift, takes[0]),
        activation=layer.activation,
        ramp=layer.ramp,
        spreads=array(layer.spreads, gives[0]),
    )


class Differentiate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, widths: Floats, network: "Network") -> Tensor:
        outputs, ctx.pullback = network.with_pullback(images.detach().numpy(), widths)
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        return torch.from_numpy(ctx.pullback(slopes.numpy())), None, None


class Network:
    """The last layer is a plain linear one."""

    def __init__(self, layers: Sequence[Layer], image: Shape) -> None:
        numbers = {None: IMAGE} | {layer: number for number, layer in enumerate(layers)}
        self.core = _core.Network([packed(layer, numbers, image) for layer in layers])
        self.image, self.classes = image, layers[-1].shape[0]
        self.instruction_set = WIDEST
        self.spare: list[Floats] = []  # for slopes: fresh memory would cost page faults

    def room_for_slopes(self, images: int) -> Floats:
        size = images * self.core.saved_size
        if self.spare and len(spare := self.spare.pop()) >= size:
            return spare
        room = np.empty(size + PANEL, np.float32)  # NumPy asks for huge pages, and does not align
        return room[-room.ctypes.data // room.itemsize % PANEL :]

    def forward(
        self,
        images: Floats,
        rows: Rows | None = None,
        widths: Floats | None = None,
        saved: Floats | None = None,
    ) -> Floats:
        """The outputs for these `rows` of the images, or for all."""
        outputs = np.empty((len(images if rows is None else rows), self.classes), np.float32)
        where = torch.get_num_threads(), self.instruction_set
        self.core.forward(images, rows, outputs[:, :, None, None], widths, saved, *where)
        return outputs

    def with_pullback(
        self, images: Floats, widths: Floats, rows: Rows | None = None
    ) -> tuple[Floats, Callable[[Floats], Floats]]:
        """The outputs, and what takes their gradient to the images', once. Neighbours with the same
        row and width share a forward pass."""
        origins, own_widths = None, widths
        if rows is not None and (is_same := rows[1:] == rows[:-1]).any():
            is_new = np.append(True, ~is_same | (widths[1:] != widths[:-1]))
            origins, rows, own_widths = is_new.cumsum() - 1, rows[is_new], widths[is_new]
        held = [self.room_for_slopes(len(widths))]
        outputs = self.forward(images, rows, own_widths, held[0])

        def pullback(slopes: Floats) -> Floats:
            gradient, saved = np.empty((len(widths), *self.image), np.float32), held.pop()
            where = torch.get_num_threads(), self.instruction_set
            self.core.backward(slopes[:, :, None, None], origins, gradient, widths, saved, *where)
            self.spare = [saved]
            return gradient

        return outputs if origins is None else outputs[origins], pullback

    def __call__(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        if not (images.requires_grad and torch.is_grad_enabled()):
            return torch.from_numpy(self.forward(images.detach().numpy()))
        apply: Callable[..., Tensor] = Differentiate.apply
        return apply(
            images, (images.new_zeros(len(images)) if widths is None else widths).numpy(), self
        )

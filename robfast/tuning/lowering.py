"""Lowers a frozen model to the layers of `kernels.network`, by watching the calls of one pass.

It refuses a model that does anything else with a tensor that came from the images, such as
branching on its values.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robfast._core import Activation, Operation
from robfast.kernels.network import Layer
from robfast.model.kinks import KINKS, Kink, Scales, Sides, pair
from robfast.model.slopes import POOLING_SPREAD, MaxPool

SHAPE_QUERIES = {"size", "dim", "len", "shape", "ndim", "dtype", "device", "is_floating_point"}
SHAPE_QUERIES |= {"is_contiguous", "requires_grad", "numel"}
NO_OPERATIONS = {"contiguous", "clone", "to", "float", "dropout", "dropout2d"}
RESHAPES = {"flatten", "view", "reshape", "squeeze"}
SMOOTH = {name.lower(): Activation[name] for name in ("SIGMOID", "TANH", "SILU", "GELU")}


class NotFusible(Exception):
    """The model does something that no fused layer does."""


class Value(NamedTuple):
    """A tensor that came from the images. Without a layer, it is the images, scaled and shifted."""

    layer: Layer | None
    scale: Tensor | None = None
    shift: Tensor | None = None


def require(holds: object, what: str) -> None:
    if not holds:
        raise NotFusible(f"no fused layer has {what}")


def square(sides: Sides) -> int:
    down, across = pair(sides)
    require(down == across, "a window that is not square")
    return down


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


class Lowering(TorchFunctionMode):
    """A method `on_NAME` takes the result of torch's function, then that function's arguments."""

    def __init__(self, images: Tensor, scales: Scales) -> None:
        super().__init__()
        self.scales, self.layers = iter(scales), list[Layer]()
        self.values = {images: Value(None)}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        kink = KINKS[func](*args, **kwargs) if func in KINKS and args else None
        spreads = next(self.scales, None) if kink else None
        if name in SHAPE_QUERIES or not self.follows_images(*args, *kwargs.values()):
            return func(*args, **kwargs)
        y = func(*args, **kwargs)
        require(isinstance(y, Tensor) and y.dtype == torch.float32 and y.ndim in (2, 4), name)
        if kink:
            value = self.at_kink(y, args[0], kink, spreads)
        elif name in SMOOTH and kwargs.get("approximate", "none") == "none":
            value = self.add(y, Operation.COPY, args[0], activation=SMOOTH[name])
        elif name in NO_OPERATIONS or name in RESHAPES:
            require(y.shape in (args[0].shape, args[0].flatten(1).shape), f"this {name}")
            value = self.values[args[0]]
        else:
            require(reader := getattr(self, f"on_{name}", None), name)
            try:
                value = reader(y, *args, **kwargs)  # type: ignore[misc]
            except TypeError:  # an option that the reader does not take
                raise NotFusible(f"no fused layer has this {name}") from None
        # A write in place shows in every view of the same memory.
        if y in self.values and value is not self.values[y]:
            views = [x for x in self.values if x.data_ptr() == y.data_ptr()]
            require(all(x.numel() == y.numel() for x in views), "a write to part of a tensor")
            self.values |= dict.fromkeys(views, value)
        self.values[y] = value
        return y

    def follows_images(self, *arguments: object) -> bool:
        return any(tensor in self.values for tensor in tensors_in(arguments))

    def layer_of(self, x: Tensor) -> Layer:
        layer = self.values[x].layer if x in self.values else None
        if layer is None:
            raise NotFusible("only a convolution can take the images in a fused network")
        return layer

    def append(self, layer: Layer) -> Value:
        self.layers.append(layer)
        return Value(layer)

    def add(self, y: Tensor, operation: Operation, x: Tensor, **fields: Any) -> Value:
        source, shape = self.layer_of(x), (*y.shape[1:], 1, 1)[:3]
        is_flat = x.ndim == 2 and "weight" in fields
        require(is_flat or x.shape[1] == source.shape[0], "this use of a flattened image")
        return self.append(Layer(operation, source, shape, **fields))

    def at_kink(self, y: Tensor, x: Tensor, kink: Kink, spreads: Tensor | None) -> Value:
        if isinstance(kink, MaxPool):
            spreads = None if spreads is None else POOLING_SPREAD * spreads
            window = tuple(map(square, kink.window))
            return self.add(y, Operation.MAXIMUM, x, window=window, spreads=spreads)
        require(not isinstance(kink.leak, Tensor), "prelu")
        low = -math.inf if kink.low is None else kink.low
        ramp = low, math.inf if kink.high is None else kink.high, kink.leak or 0, kink.is_closed
        return self.add(
            y, Operation.COPY, x, activation=Activation.RAMP, ramp=ramp, spreads=spreads
        )

    def affine(self, y: Tensor, x: Tensor, scale: Any, shift: Any) -> Value:
        """With a number for each channel."""
        require(x in self.values and y.shape == x.shape, "this arithmetic")
        each = y.new_zeros(1, y.shape[1], *[1] * (y.ndim - 2))
        is_fixed = not self.follows_images(scale, shift)
        require(is_fixed and (each + scale + shift).shape == each.shape, "this arithmetic")
        scale, shift = ((each + number).flatten().float() for number in (scale, shift))
        if (before := self.values[x]).layer:
            return self.add(y, Operation.COPY, x, scale=scale, shift=shift)
        if before.scale is None:
            return Value(None, scale, shift)
        return Value(None, scale * before.scale, scale * before.shift + shift)

    def on_add(self, y: Tensor, x: Tensor, other: Any) -> Value:
        if not self.follows_images(other):
            return self.affine(y, x, 1, other)
        require(x.shape == other.shape, "a sum of different shapes")
        early, late = sorted((x, other), key=lambda t: self.layers.index(self.layer_of(t)))
        return self.add(y, Operation.COPY, late, addend=self.layer_of(early))

    def on_sub(self, y: Tensor, x: Tensor, other: Any) -> Value:
        require(not self.follows_images(other), "a difference")
        return self.affine(y, x, 1, -other)

    def on_mul(self, y: Tensor, x: Tensor, other: Any) -> Value:
        return self.affine(y, x, other, 0)

    def on_div(self, y: Tensor, x: Tensor, other: Any) -> Value:
        require(not self.follows_images(other), "a quotient")
        return self.affine(y, x, 1 / other, 0)

    def on_addcmul(self, y: Tensor, shift: Tensor, x: Tensor, scale: Tensor) -> Value:
        return self.affine(y, x, scale, shift)

    def on_conv2d(
        self,
        y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sides = 1,
        padding: Sides | str = 0,
        dilation: Sides = 1,
        groups: int = 1,
    ) -> Value:
        size = square(weight.shape[2:])
        if isinstance(padding, str):
            require(size % 2, "uneven padding")
            padding = size // 2 if padding == "same" else 0
        require(groups == square(dilation) == 1, "a grouped or dilated convolution")
        require(weight not in self.values and square(padding) < size, "this convolution")
        source, window = self.values[x], (size, square(stride), square(padding))
        shape, scaling = tuple(y.shape[1:]), source[1:]
        return self.append(
            Layer(Operation.CONVOLVE, source.layer, shape, window, weight, bias, *scaling)
        )

    def on_linear(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
        require(x.ndim == 2 and weight not in self.values, "a linear layer along an image's rows")
        return self.add(y, Operation.CONVOLVE, x, weight=weight.contiguous(), bias=bias)

    def on_avg_pool2d(
        self,
        y: Tensor,
        x: Tensor,
        kernel_size: Sides,
        stride: Sides | None = None,
        padding: Sides = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        size, stride, padding = map(square, (kernel_size, stride or kernel_size, padding))
        overhangs = ceil_mode and any((side + 2 * padding - size) % stride for side in x.shape[2:])
        is_plain = (count_include_pad or not padding) and not (overhangs or divisor_override)
        require(is_plain, "this average")
        return self.add(y, Operation.AVERAGE, x, window=(size, stride, padding))

    def on_adaptive_avg_pool2d(self, y: Tensor, x: Tensor, output_size: object) -> Value:
        size, rest = divmod(square(x.shape[2:]), square(y.shape[2:]))
        require(not rest, "uneven windows")
        return self.on_avg_pool2d(y, x, size)

    def on_mean(self, y: Tensor, x: Tensor, dim: Sides = (), keepdim: bool = False) -> Value:
        axes = sorted(axis % 4 for axis in dim) if isinstance(dim, Sequence) else None
        require(x.ndim == 4 and axes == [2, 3], "this mean")
        return self.on_avg_pool2d(y, x, x.shape[2:])

    def on_getitem(self, y: Tensor, x: Tensor, index: Any) -> Value:
        """Every nth pixel, as in a residual network's shortcut."""
        step = getattr(index[-1], "step", None) if isinstance(index, tuple) else None
        whole, strided = slice(None), slice(None, None, step)
        require(step and index == (whole, whole, strided, strided), "this index")
        return self.on_avg_pool2d(y, x, 1, step)

    def on_pad(
        self, y: Tensor, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Value:
        """Channels of zeros, as in a residual network's shortcut."""
        is_zero = mode == "constant" and not value and x.ndim == 4
        require(is_zero and len(pad) == 6 and not any(pad[:4]), "this padding")
        weight = nn.functional.pad(x.new_ones(x.shape[1]).diag(), (0, 0, *pad[4:]))
        return self.add(y, Operation.CONVOLVE, x, weight=weight[:, :, None, None])


def merged(layers: list[Layer], last: Layer) -> list[Layer]:
    """Those that lead to the last. A sum or an activation joins a source that only it uses."""
    users: Counter[Layer | None] = Counter([last])
    for layer in reversed(layers):
        users.update([layer.source, layer.addend] if users[layer] else [])
    kept: list[Layer] = []
    for layer in filter(users.__getitem__, layers):
        source = layer.source
        if (
            layer.operation == Operation.COPY
            and layer.scale is None
            and source is not None
            and users[source] == 1
            and source.operation != Operation.MAXIMUM
            and source.activation == Activation.NONE
            and not (source.addend and layer.addend)
        ):
            own = {name: vars(layer)[name] for name in ("activation", "ramp", "spreads")}
            vars(layer).update(vars(replace(source, addend=source.addend or layer.addend, **own)))
            kept.remove(source)
        kept.append(layer)
    return kept


def lowered(model: Callable[[Tensor], Tensor], images: Tensor, scales: Scales) -> list[Layer]:
    """Makes one forward pass over the images."""
    lowering = Lowering(images := images.clone(), scales)
    with torch.no_grad(), lowering:
        outputs = model(images)
    last = lowering.layer_of(outputs)
    if last.weight is None or last.weight.ndim != 2:
        lowering.on_linear(outputs, outputs, outputs.new_ones(outputs.shape[1]).diag())
        last = lowering.layers[-1]
    return merged(lowering.layers, last)

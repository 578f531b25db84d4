"""Lowers a rewritten graph to the layers of `kernels.cpu.network`.

It refuses a model that does anything else with a tensor that came from the images, such as
branching on its values.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robfast._core import LARGEST_MAXIMUM, Activation, Operation
from robfast.kernels.cpu.network import Layer
from robfast.search.activations import ACTIVATIONS, Piecewise, Scales, Sides, pair
from robfast.search.slopes import POOLING_SPREAD, MaxPool
from robfast.tuning.graph import ALIASES, Graph, ModuleCall, Node, nodes_in
from robfast.tuning.rewrite import Affine

SMOOTH = {name.lower(): Activation[name] for name in ("SIGMOID", "TANH", "SILU", "GELU")}
LARGEST_MAP = 2**10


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


def identity(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float32, device="cpu")


class Lowering:
    """A method `on_NAME` takes the node of a call of torch's function NAME, then its arguments."""

    def __init__(self, graph: Graph, scales: Scales) -> None:
        self.replacements, self.scales = graph.replacements, iter(scales)
        self.layers: list[Layer] = []
        self.values = {graph.input: Value(None)}

    def lower(self, nodes: list[Node]) -> None:
        for node in nodes:
            if isinstance(node, ModuleCall):
                self.lower_module(node)
            else:
                self.lower_function(node)

    def lower_module(self, y: ModuleCall) -> None:
        module = self.replacements.get(y.function) if isinstance(y.function, nn.Module) else None
        if module is None or not y.dtype:
            self.lower(y.body)
            if y.dtype:
                self.values[y] = self.value_of(y.result)
        else:
            require(y.dtype == torch.float32, f"this {y.name}")
            x = y.inputs or next(node.inputs for node in y.body if node.inputs)  # if by keyword
            self.values[y] = self.replacement(y, x[0], module)

    def replacement(self, y: Node, x: Node, module: nn.Module) -> Value:
        if isinstance(module, Affine):
            return self.affine(y, x, module.scale, module.shift)
        if isinstance(module, nn.SiLU):
            return self.add(y, Operation.COPY, x, activation=Activation.SILU)
        if isinstance(module, nn.Conv2d):
            require(module.padding_mode == "zeros", "this padding")
            options = module.stride, module.padding, module.dilation, module.groups
            return self.on_conv2d(y, x, module.weight, module.bias, *options)
        require(isinstance(module, nn.Identity), type(module).__name__)
        return self.value_of(x)

    def lower_function(self, y: Node) -> None:
        name, args, kwargs = y.name, y.args, y.kwargs
        require(name != "prelu" or not y.inputs, name)
        piecewise = (
            ACTIVATIONS[y.function](*args, **kwargs) if y.function in ACTIVATIONS and args else None
        )
        # Calibration numbers every such call, even one on a constant.
        spreads = next(self.scales, None) if piecewise else None
        if not y.inputs:
            return
        require(y.dtype == torch.float32 and y.ndim in (2, 4), name)
        if piecewise:
            value = self.piecewise_linear(y, args[0], piecewise, spreads)
        elif name in SMOOTH and kwargs.get("approximate", "none") == "none":
            value = self.add(y, Operation.COPY, y.inputs[0], activation=SMOOTH[name])
        elif name in ALIASES:
            value, x = self.value_of(args[0]), args[0]
            is_updated_view = y.function is None  # its shape was checked when it was made
            flat = x.shape[0], math.prod(x.shape[1:])
            require(y.shape in (x.shape, flat) or is_updated_view, f"this {name}")
        else:
            require(reader := getattr(self, f"on_{name}", None), name)
            try:
                value = reader(y, *args, **kwargs)  # type: ignore[misc]
            except TypeError:  # an option that the reader does not take
                raise NotFusible(f"no fused layer has this {name}") from None
        self.values[y] = value

    def value_of(self, x: Node | None) -> Value:
        if x is None or x not in self.values:
            raise NotFusible("no fused layer has a call that cannot be recorded")
        return self.values[x]

    def layer_of(self, x: Node | None) -> Layer:
        if (layer := self.value_of(x).layer) is None:
            raise NotFusible("only a convolution can take the images in a fused network")
        return layer

    def append(self, layer: Layer) -> Value:
        self.layers.append(layer)
        return Value(layer)

    def add(self, y: Node, operation: Operation, x: Node, **fields: Any) -> Value:
        source, shape = self.layer_of(x), (*y.shape[1:], 1, 1)[:3]
        is_flat = x.ndim == 2 and "weight" in fields
        require(is_flat or x.shape[1] == source.shape[0], "this use of a flattened image")
        return self.append(Layer(operation, source, shape, **fields))

    def piecewise_linear(self, y: Node, x: Node, call: Piecewise, spreads: Tensor | None) -> Value:
        if isinstance(call, MaxPool):
            spreads = None if spreads is None else POOLING_SPREAD * spreads
            window = tuple(map(square, call.window))
            require(window[0] <= LARGEST_MAXIMUM, "so large a maximum")
            return self.add(y, Operation.MAXIMUM, x, window=window, spreads=spreads)
        assert not isinstance(call.leak, Tensor)  # prelu was refused
        low = -math.inf if call.low is None else call.low
        ramp = low, math.inf if call.high is None else call.high, call.leak or 0, call.is_closed
        return self.add(
            y, Operation.COPY, x, activation=Activation.RAMP, ramp=ramp, spreads=spreads
        )

    def affine(self, y: Node, x: Node, scale: Any, shift: Any) -> Value:
        """scale · x + shift, with a constant for each channel."""
        require(x in self.values and y.shape == x.shape, "this arithmetic")
        each = torch.zeros(1, y.shape[1], *[1] * (y.ndim - 2), dtype=torch.float32, device="cpu")
        is_fixed = not nodes_in((scale, shift))
        require(is_fixed and (each + scale + shift).shape == each.shape, "this arithmetic")
        scale, shift = ((each + number).flatten().float() for number in (scale, shift))
        if (before := self.values[x]).layer:
            return self.add(y, Operation.COPY, x, scale=scale, shift=shift)
        if before.scale is None:
            return Value(None, scale, shift)
        return Value(None, scale * before.scale, scale * before.shift + shift)

    def on_add(self, y: Node, x: Node, other: Any) -> Value:
        if not nodes_in(other):
            return self.affine(y, x, 1, other)
        require(isinstance(x, Node) and x.shape == other.shape, "a sum of different shapes")
        early, late = sorted((x, other), key=lambda t: self.layers.index(self.layer_of(t)))
        return self.add(y, Operation.COPY, late, addend=self.layer_of(early))

    def on_sub(self, y: Node, x: Node, other: Any) -> Value:
        require(not nodes_in(other), "a difference")
        return self.affine(y, x, 1, -other)

    def on_mul(self, y: Node, x: Node, other: Any) -> Value:
        return self.affine(y, x, other, 0)

    def on_div(self, y: Node, x: Node, other: Any) -> Value:
        require(not nodes_in(other), "a quotient")
        return self.affine(y, x, 1 / other, 0)

    def on_addcmul(self, y: Node, shift: Tensor, x: Node, scale: Tensor) -> Value:
        return self.affine(y, x, scale, shift)

    def on_conv2d(
        self,
        y: Node,
        x: Node,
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
        require(not nodes_in((weight, bias)) and square(padding) < size, "this convolution")
        source, window = self.value_of(x), (size, square(stride), square(padding))
        shape, scaling = tuple(y.shape[1:]), source[1:]
        return self.append(
            Layer(Operation.CONVOLVE, source.layer, shape, window, weight, bias, *scaling)
        )

    def on_linear(self, y: Node, x: Node, weight: Tensor, bias: Tensor | None = None) -> Value:
        require(
            x.ndim == 2 and not nodes_in((weight, bias)), "a linear layer along an image's rows"
        )
        return self.add(y, Operation.CONVOLVE, x, weight=weight.contiguous(), bias=bias)

    def on_avg_pool2d(
        self,
        y: Node,
        x: Node,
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

    def on_adaptive_avg_pool2d(self, y: Node, x: Node, output_size: object) -> Value:
        size, rest = divmod(square(x.shape[2:]), square(y.shape[2:]))
        require(not rest, "uneven windows")
        return self.on_avg_pool2d(y, x, size)

    def on_mean(self, y: Node, x: Node, dim: Sides = (), keepdim: bool = False) -> Value:
        axes = sorted(axis % 4 for axis in dim) if isinstance(dim, Sequence) else None
        require(x.ndim == 4 and axes == [2, 3], "this mean")
        return self.on_avg_pool2d(y, x, x.shape[2:])

    def on_getitem(self, y: Node, x: Node, index: Any) -> Value:
        """Every nth pixel, as in a residual network's shortcut."""
        step = getattr(index[-1], "step", None) if isinstance(index, tuple) else None
        whole, strided = slice(None), slice(None, None, step)
        require(step and index == (whole, whole, strided, strided), "this index")
        return self.on_avg_pool2d(y, x, 1, step)

    def on_pad(
        self, y: Node, x: Node, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Value:
        """Channels of zeros, as in a residual network's shortcut."""
        is_zero = mode == "constant" and not value and x.ndim == 4
        require(is_zero and len(pad) == 6 and not any(pad[:4]), "this padding")
        weight = nn.functional.pad(identity(x.shape[1]), (0, 0, *pad[4:]))
        return self.add(y, Operation.CONVOLVE, x, weight=weight[:, :, None, None])


def fuse_activations(layers: list[Layer], last: Layer) -> list[Layer]:
    """Merges each sum or activation into a source that only it uses, and drops unused layers."""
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


def lowered(graph: Graph, scales: Scales) -> list[Layer]:
    """`scales` are the calibrated scales of the soft slopes. The last layer is a linear one."""
    lowering = Lowering(graph, scales)
    lowering.lower(graph.nodes)
    last = lowering.layer_of(output := graph.output)
    if output and (last.weight is None or last.weight.ndim != 2):
        is_map = last.shape[0] < output.shape[1]  # its identity would have a row for each logit
        require(not is_map or output.shape[1] <= LARGEST_MAP, "so large a map as its output")
        lowering.on_linear(output, output, identity(output.shape[1]))
        last = lowering.layers[-1]
    return fuse_activations(lowering.layers, last)

"""Frozen layers with weights packed once: Conv2d for csrc/cpu/layers/, and Linear for oneDNN.

Torch's CPU convolution prepares its weights again at every call, has no Winograd algorithm, and is
slow at the input gradient of a first layer, which training never needs and an attack always does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from robfast import _core
from robfast.kernels.cpu.filters import Filter, filters

WIDEST = -1  # selects the widest instruction set that the CPU has
FEWEST_WEIGHTS = 2**16  # in a Linear; with fewer, packing them at each call costs next to nothing
USUAL_ROWS = 512  # a hint for oneDNN's layout, which serves any number


def run(
    x: Tensor, weights: Tensor, bias: Tensor, window: list[int], is_winograd: bool, shape: list[int]
) -> Tensor:
    out = new_output(x, weights, bias, window, is_winograd, shape)
    x = x.contiguous(memory_format=torch.channels_last) if is_winograd else x
    given = Filter(weights, bias, window, is_winograd).arrays()
    _core.convolve(x.detach().numpy(), out.numpy(), given, torch.get_num_threads(), WIDEST)
    return out


def new_output(
    x: Tensor, weights: Tensor, bias: Tensor, window: list[int], is_winograd: bool, shape: list[int]
) -> Tensor:
    """Channels-last, except an image's gradient, which the engine wants in the image's layout."""
    layout = torch.channels_last if shape[1] > 4 else torch.contiguous_format
    return torch.empty(shape, dtype=torch.float32, device=x.device, memory_format=layout)


# What torch.compile sees. Calling it costs more than a small convolution, so eager code does not.
operator = torch.library.custom_op("robfast::convolve", run, mutates_args=())
operator.register_fake(new_output)


def suits_convolution(conv: nn.Conv2d) -> bool:
    pairs = (conv.kernel_size, conv.stride, conv.padding)
    square = all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in pairs)
    simple = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    return square and simple and int(conv.padding[0]) < conv.kernel_size[0]


class Packed(nn.Module):
    """One direction of a convolution."""

    weights: Tensor
    bias: Tensor

    def __init__(self, packed: Filter) -> None:
        super().__init__()
        self.register_buffer("weights", packed.weights)
        self.register_buffer("bias", packed.bias)
        self.window, self.is_winograd = packed.window, packed.is_winograd

    def convolve(self, x: Tensor, shape: list[int]) -> Tensor:
        kernel = operator if torch.compiler.is_compiling() else run
        return kernel(x, self.weights, self.bias, self.window, self.is_winograd, shape)


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Convolution") -> Tensor:
        ctx.layer, ctx.shape = layer, list(x.shape)
        return layer.convolve(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.back.convolve(gradient, ctx.shape), None


class Convolution(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.outputs, bias = conv.out_channels, None if conv.bias is None else conv.bias.detach()
        both = filters(conv.weight.detach(), bias, conv.stride[0], int(conv.padding[0]))
        self.forth, self.back = map(Packed, both)

    def convolve(self, x: Tensor) -> Tensor:
        size, stride, padding, *_ = self.forth.window
        height, width = ((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
        return self.forth.convolve(x, [x.shape[0], self.outputs, height, width])

    def forward(self, x: Tensor) -> Tensor:
        return Convolve.apply(x, self) if x.requires_grad else self.convolve(x)


def suits_packed_linear(linear: nn.Linear) -> bool:
    is_available: Any = torch.backends.mkldnn.is_available
    return linear.weight.numel() >= FEWEST_WEIGHTS and is_available()


def pack_linear(weight: Tensor) -> Any:
    """With the operators that torch.compile uses for a frozen model."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)


def multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "PackedLinear") -> Any:
        ctx.layer = layer
        return multiply(x, layer.forth, layer.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return multiply(gradient, ctx.layer.back, None), None


class PackedLinear(nn.Module):
    forth: Tensor
    back: Tensor
    bias: Tensor | None

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self.register_buffer("forth", pack_linear(weight))
        self.register_buffer("back", pack_linear(weight.T))
        self.register_buffer("bias", None if linear.bias is None else linear.bias.detach())

    def forward(self, x: Tensor) -> Any:
        return Multiply.apply(x, self) if x.requires_grad else multiply(x, self.forth, self.bias)

"""A frozen Conv2d on the kernels of csrc/layers/.

Torch's CPU convolution prepares its weights again at every call, has no Winograd algorithm, and is
slow at the input gradient of a first layer, which training never needs and an attack always does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from robfast import _core
from robfast.kernels.filters import Filter, filters

WIDEST = -1  # of the instruction sets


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


def suits(conv: nn.Conv2d) -> bool:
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

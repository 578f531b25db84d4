"""A frozen Conv2d on the kernels of csrc/conv.cpp.

Torch's CPU convolution prepares its weights again at every call, has no Winograd algorithm, and is
slow at the input gradient of a first layer, which training never needs and an attack always does.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from robfast import _core
from robfast._core import PANEL

LARGEST_DIRECT = 2**16  # weights; more would not stay in the second-level cache
NARROWEST_WINOGRAD = 32  # channels; with fewer the transforms cost more than they save
WINOGRAD_FILTER = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # ÷ 24


def run(x: Tensor, weights: Tensor, bias: Tensor, shape: list[int], window: list[int]) -> Tensor:
    """`window` is empty for Winograd's algorithm."""
    out, threads = new_output(x, weights, bias, shape, window), torch.get_num_threads()
    if window:
        arrays = x.detach().numpy(), out.numpy(), weights.numpy(), bias.numpy()
        _core.convolve_directly(*arrays, *window, threads)
    else:
        source = x.detach().contiguous(memory_format=torch.channels_last).numpy()
        _core.convolve_winograd(source, out.numpy(), weights.numpy(), bias.numpy(), threads)
    return out


def new_output(
    x: Tensor, weights: Tensor, bias: Tensor, shape: list[int], window: list[int]
) -> Tensor:
    """Channels-last, except an image's gradient, which the engine wants in the image's layout."""
    layout = torch.channels_last if shape[1] > 4 else torch.contiguous_format
    return torch.empty(shape, dtype=torch.float32, device=x.device, memory_format=layout)


# What torch.compile sees. Calling it costs more than a small convolution, so eager code does not.
operator = torch.library.custom_op("robfast::convolve", run, mutates_args=())
operator.register_fake(new_output)


def panels(columns: Tensor) -> Tensor:
    """[…, rows, outputs] as […, panel, rows, PANEL], padded with zeros."""
    padded = pad(columns, (0, -columns.shape[-1] % PANEL))
    return torch.unflatten(padded, -1, (-1, PANEL)).transpose(-3, -2).contiguous()


def pack_directly(weight: Tensor) -> Tensor:
    return panels(weight.permute(2, 3, 1, 0).flatten(0, 2))


def pack_winograd(weight: Tensor) -> Tensor:
    transform = weight.new_tensor(WINOGRAD_FILTER) / 24
    taps = torch.unflatten(pack_directly(weight), 1, (9, -1)).transpose(0, 1)
    return (torch.kron(transform, transform) @ taps.flatten(1)).contiguous()


def transposed(weight: Tensor, stride: int) -> Tensor:
    """The stride-1 filters that give the input gradient, one set for each phase of the stride."""
    outputs, inputs, size, _ = weight.shape
    taps = -(-size // stride)
    padded = pad(weight, (0, taps * stride - size) * 2)
    phases = padded.reshape(outputs, inputs, taps, stride, taps, stride).flip(2, 4)
    return phases.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)


def is_plain(conv: nn.Conv2d) -> bool:
    pairs = (conv.kernel_size, conv.stride, conv.padding)
    square = all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in pairs)
    simple = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    return square and simple and int(conv.padding[0]) < conv.kernel_size[0]


def suits_winograd(conv: nn.Conv2d) -> bool:
    widths = (conv.in_channels, conv.out_channels)
    wide = all(width >= NARROWEST_WINOGRAD and width % PANEL == 0 for width in widths)
    return wide and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))


def suits(conv: nn.Conv2d) -> bool:
    return is_plain(conv) and (suits_winograd(conv) or conv.weight.numel() <= LARGEST_DIRECT)


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Convolution") -> Tensor:
        ctx.layer, ctx.shape = layer, list(x.shape)
        return layer.convolve(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer, kernel = ctx.layer, operator if torch.compiler.is_compiling() else run
        return kernel(
            gradient, layer.back_weights, layer.no_bias, ctx.shape, layer.back_window
        ), None


class Convolution(nn.Module):
    weights: Tensor
    packed_bias: Tensor
    back_weights: Tensor
    no_bias: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight = conv.weight.detach()
        size, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        self.geometry = conv.out_channels, size, stride, padding
        back = transposed(weight, stride)
        self.window = [size, stride, padding, 1, 0]
        self.back_window = [back.shape[2], 1, back.shape[2] - 1 - padding // stride]
        self.back_window += [stride, padding % stride]
        pack = pack_directly
        if suits_winograd(conv):
            pack, self.window, self.back_window = pack_winograd, [], []
        bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach()
        self.register_buffer("weights", pack(weight))
        self.register_buffer("packed_bias", panels(bias[None]))
        self.register_buffer("back_weights", pack(back))
        self.register_buffer("no_bias", panels(weight.new_zeros(1, len(back))))

    def convolve(self, x: Tensor) -> Tensor:
        channels, size, stride, padding = self.geometry
        height, width = ((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
        kernel = operator if torch.compiler.is_compiling() else run
        return kernel(
            x, self.weights, self.packed_bias, [x.shape[0], channels, height, width], self.window
        )

    def forward(self, x: Tensor) -> Tensor:
        return Convolve.apply(x, self) if x.requires_grad else self.convolve(x)

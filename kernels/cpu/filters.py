"""Packs weights for csrc/cpu/layers/. A convolution's input gradient is a second convolution."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from robfast._core import PANEL

WINOGRAD_FILTER = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # ÷ 24


class Filter(NamedTuple):
    """As in csrc/cpu/network.h."""

    weights: Tensor
    bias: Tensor
    window: list[int]  # size, stride, padding, spread and shift
    is_winograd: bool

    def arrays(self) -> tuple[Any, Any, list[int], bool]:
        return self.weights.numpy(), self.bias.numpy(), self.window, self.is_winograd


def in_whole_panels(tensor: Tensor, axis: int = 0) -> Tensor:
    later = tensor.ndim - 1 - axis % tensor.ndim
    return pad(tensor, (0, 0) * later + (0, -tensor.shape[axis] % PANEL))


def pack_directly(weight: Tensor) -> Tensor:
    return (
        torch.unflatten(in_whole_panels(weight), 0, (-1, PANEL)).permute(0, 3, 4, 2, 1).contiguous()
    )


def pack_winograd(weight: Tensor) -> Tensor:
    transform = weight.new_tensor(WINOGRAD_FILTER) / 24
    taps = pack_directly(weight).flatten(1, 2).transpose(0, 1)
    return (torch.kron(transform, transform) @ taps.flatten(1)).contiguous()


def transposed(weight: Tensor, stride: int) -> Tensor:
    """The stride-1 filters that give the input gradient, one set for each phase of the stride."""
    outputs, inputs, size, _ = weight.shape
    taps = -(-size // stride)
    padded = pad(weight, (0, taps * stride - size) * 2)
    phases = padded.reshape(outputs, inputs, taps, stride, taps, stride).flip(2, 4)
    return phases.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)


def suits_winograd(weight: Tensor, stride: int) -> bool:
    outputs, inputs, size, _ = weight.shape
    return (size, stride) == (3, 1) and outputs % PANEL == inputs % PANEL == 0


def filters(
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    scale: Tensor | None = None,
    any_layout: bool = False,
) -> tuple[Filter, Filter]:
    """Forward and backward. `scale` multiplies the input's channels. Winograd's algorithm takes
    only channels-last input, so it is not for `any_layout`."""
    is_winograd = suits_winograd(weight, stride) and scale is None and not any_layout
    pack = pack_winograd if is_winograd else pack_directly
    back = transposed(weight if scale is None else weight * scale[:, None, None], stride)
    taps, bias = back.shape[2], weight.new_zeros(len(weight)) if bias is None else bias
    back_window = [taps, 1, taps - 1 - padding // stride, stride, padding % stride]
    return (
        Filter(
            pack(weight),
            in_whole_panels(bias),
            [weight.shape[2], stride, padding, 1, 0],
            is_winograd,
        ),
        Filter(pack(back), in_whole_panels(weight.new_zeros(len(back))), back_window, is_winograd),
    )

"""Launches the fused activation's kernels. All images of a call are dense, in one layout."""

from typing import Any

import torch
import triton
from torch import Tensor

from robfast.kernels.activation.eager_activation import Activation
from robfast.kernels.activation.slopes import Spread
from robfast.kernels.activation.triton_kernels import BLOCK, backward_kernel, forward_kernel

# Eight halves a thread are one 16-byte load. Unfused, a ramp's input has the eager form's bits.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def launch(kernel: Any, x: Tensor, others: tuple[Tensor | None, ...], *constants: object) -> None:
    rows, channels, height, width = x.shape
    length, inner = channels * height * width, height * width if x.is_contiguous() else 1
    programs = rows * triton.cdiv(length, BLOCK.value)
    # Triton launches on the current device, whatever device the tensors are on.
    with torch.cuda.device(x.device if x.is_cuda else -1):
        kernel[programs,](x, *others, length, channels, inner, *constants, **OPTIONS)


def forward(
    activation: Activation,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    keeps_total: bool,
) -> tuple[Tensor, Tensor | None]:
    y, total = torch.empty_like(x), torch.empty_like(x) if keeps_total else None
    launch(forward_kernel, x, (bias, residual, scale, shift, y, total), *activation[:4])
    return y, total


def backward(
    activation: Activation,
    total: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    spread: Spread | None,
    of_y: Tensor,
    of_total: Tensor | None,
) -> Tensor:
    of_x, (widths, scales) = torch.empty_like(total), spread or (None, None)
    others = scale, shift, widths, scales, of_y, of_total, of_x
    launch(backward_kernel, total, others, *activation)
    return of_x

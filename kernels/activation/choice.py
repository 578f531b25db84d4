"""Chooses the fused activation's kernels: Triton's, as long as each variant passes a trial."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.errors import RobfastWarning, first_line
from robfast.kernels.activation import eager_activation
from robfast.kernels.activation.eager_activation import Activation
from robfast.kernels.activation.slopes import Spread

TRIAL_SHAPE = (3, 48, 4, 8)  # a block and a half, in multiples of 16 as most layers are


class Kernels(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor | None]]
    backward: Callable[..., Tensor]


class Variant(NamedTuple):
    """What Triton compiles a kernel for."""

    activation: Activation
    dtype: torch.dtype
    layout: torch.memory_format
    given: tuple[bool, ...]  # bias, residual, scale, shift and spread


EAGER = Kernels(eager_activation.forward, eager_activation.backward)
failed: set[torch.device] = set()


def load() -> Kernels:
    """Replace this function to run or count other kernels in Triton's place."""
    module = import_module("robfast.kernels.activation.triton_activation")
    return Kernels(module.forward, module.backward)


def agrees(
    kernels: Kernels, device: torch.device, variant: Variant, shape: tuple[int, ...] = TRIAL_SHAPE
) -> bool:
    """With the eager form, both ways."""
    activation, dtype, layout, given = variant
    generator, (rows, channels) = torch.Generator().manual_seed(0), shape[:2]

    def draw(*size: int) -> Tensor:
        # Halves: their sums and products are exact in every type, and some hit a ramp's ends.
        halves = torch.randint(-6, 7, size, generator=generator, device="cpu")
        return (halves / 2).to(device, dtype)

    x, other, of_y = (draw(*shape).contiguous(memory_format=layout) for _ in range(3))
    widths = torch.arange(rows, dtype=torch.float32, device=device)
    soft = Spread(widths, draw(channels).abs().float())
    offered = draw(channels), other, draw(channels), draw(channels), soft
    bias, residual, scale, shift, spread = (
        value if is_given else None for value, is_given in zip(offered, given, strict=True)
    )

    def results(form: Kernels) -> Tensor:
        found: list[Tensor | None] = []
        for of_total in (None,) if residual is None else (None, other):
            found += form.forward(activation, x, bias, residual, scale, shift, of_total is not None)
            found.append(form.backward(activation, x, scale, shift, spread, of_y, of_total))
        return torch.stack([result.float() for result in found if result is not None])

    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    return torch.allclose(results(kernels), results(EAGER), rtol=tolerance, atol=tolerance)


@cache
def checked(device: torch.device, variant: Variant) -> Kernels:
    """The first call waits for the device, so a CUDA graph's warm-up must come before capture."""
    if device in failed:
        return EAGER
    try:
        if agrees(kernels := load(), device, variant):
            return kernels
        fault = "differs from eager PyTorch"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver can fail in any way
        fault = f"failed: {first_line(error)}"
    failed.add(device)
    warnings.warn(f"On {device} the triton activation {fault}. Using eager.", RobfastWarning, 2)
    return EAGER

"""A frozen Linear, with its weights packed once for oneDNN, whose kernels are as fast as ours."""

from typing import Any

import torch
from torch import Tensor, nn

FEWEST_WEIGHTS = 2**16  # with fewer, packing them at each call costs next to nothing
USUAL_ROWS = 512  # a hint for the layout, which serves any number


def suits(linear: nn.Linear) -> bool:
    is_available: Any = torch.backends.mkldnn.is_available
    return linear.weight.numel() >= FEWEST_WEIGHTS and is_available()


def pack(weight: Tensor) -> Any:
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
        self.register_buffer("forth", pack(weight))
        self.register_buffer("back", pack(weight.T))
        self.register_buffer("bias", None if linear.bias is None else linear.bias.detach())

    def forward(self, x: Tensor) -> Any:
        return Multiply.apply(x, self) if x.requires_grad else multiply(x, self.forth, self.bias)

"""The fused activation as a differentiable function of torch's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from robfast.kernels.activation.choice import Variant, checked
from robfast.kernels.activation.eager_activation import Activation
from robfast.kernels.activation.slopes import Spread


class Operands(NamedTuple):
    """(x + bias + residual) · scale + shift. A bias comes only with a residual: alone, it is a
    shift. Both images have the same dense layout, and the rest have no gradient."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in self)


def layout_of(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format if x.is_contiguous() else torch.channels_last


class Fused(torch.autograd.Function):
    """Saves the total, and leaves the slopes to the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, activation: Activation, spread: Spread | None, keeps_total: bool, *operands: Any
    ) -> tuple[Tensor, Tensor | None]:
        x, _, residual, scale, shift = operands
        given = tuple(value is not None for value in (*operands[1:], spread))
        ctx.kernels = checked(x.device, Variant(activation, x.dtype, layout_of(x), given))
        y, total = ctx.kernels.forward(activation, *operands, keeps_total)
        ctx.activation, ctx.spread, ctx.has_residual = activation, spread, residual is not None
        ctx.save_for_backward(x if residual is None else total, scale, shift)
        ctx.set_materialize_grads(False)
        return y, total

    @staticmethod
    def backward(ctx: Any, of_y: Tensor | None, of_total: Tensor | None) -> Any:
        gradient = of_total
        if of_y is not None:
            total, scale, shift = ctx.saved_tensors
            layout = layout_of(total)
            given = (
                g if g is None else g.contiguous(memory_format=layout) for g in (of_y, of_total)
            )
            gradient = ctx.kernels.backward(ctx.activation, total, scale, shift, ctx.spread, *given)
        return None, None, None, gradient, None, gradient if ctx.has_residual else None, None, None


def fused_activation(
    activation: Activation, operands: Operands, spread: Spread | None = None
) -> tuple[Tensor, Tensor | None]:
    """The activation; and the residual sum, if it is scaled or a gradient pass needs it.

    A `TorchFunctionMode` sees this as one call, and can give it a `spread`.
    """
    results: tuple[Tensor, Tensor | None]
    if has_torch_function((operands.x,)):
        results = handle_torch_function(
            fused_activation, (operands.x,), activation, operands, spread
        )
        return results
    is_needed = operands.scale is not None or operands.needs_gradient
    if spread is not None:
        spread = Spread(*(values.float().contiguous() for values in spread))
    apply: Callable[..., tuple[Tensor, Tensor | None]] = Fused.apply
    return apply(activation, spread, operands.residual is not None and is_needed, *operands)

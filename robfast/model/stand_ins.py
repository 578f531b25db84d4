"""Smooth functions whose gradients stand in for those of step functions. None calls a
piecewise-linear activation, since calibration numbers those in the order of their calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, stand_in: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def through(value: Tensor, stand_in: Tensor) -> Tensor:
    """The value, with the stand-in's gradient."""
    apply: Callable[..., Tensor] = Through.apply
    return apply(value.detach(), stand_in.to(value).expand_as(value))


def row_means(x: Tensor) -> Tensor:
    return x.mean(tuple(range(1, x.ndim)), keepdim=True) if x.ndim > 1 else x


def soft_step(lead: Tensor, width: float) -> Tensor:
    """From 0 to 1 as `lead` passes 0. The width is a share of its usual size in that image."""
    size = row_means(lead.detach().nan_to_num(0, 0, 0).square()).sqrt()
    return torch.sigmoid(lead / (width * size + 1e-12))


def best_line(result: Tensor, source: Tensor) -> Tensor:
    """The multiple of the source that is most like the result, in each image."""
    x, y = (t - row_means(t) for t in (source.detach().float(), result.to(source.device).float()))
    return source * (row_means(x * y) / row_means(x * x)).nan_to_num(1, 1, 1)


def quotient(x: Any, other: Any, **_: Any) -> Any:
    return x / other


def named(names: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


# Each takes the arguments of the functions that it is listed under.
STAIRS = (
    named("round floor ceil trunc fix", lambda x, *_, **__: x)
    | named("floor_divide floordiv ifloordiv", quotient)
    | named("remainder fmod mod", lambda x, *_, **__: 0 * x)  # as in x − x % step
)
# A draw moves with its mean. Torch gives it a gradient of zero.
DRAWS = {
    "normal": lambda mean, *_, **__: mean,
    **named("bernoulli poisson", lambda x, *_, **__: x),
}
LEADS = (
    named("gt ge greater greater_equal", lambda x, other: x - other)
    | named("lt le less less_equal", lambda x, other: other - x)
    | named("sign sgn heaviside", lambda x, *_, **__: x)
)
# Each gives the value that it keeps, the one in its place, and the lead that decides between them.
GATES: dict[str, Callable[..., tuple[Tensor, Any, Tensor]]] = {
    "hardshrink": lambda x, lambd=0.5: (x, 0, x.abs() - lambd),
    "threshold": lambda x, threshold, value, inplace=False: (x, value, x - threshold),
}
# On truth values that have become numbers from 0 to 1.
LOGIC = (
    named("where", lambda x, yes, no: x * yes + (1 - x) * no)
    | named("masked_fill", lambda x, mask, value: (1 - mask) * x + mask * value)
    | named("invert logical_not bitwise_not", lambda x: 1 - x)
    | named("and logical_and bitwise_and", lambda x, y: x * y)
    | named("or logical_or bitwise_or", lambda x, y: x + y - x * y)
    | named("bool byte char short int long to type type_as", lambda x, *_, **__: x)
)

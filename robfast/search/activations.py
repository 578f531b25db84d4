"""Finds a model's piecewise-linear activations as it runs, and gives them soft slopes.

A robust network has many units that are off at this point and would come on within the ball. The
true gradient cannot see them. Activations are numbered in the order of their calls.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from robfast.kernels.activation.fused import fused_activation
from robfast.kernels.activation.slopes import Pair, Spread, Window
from robfast.model.chains import Running
from robfast.search.slopes import Call, MaxPool, Ramp

Piecewise: TypeAlias = Ramp | MaxPool
Sides: TypeAlias = int | Sequence[int]
# For each activation, how far noise moves each channel of its input. None if rows are not images.
Scales: TypeAlias = Sequence[Tensor | None]

LARGEST_WINDOW = 25  # pixels; the backward pass takes a launch for each


# Each of these has the signature of torch's function of that name, and says what a call does.
def relu(x: Tensor, inplace: bool = False) -> Piecewise:
    return Ramp()


def relu6(x: Tensor, inplace: bool = False) -> Piecewise:
    return Ramp(high=6.0)


def leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Piecewise:
    return Ramp(leak=negative_slope)


def prelu(x: Tensor, weight: Tensor) -> Piecewise:
    return Ramp(leak=weight.detach().view(-1, *[1] * (x.ndim - 2)))


def hardtanh(
    x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Piecewise:
    return Ramp(min_val, max_val)


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Piecewise | None:
    are_numbers = not (isinstance(min, Tensor) or isinstance(max, Tensor))
    return Ramp(min, max, is_closed=True) if are_numbers else None


def clamp_max(x: Tensor, max: Any) -> Piecewise | None:
    return clamp(x, None, max)


def max_pool2d(
    x: Tensor,
    kernel_size: Sides,
    stride: Sides | None = None,
    padding: Sides = 0,
    dilation: Sides = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Piecewise | None:
    size = pair(kernel_size)
    if x.ndim != 4 or pair(dilation) != (1, 1) or math.prod(size) > LARGEST_WINDOW:
        return None
    return MaxPool(Window(size, pair(stride or size), pair(padding)))


def pair(sides: Sides) -> Pair:
    return (sides[0], sides[-1]) if isinstance(sides, Sequence) else (sides, sides)


def spellings(name: str) -> list[object]:
    """As a function, a method, and an exported program's operator."""
    operator = getattr(torch.ops.aten, name, None)
    functions = [getattr(home, name, None) for home in (torch, Tensor, functional)]
    functions += [operator, getattr(operator, "default", None)]
    return [function for function in functions if function is not None]


READERS: dict[str, Callable[..., Piecewise | None]] = {
    "relu": relu,
    "relu6": relu6,
    "leaky_relu": leaky_relu,
    "prelu": prelu,
    "hardtanh": hardtanh,
    "clamp": clamp,
    "clip": clamp,
    "clamp_min": clamp,
    "clamp_max": clamp_max,
    "max_pool2d": max_pool2d,
}
# Each of torch's functions, in place or not, with its reader.
ACTIVATIONS = {
    function: reader
    for name, reader in READERS.items()
    for function in spellings(name) + spellings(f"{name}_")
}


class ActivationMode(TorchFunctionMode):
    """Sends each call of an activation to `at_activation`."""

    def at_activation(self, activation: Piecewise, call: Call, x: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_known = (
            func in ACTIVATIONS and args and args[0].is_floating_point() and "out" not in kwargs
        )
        activation = ACTIVATIONS[func](*args, **kwargs) if is_known else None
        if activation is None or Running.is_in_step:
            return func(*args, **kwargs)
        return self.at_activation(activation, lambda x: func(x, *args[1:], **kwargs), args[0])


def as_one_call(run: Call, activations: int, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a part of a model outside all modes. `SoftSlopes` gives it `slopes=`, for its own
    activations."""
    if has_torch_function((x,)):
        return handle_torch_function(as_one_call, (x,), run, activations, x, *args, **kwargs)
    return run(x, *args, **kwargs)


class SoftSlopes(ActivationMode):
    """`widths` has one for each image. A model that works through its batch in parts meets its
    activations again for each part."""

    def __init__(self, scales: Scales, widths: Tensor) -> None:
        super().__init__()
        self.scales = scales
        self.widths = widths
        self.number = 0  # of the next activation
        self.first_row = 0  # of the part that the model is working on
        self.rows = 0  # in that part

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is fused_activation and args[0].kind == "ramp":
            activation, operands, _ = args
            return func(activation, operands, self.next_spread(operands.x, operands.needs_gradient))
        if func is as_one_call and args[1]:
            return func(*args, **kwargs or {}, slopes=self.next_slopes(args[1], len(args[2])))
        return ActivationMode.__torch_function__(self, func, types, args, kwargs)

    def next_slopes(self, activations: int, rows: int) -> "SoftSlopes":
        """Counts so many activations, and hands them over."""
        self.wrap_around()
        scales = self.scales[self.number : self.number + activations]
        self.number += activations
        self.rows = rows
        return SoftSlopes(scales, self.widths[self.first_row : self.first_row + rows].clone())

    def wrap_around(self) -> None:
        if self.number == len(self.scales):  # the next part begins
            self.number = 0
            self.first_row += self.rows

    def at_activation(self, activation: Piecewise, call: Call, x: Tensor) -> Tensor:
        spread = self.next_spread(x, x.requires_grad and torch.is_grad_enabled())
        return call(x) if spread is None else activation.soften(call, x, spread)

    def next_spread(self, x: Tensor, needs_gradient: bool) -> Spread | None:
        """Counts an activation. None leaves it its true slope."""
        self.wrap_around()
        scale = self.scales[self.number]
        self.number += 1
        if scale is None or x.shape[1:2] != scale.shape:
            return None
        self.rows = len(x)
        if len(self.widths) == 1:  # a lone image may have been doubled
            widths = self.widths.repeat(self.rows)
        else:
            widths = self.widths[self.first_row : self.first_row + self.rows]
        return Spread(widths, scale) if len(widths) == self.rows and needs_gradient else None


class ActivationInputs(ActivationMode):
    """Hands each activation's input to `take`."""

    def __init__(self, take: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.take = take

    def at_activation(self, activation: Piecewise, call: Call, x: Tensor) -> Tensor:
        self.take(x)
        return call(x)

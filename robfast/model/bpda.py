"""BPDA: finds the non-differentiable operations of a model as it runs, and gives each a smooth
backward pass, which is called a bridge. The forward pass keeps its values. See docs/methods.md."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robfast.model.stand_ins import LEADS, LOGIC, STAIRS, best_line, quotient, soft_step, through

EXITS = "numpy", "array", "tolist", "dlpack"
DISPATCH_FILES = {__file__, torch.overrides.__file__, Tensor.backward.__code__.co_filename}


class Site(NamedTuple):
    """Where the model's code calls a non-differentiable operation."""

    operation: str
    file: str
    line: int
    instruction: int

    def __str__(self) -> str:
        return f"{self.operation} at {Path(self.file).name}:{self.line}"


Bridges: TypeAlias = Mapping[Site, float]  # each one's width, which only a threshold uses


def site_here(operation: str) -> Site:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename in DISPATCH_FILES:
        frame = frame.f_back
    return Site(operation, frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)


def name_of(func: Any) -> tuple[str, bool]:
    """However it is spelt, and whether it writes to its first argument."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `data`
        name = getattr(func.__self__, "__name__", "")
    name = name.partition(".")[0]  # without an overload's name
    if name.startswith("__"):
        writes = name.startswith(("__set", "__i")) and name != "__invert__"
    else:
        writes = name.endswith("_")
    return name.strip("_"), writes


def tensors_in(values: Any) -> list[Tensor]:
    if type(values) in (list, tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []


def replaced(values: Any, new: Callable[[Tensor], Tensor]) -> Any:
    if type(values) in (list, tuple):
        return type(values)(replaced(value, new) for value in values)
    return new(values) if isinstance(values, Tensor) else values


class WithStandIn(NamedTuple):
    """A tensor without a gradient, and the same values with one."""

    tensor: Tensor
    stand_in: Tensor


class Bridging(TorchFunctionMode):
    """For one pass. `otherwise` is the width at an unlisted site; None leaves it unbridged."""

    def __init__(self, bridges: Bridges, otherwise: float | None = None) -> None:
        super().__init__()
        self.bridges = bridges
        self.otherwise = otherwise
        self.met: dict[Site, None] = {}
        # These three are by id, and hold the tensor so that its id is not used again.
        self.weights: dict[int, Tensor] = {}  # with a gradient, but made of parameters alone
        self.softened: dict[int, WithStandIn] = {}  # truth values and whole numbers
        self.reconnections: dict[int, WithStandIn] = {}  # what has come back from outside torch
        self.latest: dict[torch.Size, Tensor] = {}  # the last input-dependent tensor of each shape
        self.awaited: dict[torch.Size, Tensor] = {}  # the same, when something left torch
        self.ignores_no_grad: bool | None = None  # decided where such a block begins

    def width(self, operation: str) -> float | None:
        """Of the bridge at the calling site, if it has one."""
        site = site_here(operation)
        self.met[site] = None
        return self.bridges.get(site, self.otherwise)

    def depends_on_input(self, x: Tensor) -> bool:
        return x.requires_grad and not isinstance(x, nn.Parameter) and id(x) not in self.weights

    def reconnected(self, x: Tensor, may_reconnect: bool = True) -> Tensor:
        """After a tensor leaves torch, as for NumPy, the next one of its shape that has no
        gradient is taken to be a function of it."""
        if id(x) in self.reconnections:
            return self.reconnections[id(x)].stand_in
        lacks_gradient = x.is_floating_point() and not x.requires_grad
        if not (may_reconnect and lacks_gradient and x.shape in self.awaited):
            return x
        with torch.enable_grad():
            stand_in = through(x, best_line(x, self.awaited.pop(x.shape)))
        self.reconnections[id(x)] = WithStandIn(x, stand_in)
        return stand_in

    def soft_form(self, x: Tensor) -> Tensor:
        return self.softened[id(x)].stand_in if id(x) in self.softened else x

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, in_place = name_of(func)
        kwargs = kwargs or {}
        if self.awaited or self.reconnections:
            is_used = not in_place and func.__name__ != "__get__" and name not in ("size", "dim")
            args = replaced(args, lambda x: self.reconnected(x, is_used))
        tensors = tensors_in(args) + tensors_in(list(kwargs.values()))
        dependent = [x for x in tensors if self.depends_on_input(x)]
        self.latest |= {x.shape: x for x in dependent if x.ndim > 1}
        if torch.is_grad_enabled():
            self.ignores_no_grad = None
        elif dependent and self.ignores_no_grad is None:
            self.ignores_no_grad = self.width("no_grad") is not None

        if name in EXITS and self.latest and self.width(name) is not None:
            self.awaited = dict(self.latest)
            return func(args[0].detach(), *args[1:], **kwargs)
        if self.ignores_no_grad and name != "set_grad_enabled":  # which ends the block
            with torch.enable_grad():
                return self.call(func, args, kwargs, tensors)
        return self.call(func, args, kwargs, tensors)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        name, in_place = name_of(func)
        depends_on_input = torch.is_grad_enabled() and any(map(self.depends_on_input, tensors))
        if depends_on_input and name in ("detach", "data") and func.__name__ != "__set__":
            is_bridged = self.width("detach") is not None
            return args[0].view_as(args[0]) if is_bridged else func(*args, **kwargs)
        stand_in = self.stand_in(name, args, kwargs) if depends_on_input else None
        if stand_in is not None:
            if not in_place:
                return self.joined(func(*args, **kwargs), stand_in)
            result = func(args[0].detach().clone(), *args[1:], **kwargs)
            return args[0].copy_(through(result, stand_in))
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if not in_place and any(id(x) in self.softened for x in tensors):
            return self.replayed(LOGIC.get(name, func), args, kwargs, result)
        if depends_on_input and not result.is_floating_point() and result.dtype != torch.bool:
            if not result.is_complex() and self.width(f"{name} (to integers)") is not None:
                self.awaited = dict(self.latest)
        elif not depends_on_input and result.requires_grad and tensors and torch.is_grad_enabled():
            if any(x.requires_grad for x in tensors) and name != "requires_grad":
                self.weights[id(result)] = result
        elif in_place:  # the input has been written into it
            self.weights.pop(id(result), None)
        return result

    def stand_in(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        stairs = quotient if kwargs.get("rounding_mode") else STAIRS.get(name)
        width = self.width(name) if stairs or name in LEADS else None
        if width is None:
            return None
        if stairs:
            return cast(Tensor, stairs(*args, **kwargs))
        step = soft_step(LEADS[name](*args, **kwargs), width)
        return 2 * step if name in ("sign", "sgn") else step

    def joined(self, result: Tensor, stand_in: Tensor) -> Tensor:
        if result.is_floating_point():
            return through(result, stand_in)
        self.softened[id(result)] = WithStandIn(result, through(result.float(), stand_in))
        return result

    def replayed(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
        """The same call on the stand-ins gives the result's, where it makes sense for numbers."""
        with suppress(RuntimeError, IndexError, TypeError):
            again = func(*replaced(args, self.soft_form), **kwargs)
            if again.requires_grad and again.shape == result.shape:
                return self.joined(result, again)
        return result

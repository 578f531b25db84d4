"""Holds back biases, residual sums and batch norms, so that the next activation's kernel does them.

The model's own code runs in every pass. A call that is held back returns a placeholder. Any call
that is not understood first makes torch compute all that is held back, and then gets real tensors.
So views, writes in place, branches and second uses need no analysis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robfast.kernels.activation.eager_activation import Activation
from robfast.kernels.activation.fused import Operands, fused_activation
from robfast.search.activations import ACTIVATIONS, pair, spellings
from robfast.search.slopes import Ramp

# What a placeholder answers as its value would.
QUERIES = {"size", "dim", "__len__", "shape", "ndim", "dtype", "device", "is_floating_point"}
# These would miss the part of a sum's gradient that stays inside the kernel.
READS_GRADIENTS = {"register_hook", "retain_grad", "grad", "backward"}
# These are common in a shortcut, which may run while the other branch is held back.
NEVER_WRITE = {"to", "pad", "avg_pool2d", "__getitem__"}
READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}
READS_VALUES |= {"equal", "allclose", "is_nonzero", "cpu"}
SUMS = {torch.add, Tensor.add, Tensor.__add__, Tensor.add_, Tensor.__iadd__}
SILUS, GELUS = set(spellings("silu")), set(spellings("gelu"))
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class NotDeferrable(RuntimeError):
    """The model does something that would get a wrong answer from a placeholder."""


@dataclass(eq=False)
class Deferred:
    """A placeholder's meaning: its `operands` until it is computed, and then its `value`."""

    operands: Operands | None
    is_grad_enabled: bool
    total: "Deferred | None" = None  # the residual sum that this scales
    value: Tensor | None = None

    def settle(self, value: Tensor) -> None:
        self.value, self.operands, self.total = value, None, None

    def computed(self) -> Tensor:
        if self.operands is not None:
            x, bias, residual, scale, shift = self.operands
            with torch.set_grad_enabled(self.is_grad_enabled):
                x = x if bias is None else x + bias.view(-1, 1, 1)
                x = x if residual is None else x + residual
                if shift is not None:
                    shift = shift.view(-1, 1, 1)
                    x = x + shift if scale is None else shift.addcmul(x, scale.view(-1, 1, 1))
            self.settle(x)
        assert self.value is not None
        return self.value


class Placeholder(torch.autograd.Function):
    """TorchScript and custom autograd functions bypass the mode. They get NaN or an error."""

    @staticmethod
    def forward(ctx: Any, nan: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        return nan.expand(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotDeferrable("a custom autograd function took a value that was held back")


def deferred_of(value: object) -> Deferred | None:
    return vars(value).get("robfast_deferred") if isinstance(value, Tensor) else None


def real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(real, value))
    if type(value) is dict:
        return {key: real(item) for key, item in value.items()}
    return deferred.computed() if (deferred := deferred_of(value)) else value


def is_by_channel(values: object, x: Tensor) -> bool:
    if not isinstance(values, Tensor) or values.requires_grad or not values.is_contiguous():
        return False
    return (values.shape, values.dtype, values.device) == ((x.shape[1], 1, 1), x.dtype, x.device)


def activation_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Activation | None:
    if func in SILUS:
        return Activation("silu")
    if func in GELUS:
        return Activation("gelu_tanh" if kwargs.get("approximate") == "tanh" else "gelu")
    ramp = ACTIVATIONS[func](*args, **kwargs) if func in ACTIVATIONS else None
    if not isinstance(ramp, Ramp) or isinstance(ramp.leak, Tensor):
        return None
    low, high, leak = (None if n is None else float(n) for n in (ramp.low, ramp.high, ramp.leak))
    return Activation("ramp", low, high, leak, ramp.is_closed)


class Deferring(TorchFunctionMode):
    """Each method that takes a call returns its result, or None to leave the call to torch."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.fused, self.may_branch = device, 0, False
        self.nans: dict[torch.dtype, Tensor] = {}
        # In order, so that gradients add up alike. What the model has dropped is never computed.
        self.held: WeakKeyDictionary[Deferred, None] = WeakKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        named = func.__self__ if getattr(func, "__name__", None) == "__get__" else func
        name = getattr(named, "__name__", "").split(".")[0]
        if name in QUERIES:
            return func(*args, **kwargs)
        if name in READS_GRADIENTS:
            raise NotDeferrable(f"the model calls {name}")
        if name in READS_VALUES and args[0].device == self.device:  # others are the copy's switches
            self.may_branch = True
        is_in_place = name == "__iadd__" or name.rstrip("_") + "_" == name or kwargs.get("inplace")
        if func is torch.conv2d and len(args) == 7:
            result = self.convolve(*real(args))
        elif func in SUMS and len(args) == 2 and not kwargs:
            result = self.add(args[0], args[1], bool(is_in_place))
        elif func is torch.addcmul and len(args) == 3 and not kwargs:
            result = self.scale(*args)
        elif args and "out" not in kwargs and (activation := activation_of(func, args, kwargs)):
            result = self.activate(activation, args[0], bool(is_in_place))
        if result is not None:
            return result
        if name not in NEVER_WRITE or "out" in kwargs:
            self.compute_held()  # the call may write to any of their operands
        given = real(args)
        result = func(*given, **real(kwargs))
        return args[0] if args and result is given[0] else result

    def compute_held(self) -> None:
        for deferred in list(self.held):
            deferred.computed()
        self.held.clear()

    def operands(self, x: object) -> Operands | None:
        """What is held back of this tensor, if that can be carried further."""
        deferred = deferred_of(x)
        is_open = deferred and deferred.is_grad_enabled == torch.is_grad_enabled()
        return deferred.operands if deferred and is_open else None

    def plain(self, x: object) -> Operands | None:
        x = real(x)
        return Operands(x) if isinstance(x, Tensor) and self.suits(x) else None

    def suits(self, x: Tensor) -> bool:
        if not (x.ndim == 4 and x.dtype in DTYPES and x.numel() and x.device == self.device):
            return False
        if x.shape[2:] == (1, 1):  # perhaps logits, which `Tapping` must see as they are
            return False
        return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)

    def hold(
        self, operands: Operands, total: Deferred | None = None, target: Tensor | None = None
    ) -> Tensor:
        if target is None:
            x = operands.x
            if x.dtype not in self.nans:
                self.nans[x.dtype] = x.new_full((), torch.nan)
            apply: Callable[..., Tensor] = Placeholder.apply
            target = apply(self.nans[x.dtype], x, operands.residual)
        vars(target)["robfast_deferred"] = new = Deferred(operands, torch.is_grad_enabled(), total)
        self.held[new] = None
        return target

    def convolve(self, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
        """cuDNN would add the bias in a launch of its own."""
        stride, _, dilation, _ = options
        is_wide = x.shape[-1] > pair(dilation)[1] * (weight.shape[-1] - 1) + pair(stride)[1]
        if bias is None or bias.requires_grad or not (is_wide and self.suits(x)):
            return torch.conv2d(x, weight, bias, *options)
        y = torch.conv2d(x, weight, None, *options)
        bias = bias.to(y.dtype).contiguous()
        return self.hold(Operands(y, shift=bias)) if self.suits(y) else y + bias.view(-1, 1, 1)

    def add(self, left: Any, right: Any, is_in_place: bool) -> Tensor | None:
        def biased(x: object) -> Operands | None:
            held = self.operands(x)
            return held if held and held.residual is None and held.scale is None else None

        # Only a value that was never computed is sure to have no views.
        if is_in_place and (not biased(left) or left is right):
            return None
        first, second = (right, left) if biased(right) and not biased(left) else (left, right)
        one, other = biased(first) or self.plain(first), self.plain(second)
        if one is None or other is None:
            return None
        x, residual = one.x, other.x
        if (x.shape, x.stride(), x.dtype) != (residual.shape, residual.stride(), residual.dtype):
            return None
        return self.hold(Operands(x, one.shift, residual), target=left if is_in_place else None)

    def scale(self, shift: Any, x: Any, scale: Any) -> Tensor | None:
        """As `Affine` calls it."""
        held = self.operands(x)
        total = deferred_of(x) if held and held.shift is None else None
        operands = held if total else self.plain(x)
        shift, scale = real((shift, scale))
        if not (operands and is_by_channel(scale, operands.x) and is_by_channel(shift, operands.x)):
            return None
        return self.hold(operands._replace(scale=scale.view(-1), shift=shift.view(-1)), total)

    def activate(self, activation: Activation, x: Tensor, is_in_place: bool) -> Tensor | None:
        held, deferred = self.operands(x), deferred_of(x)
        # With nothing held back, only a ramp's soft slope gains by the kernel.
        gains = activation.kind == "ramp" and not is_in_place
        if (operands := held or (self.plain(x) if gains else None)) is None:
            return None
        y, total = fused_activation(activation, operands)
        self.fused += 1
        if held and deferred:
            if deferred.total and deferred.total.operands and total is not None:
                deferred.total.settle(total)
            if is_in_place:
                vars(x)["robfast_deferred"] = Deferred(None, True, value=y)
                return x
        return y

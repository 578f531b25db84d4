"""BPDA: finds the non-differentiable operations of a model as it runs, and gives each a smooth
backward pass, which is called a bridge. The forward pass keeps its values. See docs/race.md."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from robfast.model.chains import Running, saved_copy
from robfast.model.rankings import RANKINGS, Ranking, ranking_of, soft_one_hot, soft_writing
from robfast.model.stand_ins import (
    DRAWS,
    GATES,
    LEADS,
    LOGIC,
    STAIRS,
    best_line,
    quotient,
    soft_step,
    through,
)

EXITS = "numpy", "array", "tolist", "dlpack"
WRITINGS = "scatter", "scatter_add", "setitem", "index_put"
THRESHOLDS = {*LEADS, *GATES, *RANKINGS}  # the operations whose bridges have a width
CUSTOM_FUNCTION = "custom Function"
LIBRARY_FOLDERS = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
ADAPTER_FILE = str(Path(__file__).with_name("adapter.py"))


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
    """The innermost call from outside torch. For one of torch's own layers in a `Sequential`, which
    no code of the user's calls, it is the layer's."""
    layer = None
    for frame in callers():
        file = frame.f_code.co_filename
        site = Site(operation, file, frame.f_lineno, frame.f_lasti)
        if not file.startswith(LIBRARY_FOLDERS):
            return site
        if layer is None and frame.f_code.co_name == "forward":
            layer = site
        if file == ADAPTER_FILE and layer:
            return layer
    return site


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_in_custom_function() -> bool:
    """Unlike `no_grad`, it switches forward-mode gradients off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextmanager
def recording() -> Iterator[None]:
    """For a backward pass, in a block that has switched that off."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if not Running.is_in_step:  # where nothing is saved
            stack.enter_context(saved_tensors_hooks(saved_copy, lambda tensor: tensor))
        yield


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
    """For one pass. `otherwise` is the width at an unlisted site; None leaves it unbridged. If it
    `softens_values`, the forward pass is the smooth one too."""

    def __init__(
        self, bridges: Bridges, otherwise: float | None = None, softens_values: bool = False
    ) -> None:
        super().__init__()
        self.bridges = bridges
        self.otherwise = otherwise
        self.softens_values = softens_values
        self.met: dict[Site, None] = {}
        # Each is replaced wherever it is used, for as long as the model holds it.
        self.reconnections = WeakIdKeyDictionary()
        # These three are by id, and hold the tensor so that its id is not used again.
        self.weights: dict[int, Tensor] = {}  # with a gradient, but made of parameters alone
        self.softened: dict[int, WithStandIn] = {}  # truth values and whole numbers
        self.rankings: dict[int, tuple[Ranking, Site]] = {}  # of indices
        self.latest: dict[torch.Size, Tensor] = {}  # the last input-dependent tensor of each shape
        self.awaited: dict[torch.Size, Tensor] = {}  # the same, when something left torch
        self.block: str | None = None  # what has switched gradients off, if anything has
        self.ignores_block = False

    def __copy__(self) -> "Bridging":
        """One that goes on from here by itself, to repeat a part of the pass."""
        other = Bridging(self.bridges, self.otherwise, self.softens_values)
        other.weights = dict(self.weights)
        other.softened = dict(self.softened)
        other.rankings = dict(self.rankings)
        other.block = self.block
        other.ignores_block = self.ignores_block
        return other

    def width_at(self, site: Site) -> float | None:
        """Of its bridge, if it has one."""
        self.met[site] = None
        return self.bridges.get(site, self.otherwise)

    def width(self, operation: str) -> float | None:
        return self.width_at(site_here(operation))

    def depends_on_input(self, x: Tensor) -> bool:
        return x.requires_grad and not isinstance(x, nn.Parameter) and id(x) not in self.weights

    def reconnected(self, x: Tensor, may_reconnect: bool = True) -> Tensor:
        """After a tensor leaves torch, as for NumPy, the next one of its shape that has no
        gradient is taken to be a function of it."""
        if x in self.reconnections:
            return self.reconnected(self.reconnections[x], may_reconnect=False)
        lacks_gradient = x.is_floating_point() and not x.requires_grad
        if not (may_reconnect and lacks_gradient and x.shape in self.awaited):
            return x
        with torch.enable_grad():
            stand_in = through(x, best_line(x, self.awaited.pop(x.shape)))
        self.reconnections[x] = stand_in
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
            kwargs = dict(
                zip(kwargs, replaced(list(kwargs.values()), self.reconnected), strict=True)
            )
        tensors = tensors_in(args) + tensors_in(list(kwargs.values()))
        dependent = [x for x in tensors if self.depends_on_input(x)]
        self.latest |= {x.shape: x for x in dependent if x.ndim > 1}
        if torch.is_grad_enabled():
            self.block = None
            self.ignores_block = False
        elif dependent and self.block is None:
            self.block = CUSTOM_FUNCTION if is_in_custom_function() else "no_grad"
            self.ignores_block = self.width(self.block) is not None

        if name in EXITS and self.latest and self.width(name) is not None:
            self.awaited = dict(self.latest)
            return func(args[0].detach(), *args[1:], **kwargs)
        if self.ignores_block and name != "set_grad_enabled":  # which ends the block
            with recording():
                return self.call_in_block(func, args, kwargs, tensors)
        return self.call(func, args, kwargs, tensors)

    def call_in_block(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Code that expects no gradient may overwrite what a backward pass needs. And a custom
        Function gives its result a backward pass of its own, so it is handed an alias."""
        if isinstance(kwargs.get("out"), Tensor):  # which autograd refuses
            others = {key: value for key, value in kwargs.items() if key != "out"}
            args = kwargs["out"], self.call(func, args, others, tensors)
            return self.call_in_block(Tensor.copy_, args, {}, list(args))
        _, in_place = name_of(func)
        target = args[0] if in_place and args and isinstance(args[0], Tensor) else None
        if target is not None and self.depends_on_input(target) and target._base is None:
            args = (target.clone(), *args[1:])
            self.reconnections[target] = args[0]
        result = self.call(func, args, kwargs, tensors)
        if self.block == CUSTOM_FUNCTION and isinstance(result, Tensor) and result.requires_grad:
            alias = result.detach()
            self.reconnections[alias] = result
            return alias
        return result

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        name, in_place = name_of(func)
        depends_on_input = torch.is_grad_enabled() and any(map(self.depends_on_input, tensors))
        if depends_on_input and name in ("detach", "data") and func.__name__ != "__set__":
            is_bridged = self.width("detach") is not None
            return args[0].view_as(args[0]) if is_bridged else func(*args, **kwargs)
        ranked = next((self.rankings[id(x)] for x in tensors if id(x) in self.rankings), None)
        stand_in = None
        if ranked and name in WRITINGS:
            stand_in = self.writing_stand_in(name, args, kwargs, *ranked)
        elif depends_on_input:
            stand_in = self.stand_in(name, in_place, args, kwargs)
        if stand_in is not None and in_place:
            return self.written(func, args, kwargs, stand_in)
        result = func(*args, **kwargs)
        if stand_in is not None:
            return self.joined(result, stand_in)
        if depends_on_input and name in RANKINGS:
            self.note_ranking(name, args, kwargs, result)
        if not isinstance(result, Tensor):
            return result
        if ranked and not result.is_floating_point():
            return self.of_indices(name, args, result, *ranked)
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

    def stand_in(
        self, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]
    ) -> Tensor | None:
        straight: Callable[..., Any] | None
        straight = quotient if kwargs.get("rounding_mode") else STAIRS.get(name)
        straight = straight or (None if in_place else DRAWS.get(name))
        width = self.width(name) if straight or name in LEADS or name in GATES else None
        if width is None:
            return None
        if straight:
            stand_in = straight(*args, **kwargs)
            return stand_in if isinstance(stand_in, Tensor) else None
        if name in GATES:
            kept, other, lead = GATES[name](*args, **kwargs)
            return cast(Tensor, other + soft_step(lead, width) * (kept - other))
        step = soft_step(LEADS[name](*args, **kwargs), width)
        return 2 * step - 1 if name in ("sign", "sgn") else step

    def note_ranking(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        ranking = ranking_of(name, args, kwargs, result)
        if ranking:
            self.rankings[id(ranking.indices)] = ranking, site_here(name)

    def of_indices(self, name: str, args: Any, result: Tensor, ranking: Ranking, site: Site) -> Any:
        """Whole numbers that were made from a ranking's indices."""
        if name == "one_hot":
            width = self.width_at(site)
            stand_in = None if width is None else soft_one_hot(ranking, width, result.shape)
            return result if stand_in is None else self.joined(result, stand_in)
        if result.dtype == ranking.indices.dtype and args[0] is ranking.indices:
            part = args[1] if name == "getitem" else None
            self.rankings[id(result)] = ranking.with_indices(result, part), site
        return result

    def writing_stand_in(
        self, name: str, args: Any, kwargs: dict[str, Any], ranking: Ranking, site: Site
    ) -> Tensor | None:
        width = self.width_at(site)
        if width is None or not torch.is_grad_enabled():
            return None
        before = self.soft_form(args[0]).clone()
        written = kwargs.get("value", kwargs.get("src", args[-1]))
        if name == "scatter_add":
            added = soft_writing(ranking, width, torch.zeros_like(before), written)
            return (
                None
                if added is None or getattr(written, "requires_grad", False)
                else before + added
            )
        return soft_writing(ranking, width, before, written)

    def written(self, func: Any, args: Any, kwargs: dict[str, Any], stand_in: Tensor) -> Tensor:
        """An operation in place, which has this stand-in."""
        target: Tensor = args[0]
        values = target.detach().clone()
        with torch.no_grad():
            func(values, *args[1:], **kwargs)
        if target.is_floating_point():
            return target.copy_(self.joined(values, stand_in))
        return self.joined(target.copy_(values), stand_in)

    def joined(self, result: Tensor, stand_in: Tensor) -> Tensor:
        """The result, with the stand-in's gradient."""
        values = result if result.is_floating_point() else result.float()
        if self.softens_values:
            joined = stand_in.to(values).expand_as(values).clone()
        else:
            joined = through(values, stand_in)
        if result.is_floating_point():
            return joined
        self.softened[id(result)] = WithStandIn(result, joined)
        return result

    def replayed(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
        """The same call on the stand-ins gives the result's, where it makes sense for numbers."""
        with suppress(RuntimeError, IndexError, TypeError):
            again = func(*replaced(args, self.soft_form), **kwargs)
            if again.requires_grad and again.shape == result.shape:
                return self.joined(result, again)
        return result

"""Captures one forward pass as a graph of calls, so the model need not be traceable."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# These read no pixel, and are left out of the graph.
QUERIES = {"size", "dim", "len", "shape", "ndim", "dtype", "device", "is_floating_point", "numel"}
QUERIES |= {"is_contiguous", "requires_grad", "grad_fn", "is_leaf", "register_hook", "retain_grad"}
QUERIES |= {"base"}
# These may return their argument, or a view of it, without having written to it.
ALIASES = {"contiguous", "clone", "to", "float", "dropout", "dropout2d"}
ALIASES |= {"flatten", "view", "reshape", "squeeze"}


@dataclass(eq=False)
class Node:
    """A call of one of torch's functions, and its result. In `args` and `kwargs`, each tensor that
    depends on the images is replaced by the node that last wrote it."""

    name: str
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None if the result is not a tensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def inputs(self) -> list[Node]:
        return nodes_in((*self.args, *self.kwargs.values()))


@dataclass(eq=False)
class ModuleCall(Node):
    """A call of a childless module without hooks. `body` is what it called."""

    body: list[Node] = field(default_factory=list)
    result: Node | None = None
    input_grad_fn: object = None
    output_grad_fn: object = None
    base_grad_fn: object = None  # if the output is a view, a write in place leaves only this


@dataclass
class Graph:
    """A rewrite leaves the nodes as they are, and adds to `replacements`."""

    model: nn.Module
    device: torch.device
    input: Node
    output: Node | None
    nodes: list[Node]
    calls: dict[nn.Module, list[ModuleCall]]  # in the order of their first calls
    users: Counter[object]  # of each `grad_fn`: autograd also sees into TorchScript
    replacements: dict[nn.Module, nn.Module] = field(default_factory=dict)

    def modules(self, *types: type[nn.Module]) -> Iterator[tuple[nn.Module, nn.Module]]:
        """Each called module of exactly these types, and what stands for it so far."""
        for module in self.calls:
            if type(module) in types:
                yield module, self.replacements.get(module, module)


def nodes_in(value: object) -> list[Node]:
    if isinstance(value, list | tuple):
        return [node for item in value for node in nodes_in(item)]
    return [value] if isinstance(value, Node) else []


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.calls: dict[nn.Module, list[ModuleCall]] = defaultdict(list)
        self.writers: dict[Tensor, Node] = {}  # of the tensors that depend on the images
        self.open_calls: list[tuple[ModuleCall, int]] = []  # each with where its body starts

    def with_nodes(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.with_nodes, value))
        return self.writers.get(value, value) if isinstance(value, Tensor) else value

    def bind(self, tensor: Tensor, node: Node) -> Node:
        node.shape, node.dtype = tuple(tensor.shape), tensor.dtype
        self.writers[tensor] = node
        return node

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        named = func.__self__ if getattr(func, "__name__", None) == "__get__" else func
        name = getattr(named, "__name__", "such a call").strip("_")
        result = func(*args, **kwargs)
        if name in QUERIES:
            return result
        options = {key: self.with_nodes(value) for key, value in kwargs.items()}
        self.nodes.append(node := Node(name, func, self.with_nodes(args), options))
        if node.inputs and isinstance(result, Tensor) and not result.is_nested:
            is_in_place = result in self.writers and name not in ALIASES
            self.bind(result, node)
            if is_in_place:
                self.update_views(result, node)
        return result

    def update_views(self, written: Tensor, writer: Node) -> None:
        """A write in place shows in every view of the same memory."""
        base = base_of(written)
        for view in [x for x in self.writers if x is not written and base_of(x) is base]:
            name = "view" if view.numel() == written.numel() else "a write to part of a tensor"
            self.nodes.append(self.bind(view, Node(name, args=(writer,))))

    def enter_module(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        call = ModuleCall(type(module).__name__, module, self.with_nodes(inputs))
        call.input_grad_fn = getattr(next(iter(inputs), None), "grad_fn", None)
        self.open_calls.append((call, len(self.nodes)))

    def leave_module(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        call, start = self.open_calls.pop()
        call.body, self.nodes[start:] = self.nodes[start:], [call]
        self.calls[module].append(call)
        if isinstance(output, Tensor):
            call.result, call.output_grad_fn = self.writers.get(output), output.grad_fn
            call.base_grad_fn = base_of(output).grad_fn
            if call.result or (call.inputs and call.output_grad_fn):
                self.bind(output, call)


def count_users(output: Tensor) -> Counter[object]:
    users: Counter[object] = Counter()
    pending = [output.grad_fn]
    while pending:
        for grad_fn, _ in getattr(pending.pop(), "next_functions", ()):
            users[grad_fn] += 1
            if users[grad_fn] == 1:
                pending.append(grad_fn)
    return users


def upstream(grad_fns: Iterable[object]) -> set[object]:
    """These, and all that they were computed from."""
    found: set[object] = set()
    pending = list(grad_fns)
    while pending:
        grad_fn = pending.pop()
        if grad_fn not in found:
            found.add(grad_fn)
            pending += [source for source, _ in getattr(grad_fn, "next_functions", ())]
    return found


def capture_graph(model: nn.Module, images: Tensor) -> Graph:
    """Makes one forward pass over the images."""
    recorder = Recorder()
    leaves = [m for m in model.modules() if not (m._modules or has_hooks(m))]
    hooks = [leaf.register_forward_pre_hook(recorder.enter_module) for leaf in leaves]
    hooks += [leaf.register_forward_hook(recorder.leave_module) for leaf in leaves]
    try:
        with torch.enable_grad():
            images = images.detach().requires_grad_().clone()
            first = recorder.bind(images, Node("images"))
            with recorder:
                output = model(images)
    finally:
        for hook in hooks:
            hook.remove()
    last, users = recorder.writers.get(output), count_users(output)
    return Graph(model, images.device, first, last, recorder.nodes, recorder.calls, users)

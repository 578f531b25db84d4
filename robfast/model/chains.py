"""Gradient checkpointing of a chain, such as a diffusion model's. Each call of a module that runs
many times in a pass keeps only its arguments, and runs again in the backward pass, with the same
random draws.

torch.utils.checkpoint would not do: it skips calls under `no_grad`, which BPDA differentiates, and
it knows neither NumPy's generator nor Python's.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from robfast.core.randomness import generators

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
Workarounds: TypeAlias = Sequence[Callable[[], AbstractContextManager[object]]]


class Running:
    """Models are borrowed by one thread at a time."""

    is_in_step = False  # where activations keep their true slopes


@contextmanager
def inside_step() -> Iterator[None]:
    was_in_step = Running.is_in_step
    Running.is_in_step = True
    try:
        yield
    finally:
        Running.is_in_step = was_in_step


def saved_copy(tensor: Tensor) -> Tensor:
    """For the backward pass, of what code that expects none may overwrite."""
    with torch._C.DisableTorchFunction():  # or BPDA would take this for the model's own detach
        return tensor.detach() if tensor.is_leaf else tensor.detach().clone()


def cloned(arguments: Arguments) -> Arguments:
    """A module may write to its arguments, and so may its caller afterwards."""
    copies: Arguments = tree_map_only(Tensor, Tensor.clone, arguments)
    return copies


class Replay:
    """A call that is about to be made, with all that is needed to make it again."""

    def __init__(self, module: nn.Module, arguments: Arguments, device: torch.device) -> None:
        self.module = module
        self.arguments = cloned(arguments)
        self.device = device
        self.states = {name: generator.get() for name, generator in generators(device).items()}
        self.is_grad_enabled = torch.is_grad_enabled()
        self.autocast = torch.autocast(
            device.type,
            torch.get_autocast_dtype(device.type),
            enabled=torch.is_autocast_enabled(device.type),
        )

    def output(self, names: set[str]) -> Any:
        """`names` are those of the generators that the model draws from."""
        with ExitStack() as stack:
            for name, generator in generators(self.device).items():
                if name in names:
                    stack.callback(generator.set, generator.get())
                    generator.set(self.states[name])
            stack.enter_context(self.autocast)
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            args, kwargs = cloned(self.arguments)
            return self.module.forward(*args, **kwargs)


class Checkpointing:
    """For one pass. It holds what one step saves for the backward pass, and never more."""

    def __init__(
        self,
        device: torch.device,
        generator_names: set[str],
        workarounds: Workarounds,
        bridging: TorchFunctionMode | None,
    ) -> None:
        self.device = device
        self.generator_names = generator_names
        self.workarounds = workarounds
        self.bridging = bridging
        self.held_step: Replay | None = None
        self.held: list[Tensor] = []

    def step(self, module: nn.Module, arguments: Arguments) -> saved_tensors_hooks:
        """Within it, autograd notes where a tensor stands among the step's, and lets it go."""
        replay = Replay(module, arguments, self.device)
        bridging = copy.copy(self.bridging)
        count = 0

        def pack(_: Tensor) -> int:
            nonlocal count
            count += 1
            return count - 1

        def unpack(place: int) -> Tensor:
            if self.held_step is not replay:
                self.recompute(replay, copy.copy(bridging))
            if len(self.held) < count:
                raise RuntimeError(f"{type(module).__name__} ran differently on the same arguments")
            return self.held[place]

        return saved_tensors_hooks(pack, unpack)

    def recompute(self, replay: Replay, bridging: TorchFunctionMode | None) -> None:
        self.held_step = None
        self.held = []

        def pack(tensor: Tensor) -> Tensor:
            self.held.append(saved_copy(tensor))
            return self.held[-1]

        with ExitStack() as stack:
            for workaround in self.workarounds:
                stack.enter_context(workaround())
            stack.enter_context(saved_tensors_hooks(pack, lambda tensor: tensor))
            stack.enter_context(inside_step())
            if bridging:
                stack.enter_context(bridging)
            replay.output(self.generator_names)
        self.held_step = replay


@contextmanager
def around_calls(
    modules: Sequence[nn.Module],
    context: Callable[[nn.Module, Arguments], AbstractContextManager[object]],
) -> Iterator[None]:
    """Each call of one of the modules runs within a context."""
    open_calls: list[ExitStack] = []

    def begin(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        open_calls.append(ExitStack())
        open_calls[-1].enter_context(context(module, (args, kwargs)))

    def end(*_: object) -> None:
        open_calls.pop().close()

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(end, prepend=True))
        try:
            yield
        finally:
            while open_calls:  # the model has raised
                end()


def in_steps(
    modules: Sequence[nn.Module], checkpointing: Checkpointing | None
) -> AbstractContextManager[None]:
    """For a pass in which these modules' calls are steps. A forward pass needs no checkpoints."""

    @contextmanager
    def step(module: nn.Module, arguments: Arguments) -> Iterator[None]:
        with ExitStack() as stack:
            if checkpointing and not Running.is_in_step:
                stack.enter_context(checkpointing.step(module, arguments))
            stack.enter_context(inside_step())
            yield

    return around_calls(modules, step)

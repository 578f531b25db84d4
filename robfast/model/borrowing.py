"""Borrows the user's model and torch's global settings, and gives them back as they were."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from robfast.core.errors import InputError
from robfast.core.randomness import CPU, generators_kept
from robfast.core.verdict import Model
from robfast.model.precision import full_precision

BORROWING = threading.RLock()


def unwrapped(model: Model) -> Model:
    """Without the wrappers that spread or compile it. DDP's forward waits for the other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def tensors_of(model: object) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())


def named_tensors(model: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(model, nn.Module):
        yield from chain(model.named_parameters(), model.named_buffers())


def device_of(model: Model) -> torch.device | None:
    """To run it on. Apple's GPUs lack the float64 that distances are checked in."""
    device = next((tensor.device for tensor in tensors_of(model)), None)
    return CPU if device and device.type == "mps" else device


def on_device(model: Model, device: torch.device) -> Model:
    """The model itself if it is there already, or else a copy: the user's stays where it is."""
    first_tensor = next(tensors_of(model), None)
    if isinstance(model, nn.Module) and first_tensor is not None and first_tensor.device != device:
        return copy.deepcopy(model).to(device)
    return model


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    # A frozen TorchScript module has no mode.
    modules = [module for module in model.modules() if hasattr(module, "training")]
    modes = [module.training for module in modules]
    try:
        try:
            if modules:
                model.eval()
        except NotImplementedError:  # an exported program in it has its mode built in
            for module in modules:
                module.training = False
        yield
    finally:
        # `train` reaches a module's children too, so parents go first. A model may override it.
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                with suppress(NotImplementedError):
                    module.train(mode)
                module.training = mode


@contextmanager
def gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """A model that calls `backward` or `zero_grad` in its forward pass would change them."""
    gradients = {weight: weight.grad for weight in model.parameters() if weight.is_leaf}
    try:
        for weight in gradients:
            weight.grad = None
        yield
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient


@contextmanager
def observers_off(model: nn.Module, for_verdicts: bool) -> Iterator[None]:
    """In quantisation-aware training they move their ranges at every call, even in eval mode. An
    example found at fixed ranges need not fool the model once they move again."""
    enabled: dict[nn.Module, Tensor] = {}
    for module in model.modules():
        flag = getattr(module, "observer_enabled", None)
        if isinstance(flag, Tensor) and flag.any():
            enabled[module] = flag
    if enabled and for_verdicts:
        raise InputError(
            "the model's quantisation observers change it at every call; first call "
            "model.apply(torch.ao.quantization.disable_observer)"
        )
    try:
        for module, flag in enabled.items():
            module.observer_enabled = torch.zeros_like(flag)
        yield
    finally:
        for module, flag in enabled.items():
            module.observer_enabled = flag


@contextmanager
def without_cached_parametrizations() -> Iterator[None]:
    """Inside `parametrize.cached()`, a pass under `no_grad` would leave detached weights for the
    caller's next backward pass. torch has no public switch."""
    depth = parametrize._cache_enabled
    parametrize._cache_enabled = 0
    try:
        yield
    finally:
        parametrize._cache_enabled += depth


@contextmanager
def callees_borrowed(owner: object, until: ExitStack) -> Iterator[None]:
    """A function hides its modules, and a module may call others that it has not registered. Those
    called in here keep their gradients `until` later, and a function's stay in eval mode."""
    is_module = isinstance(owner, nn.Module)
    seen = set(owner.modules()) if isinstance(owner, nn.Module) else set()
    thread = threading.get_ident()

    def borrow(module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() and is_module:
            return
        if module not in seen and threading.get_ident() == thread:
            seen.update(module.modules())
            until.enter_context(gradients_set_aside(module))
            if not is_module:
                until.enter_context(eval_mode(module))

    with nn.modules.module.register_module_forward_pre_hook(borrow), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*global hooks")  # from a compiled module
        yield


def callers_autocast(device: torch.device) -> torch.autocast:
    """Without its cache of cast weights. In torch 2.9, a pass under `no_grad` leaves detached
    ones there, and the caller's next backward pass then reaches no weight."""
    return torch.autocast(
        device.type,
        dtype=torch.get_autocast_dtype(device.type),
        enabled=torch.is_autocast_enabled(device.type),
        cache_enabled=False,
    )


@contextmanager
def borrowed(
    model: Model, device: torch.device, for_verdicts: bool = True
) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Eval mode, and for verdicts full precision. Make the first call in the context that it
    yields. Threads take turns, since the model's mode and torch's flags are shared."""
    with BORROWING, torch.inference_mode(False), ExitStack() as undo:
        undo.enter_context(without_cached_parametrizations())
        if for_verdicts:
            undo.enter_context(torch.autocast(device.type, enabled=False))
            undo.enter_context(full_precision())
        else:
            undo.enter_context(callers_autocast(device))
        owner = getattr(model, "__self__", model)  # the model may be a module's method
        if isinstance(owner, nn.Module):
            undo.enter_context(eval_mode(owner))
            undo.enter_context(gradients_set_aside(owner))
            undo.enter_context(observers_off(owner, for_verdicts))
        yield lambda: callees_borrowed(owner, undo)


def may_hide_a_gpu(model: Model, device: torch.device) -> bool:
    """Whether it is a function that may want its images elsewhere than on this device."""
    is_function = callable(model) and not isinstance(model, nn.Module)
    return is_function and device.type == "cpu" and torch.cuda.is_available()


def device_behind(function: Model, images: Tensor) -> torch.device:
    """Where a function wants its images: where they are, or else with the last module that it
    called before it failed."""
    last_device = images.device
    thread = threading.get_ident()

    def note_device(module: nn.Module, _: object) -> None:
        nonlocal last_device
        if threading.get_ident() == thread:
            last_device = device_of(module) or last_device

    with (
        borrowed(function, images.device) as first_call,
        first_call(),
        generators_kept(images.device),
        nn.modules.module.register_module_forward_pre_hook(note_device),
        torch.no_grad(),
    ):
        try:
            function(images)
        except Exception:  # if it was not for the device, the checks will report it
            return last_device
    return images.device

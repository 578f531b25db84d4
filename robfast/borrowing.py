"""Borrows the user's model and torch's global settings, and gives them back as they were."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from robfast.engine.passes import Model


def unwrapped(model: Model) -> Model:
    """Without the wrappers that spread or compile it. DDP's forward waits for the other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def device_of(model: Model) -> torch.device | None:
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), None)


def on_device(model: Model, device: torch.device) -> Model:
    """The model itself if it is there already, or else a copy: the user's stays where it is."""
    if isinstance(model, nn.Module) and device_of(model) not in (None, device):
        return copy.deepcopy(model).to(device)
    return model


@contextmanager
def eval_mode(model: Model) -> Iterator[None]:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    modes = [module.training for module in modules]
    try:
        if modules:
            modules[0].eval()
        yield
    finally:
        # `train` reaches a module's children too, so parents go first. A model may override it.
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.train(mode)
                module.training = mode


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, and every other shortcut that torch may take with float32.

    Torch has an old and a new interface for this, and raises an error on reading the old one if
    they disagree. So both are set, and both restored.
    """
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as undo:
        found = [switch.fp32_precision for switch in switches]
        undo.callback(set_precisions, switches, found)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        for switch in switches:
            if switch.fp32_precision not in ("none", "ieee"):
                switch.fp32_precision = "ieee"
        yield


def set_precisions(switches: list[Any], precisions: list[str]) -> None:
    for switch, precision in zip(switches, precisions, strict=True):
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision


@contextmanager
def borrowed(model: Model, device: torch.device) -> Iterator[None]:
    """Eval mode and full precision, whatever the caller has switched on; a random model's draws
    do not advance the global generators."""
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(accelerators, device_type=device.type),
        eval_mode(model),
        full_precision(),
    ):
        yield

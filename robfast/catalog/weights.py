"""Puts a checkpoint into a model, without running any code from it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from robfast.core.errors import InputError
from robfast.core.verdict import Model
from robfast.data.files import read_tensors

WRAPPERS = {"module", "_orig_mod"}  # what DataParallel, DDP and torch.compile add to a key


@contextmanager
def weights_only() -> Iterator[None]:
    """Holds other packages' calls of torch.load to plain weights, whatever they ask for."""
    with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        yield


def bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def state_dicts(stored: Any, name: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The checkpoint, and each dictionary nested in it, if it has named tensors."""
    if isinstance(stored, Mapping):
        named = {key: value for key, value in stored.items() if isinstance(key, str)}
        if any(isinstance(value, Tensor) for value in named.values()):
            yield name, named
        for key, value in named.items():
            yield from state_dicts(value, f"{name}[{key!r}]")


def misfit(path: Path, error: Exception) -> str:
    return f"{path} does not fit the model ({' '.join(str(error).split())[:300]})"


def load_weights(model: Model, path: Path) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"weights need an nn.Module to go into, not {type(model).__name__}")
    keys = {bare(key): key for key in model.state_dict()}
    found = {
        name: {keys.get(bare(key), key): value for key, value in state.items()}
        for name, state in state_dicts(read_tensors(path, "weights"))
    }
    if not found:
        raise InputError(f"{path} holds no state dict; save model.state_dict()")
    shared = {name: len(state.keys() & keys.values()) for name, state in found.items()}
    first, *others = (name for name in found if shared[name] == max(shared.values()))
    if others and shared[first]:
        raise InputError(
            f"{path} has weights for this model in both {first} and {others[0]}; "
            "save the ones you mean to a file of their own"
        )
    try:
        model.load_state_dict(found[first])
    except RuntimeError as error:
        raise InputError(f"{misfit(path, error)}; give this architecture's weights") from None

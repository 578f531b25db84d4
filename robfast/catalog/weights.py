"""Puts a checkpoint into a model, without running any code from it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from robfast.core.errors import InputError
from robfast.core.text import printable
from robfast.core.verdict import Model
from robfast.data.files import read_tensors

WRAPPERS = {"module", "_orig_mod"}  # what DataParallel, DDP and torch.compile add to a key
COUNTERS = {"n_averaged"}  # that torch's AveragedModel keeps beside the weights

State = Mapping[str, Any]


@contextmanager
def weights_only() -> Iterator[None]:
    """Makes other packages' calls of torch.load refuse all but weights, whatever they ask for."""
    force, forbid = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
    before = {name: os.environ.pop(name) for name in (force, forbid) if name in os.environ}
    os.environ[force] = "1"
    try:
        yield
    finally:
        os.environ.pop(force, None)
        os.environ.update(before)


def unwrapped_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def state_dicts(stored: Any, name: str = "") -> Iterator[tuple[str, State]]:
    """The checkpoint, and each dictionary nested in it, if it has named tensors."""
    if isinstance(stored, Mapping):
        named = {key: value for key, value in stored.items() if isinstance(key, str)}
        if any(isinstance(value, Tensor) for value in named.values()):
            yield name, {unwrapped_key(key): value for key, value in named.items()}
        for key, value in named.items():
            yield from state_dicts(value, f"{name}{key}.")


def by_model_prefix(state: State, wanted: State) -> dict[str, State]:
    """The tensors under each key prefix that holds a whole model, such as Lightning's `model.`."""
    needed = [key for key in wanted if not key.endswith("num_batches_tracked")]
    ends = (key for key in state if needed and f".{key}".endswith(f".{needed[0]}"))
    found = (key.removesuffix(needed[0]) for key in ends)
    prefixes = [prefix for prefix in found if all(prefix + key in state for key in needed)]
    by_prefix: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes}
    for key, value in state.items():
        if owners := [prefix for prefix in prefixes if key.startswith(prefix)]:
            prefix = max(owners, key=len)
            by_prefix[prefix][key.removeprefix(prefix)] = value
    return dict(by_prefix)


def chosen(path: Path, names: list[str], key: str | None) -> str:
    """The one set of weights whose dotted name is `key` or ends with it."""
    found = [name for name in names if key is None or name == key]
    found = found or [name for name in names if f".{name}".endswith(f".{key}")]
    if len(found) != 1:
        which = f"has no single {key!r}" if key else "has several sets of weights for this model"
        raise InputError(f"{path} {which}; choose one of {names} with --weights-key")
    return found[0]


def misfit(path: Path, error: Exception) -> str:
    return f"{path} does not fit the model ({' '.join(str(error).split())[:300]})"


def load_weights(model: Model, path: Path, key: str | None = None) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"weights need an nn.Module to go into, not {type(model).__name__}")
    own = model.state_dict()
    states = dict(state_dicts(read_tensors(path, "weights")))
    if not states:
        raise InputError(f"{path} holds no state dict; save model.state_dict()")
    full_keys = {unwrapped_key(key): key for key in own}
    wanted = {unwrapped_key(key): value for key, value in own.items()}
    fitting = {
        (name + prefix).removesuffix(".") or "(top)": (
            part,
            [k for k in state if not k.startswith(prefix)],
        )
        for name, state in states.items()
        for prefix, part in by_model_prefix(state, wanted).items()
    }
    if fitting:
        state, left_out = fitting[chosen(path, list(fitting), key)]
    else:  # try the closest match: the model's hooks may adapt it, or torch says what is wrong
        shared = {
            n.removesuffix(".") or "(top)": (len(s.keys() & wanted.keys()), s)
            for n, s in states.items()
        }
        most = max(count for count, _ in shared.values())
        names = [name for name in shared if shared[name][0] == most]
        state, left_out = shared[chosen(path, names, key) if most else names[0]][1], []
    kept = {full_keys.get(k, k): v for k, v in state.items() if k in wanted or k not in COUNTERS}
    try:
        model.load_state_dict(kept)
    except RuntimeError as error:
        raise InputError(f"{misfit(path, error)}; give this architecture's weights") from None
    if left_out:  # one may be a normalisation that the model needs
        note = f"left out {len(left_out)} tensors of {path.name}, such as {left_out[0]}"
        print(f"note: {printable(note)}", file=sys.stderr)

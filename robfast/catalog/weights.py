"""Puts a checkpoint into a model, without running any code from it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from robfast.catalog.averages import AVERAGE, Tensors, by_name, by_order, tensor_lists
from robfast.catalog.preprocessing import Preprocessing, among_left_out, named_pairs
from robfast.core.errors import InputError
from robfast.core.notes import note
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
    """The one set of weights whose dotted name is `key`, or else ends with it, or else has it."""
    found = [name for name in names if key is None or name == key]
    found = found or [name for name in names if f".{name}".endswith(f".{key}")]
    found = found or [name for name in names if f".{key}." in f".{name}"]
    if len(found) != 1:
        which = f"has no single {key!r}" if key else "has several sets of weights for this model"
        raise InputError(f"{path} {which}; choose one of {names} with --weights-key")
    return found[0]


def misfit(path: Path, error: Exception) -> str:
    return f"{path} does not fit the model ({' '.join(str(error).split())[:300]})"


class Weights(NamedTuple):
    state: State
    left_out: State  # what its dictionary holds outside its prefix


def whole_sets(states: dict[str, State], wanted: State) -> dict[str, Weights]:
    """By dotted name. Another set's tensors do not count as left out."""
    sets = {}
    for name, state in states.items():
        parts = by_model_prefix(state, wanted)
        left_out = {
            key: value
            for key, value in state.items()
            if isinstance(value, Tensor) and not key.startswith(tuple(parts))
        }
        for prefix, part in parts.items():
            sets[set_name(name + prefix)] = Weights(part, left_out)
    return sets


def set_name(prefix: str) -> str:
    return prefix.removesuffix(".") or "(top)"


def partial_sets(stored: Any, model: nn.Module, whole: dict[str, Weights]) -> dict[str, Tensors]:
    """Those that have every parameter, or that are called an average. Such a set is empty if it
    cannot be matched to the model."""
    parameters: Tensors = {unwrapped_key(key): value for key, value in model.named_parameters()}
    trained = {key: value for key, value in parameters.items() if value.requires_grad}
    own: Tensors = {unwrapped_key(key): value for key, value in model.state_dict().items()}
    floats = {key: value for key, value in own.items() if value.is_floating_point()}
    found: dict[str, Tensors] = {}
    for name, state in state_dicts(stored):
        prefixes = by_model_prefix(state, own)
        taken = {prefix + key for prefix, part in prefixes.items() for key in part if key in own}
        others = {key: value for key, value in state.items() if key not in taken}
        groups = by_name(others, own)
        found |= {set_name(name + prefix): group for prefix, group in groups.items()}
        has_weights = any(isinstance(value, Tensor) and value.ndim > 1 for value in others.values())
        if has_weights and not (groups or prefixes):
            found[set_name(name)] = {}
    for name, tensors in tensor_lists(stored):
        group = by_order(tensors, [parameters, trained, own, floats])
        if group or any(tensor.ndim > 1 for tensor in tensors):
            found[name] = group
    return {
        name: group
        for name, group in found.items()
        if name not in whole
        and (AVERAGE.search(name) or (group and group.keys() >= parameters.keys()))
    }


def completed(path: Path, name: str, partial: Tensors, whole: dict[str, Weights]) -> Weights:
    """With the buffers and frozen parameters of the weights that it is an average of."""
    if not partial:
        raise InputError(f"{path}'s {name} does not fit the model; save it as a state dict")
    first, *others = whole.values()
    rest = [key for key in first.state if key not in partial]
    for other in others:
        shared = [key for key in rest if isinstance(other.state.get(key), Tensor)]
        if not all(other.state[key].equal(first.state[key]) for key in shared):
            raise InputError(
                f"{path}'s {name} lacks {rest[0]}, which differs among {list(whole)}; "
                "save it as a whole state dict"
            )
    return Weights({**first.state, **partial}, first.left_out)


def closest_set(path: Path, states: dict[str, State], wanted: State, key: str | None) -> Weights:
    """If none is whole. The model's hooks may adapt it, or else torch says what is wrong."""
    named = {set_name(name): state for name, state in states.items()}
    shared = {name: len(state.keys() & wanted.keys()) for name, state in named.items()}
    most = max(shared.values())
    names = [name for name in named if shared[name] == most]
    return Weights(named[chosen(path, names, key) if most else names[0]], {})


def load_weights(model: Model, path: Path, key: str | None = None) -> Preprocessing:
    """Returns what the file holds beside them that may be the model's normalisation."""
    if not isinstance(model, nn.Module):
        raise InputError(f"weights need an nn.Module to go into, not {type(model).__name__}")
    own = model.state_dict()
    stored = read_tensors(path, "weights")
    states = dict(state_dicts(stored))
    if not states:
        raise InputError(f"{path} holds no state dict; save model.state_dict()")
    full_keys = {unwrapped_key(key): key for key in own}
    wanted = {unwrapped_key(key): value for key, value in own.items()}

    whole = whole_sets(states, wanted)
    partial: dict[str, Tensors] = {}
    if whole:
        partial = partial_sets(stored, model, whole)
        name = chosen(path, [*whole, *partial], key)
        weights = whole[name] if name in whole else completed(path, name, partial[name], whole)
    else:
        weights = closest_set(path, states, wanted, key)
    averaged = {id(tensor) for group in partial.values() for tensor in group.values()}
    kept = {
        full_keys.get(name, name): value
        for name, value in weights.state.items()
        if name in wanted or not (name in COUNTERS or id(value) in averaged)
    }
    try:
        model.load_state_dict(kept)
    except RuntimeError as error:
        raise InputError(f"{misfit(path, error)}; give this architecture's weights") from None

    left_out = {
        name: value for name, value in weights.left_out.items() if id(value) not in averaged
    }
    if left_out:
        note(f"left out {len(left_out)} tensors of {path.name}, such as {next(iter(left_out))}")
    settings = {
        name: values
        for name, values in named_pairs(stored)
        if name.rpartition(".")[2] not in wanted  # else the model has loaded it
    }
    return among_left_out(left_out) | settings

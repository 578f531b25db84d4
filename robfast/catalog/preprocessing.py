"""A normalisation that a checkpoint stores outside the model's own weights. The model may apply
it too, from constants in its code, so only the user can say whether it is needed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.text import printable
from robfast.model.adapter import Normalise

Preprocessing: TypeAlias = dict[str, Tensor]  # by dotted name

MOST_CHANNELS = 4
MEANS = {"mean", "means", "mu", "shift", "offset", "center", "centre"}
DEVIATIONS = {"std", "stds", "sd", "stdev", "stddev", "sigma", "scale", "var"}
STEP_NAMES = re.compile(r"norm|preproc|standardi|whiten|scaler|transform(?!er)", re.IGNORECASE)


def is_called(key: str, names: set[str]) -> bool:
    return not names.isdisjoint(re.split(r"[\W_]", key.rpartition(".")[2].lower()))


def by_channel(value: Any) -> Tensor | None:
    """The value, if it is a number for each channel."""
    if isinstance(value, list | tuple) and all(isinstance(part, int | float) for part in value):
        value = torch.tensor(value, dtype=torch.float32, device="cpu")
    is_floats = isinstance(value, Tensor) and value.is_floating_point()
    return value if is_floats and 0 < value.numel() <= MOST_CHANNELS else None


def named_pairs(stored: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Means and deviations among the settings beside the weights. Below the top, two plain
    numbers are more likely a metric's."""
    if not isinstance(stored, Mapping):
        return
    found = {}
    for key, value in stored.items():
        yield from named_pairs(value, f"{name}{key}.")
        numbers = by_channel([value] if isinstance(value, float) and not name else value)
        if numbers is not None and "." not in str(key):
            found[f"{name}{key}"] = numbers
    means = [key for key in found if is_called(key, MEANS)]
    deviations = [key for key in found if is_called(key, DEVIATIONS)]
    if means and deviations:
        yield from ((key, found[key]) for key in (*means, *deviations))


def may_preprocess(key: str, module: str, tensors: Preprocessing) -> bool:
    """`tensors` are all those of the key's module."""
    value = tensors[key]
    if module.isdigit():  # another stage of a Sequential
        return True
    if by_channel(value) is None:
        return value.ndim >= 3 and is_called(key, MEANS)  # a mean image
    if value.ndim >= 3 or is_called(key, MEANS) or STEP_NAMES.search(key):
        return True
    has_twin = [other.shape for other in tensors.values()].count(value.shape) == 2
    return has_twin and (value.ndim > 0 or is_called(key, DEVIATIONS))


def among_left_out(left_out: Mapping[str, Tensor]) -> Preprocessing:
    """Of the tensors beside the model's prefix, those that may have come before it."""
    by_module: dict[str, Preprocessing] = defaultdict(dict)
    for key, value in left_out.items():
        if value.is_floating_point():
            by_module[key.rpartition(".")[0]][key] = value
    found: Preprocessing = {}
    for module, tensors in by_module.items():
        found |= {key: tensors[key] for key in tensors if may_preprocess(key, module, tensors)}
    return found


def described(preprocessing: Preprocessing) -> str:
    def shown(values: Tensor) -> str:
        if values.numel() > MOST_CHANNELS:
            return f"of shape {tuple(values.shape)}"
        return "= " + ",".join(f"{value:.6g}" for value in values.flatten().tolist())

    first = list(preprocessing.items())[:4]
    return printable(" and ".join(f"{key} {shown(values)}" for key, values in first))


def refuse_preprocessing(path: Path, preprocessing: Preprocessing) -> None:
    if preprocessing:
        raise InputError(
            f"{path} stores {described(preprocessing)} outside the model's weights, which may be "
            "its normalisation; give that with --mean and --std, or --mean 0 --std 1 if the model "
            "needs none"
        )


def check_is_hubs_own(path: Path, preprocessing: Preprocessing, own: Normalise) -> None:
    """A hub's model applies its own mean and deviation, and takes no others."""

    def is_own(values: Tensor) -> bool:
        row = values.flatten().float()
        return any(
            len(row) in (1, len(theirs)) and torch.allclose(row, theirs, atol=1e-3)
            for theirs in (own.mean, own.std)
        )

    if not all(is_own(values) for values in preprocessing.values()):
        raise InputError(
            f"{path} stores {described(preprocessing)}, which is not this model's own "
            "normalisation; build the network in a file.py:function, and give --mean and --std"
        )

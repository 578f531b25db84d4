"""Moving averages that a checkpoint stores as less than a state dict: the parameters alone, some
of them, under altered names, or in a list."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

AVERAGE = re.compile(r"(?<![a-z])(ema|emas|swa|shadow|polyak|averaged?)(?![a-z])", re.IGNORECASE)
SUFFIX = re.compile(r"[._](ema|swa|avg|shadow)$")
Tensors = dict[str, Tensor]


def squashed(key: str) -> str:
    """A buffer's name can have no dots, so libraries drop them or make them underscores."""
    return re.sub(r"[._]", "", key)


def by_name(state: Mapping[str, Any], parameters: Tensors) -> dict[str, Tensors]:
    """For each prefix, the tensors that have a parameter's name after it, and its shape."""
    names = {squashed(name): name for name in parameters}
    groups: dict[str, Tensors] = defaultdict(dict)
    for key, value in state.items():
        suffix = SUFFIX.search(key)
        stem = key[: suffix.start()] if suffix else key
        for start in (0, *(separator.end() for separator in re.finditer(r"[._]", stem))):
            tail = stem[start:]
            name = tail if tail in parameters else names.get(squashed(tail))
            if name and isinstance(value, Tensor) and value.shape == parameters[name].shape:
                prefix = stem[:start] + (suffix[1] if suffix else "")
                groups[prefix.rstrip("._")][name] = value
                break
    return groups


def tensor_lists(stored: Any, name: str = "") -> Iterator[tuple[str, list[Tensor]]]:
    """Lists of tensors at any depth. A dictionary or a ParameterList may have numbered them."""
    if isinstance(stored, list | tuple):
        stored = dict(enumerate(stored))
    if not isinstance(stored, Mapping):
        return
    numbered: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, value in stored.items():
        owner, _, number = f"{name}{key}".rpartition(".")
        if isinstance(value, Tensor) and number.isdecimal():
            numbered[owner][int(number)] = value
        else:
            yield from tensor_lists(value, f"{name}{key}.")
    for owner, tensors in numbered.items():
        yield owner, [tensors[number] for number in sorted(tensors)]


def by_order(tensors: list[Tensor], orders: list[Tensors]) -> Tensors:
    """The list under the names of the first order whose shapes it has. Empty if there is none."""
    shapes = [tensor.shape for tensor in tensors]
    for order in orders:
        if shapes == [tensor.shape for tensor in order.values()]:
            return dict(zip(order, tensors, strict=True))
    return {}

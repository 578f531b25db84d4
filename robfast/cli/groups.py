"""Lets a command take a dataclass of options, which Typer has no word for."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer is to see it: with each dataclass's fields in its parameter's place."""
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }

    @wraps(command)
    def flattened(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat = [
        part.replace(kind=Parameter.KEYWORD_ONLY)
        for p in parameters
        for part in (signature(groups[p.name]).parameters.values() if p.name in groups else [p])
    ]
    vars(flattened)["__signature__"] = Signature(flat)
    flattened.__annotations__ = {p.name: p.annotation for p in flat}
    return flattened

"""A program written against a release keeps working. released.json lists what 35912e5 and e75a28c
had, as `described` and `flags` gave it there. Add to it at a release, and never take from it."""

import inspect
import json
import tomllib
from enum import Enum
from importlib import import_module
from pathlib import Path

import pytest
import typer

import robfast
from robfast import cli
from tests import toys

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def parameters(function):
    """In order, as they would be written; a `*` marks one that must be named."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + f"={p.default!r}" * (p.default is not p.empty)
        for p in found
    ]


def described(value):
    """The parameters of a function, or of a class and each of its public members."""
    if not inspect.isclass(value):
        return {"": parameters(value)} if callable(value) else {}
    if issubclass(value, Enum):
        return {name: [] for name in value.__members__}
    ours = [base for base in value.__mro__ if base.__module__.startswith("robfast")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    members = {n: getattr(value, n, None) for n in sorted(names) if n[0] != "_" or n == "__call__"}
    methods = {n: parameters(m) if inspect.isfunction(m) else [] for n, m in members.items()}
    return {"": parameters(value)} | methods


def flags(command):
    """Arguments first, in order; then options, which must be named."""
    params = typer.main.get_command(cli.app).commands[command].params
    arguments = [p.name for p in params if p.param_type_name == "argument"]
    options = (p for p in params if p.param_type_name == "option")
    return arguments + [f"*{flag}={p.default}" for p in options for flag in p.opts]


def assert_extends(now, then):
    positional = [word for word in then if not word.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(then) <= set(now)
    assert all("=" in word for word in set(now) - set(then)), "a new parameter needs a default"


@pytest.mark.parametrize("path", RELEASED["python"])
def test_a_released_name_is_there_with_its_arguments(path):
    module, _, name = path.rpartition(".")
    now = described(getattr(import_module(module), name))
    for member, then in RELEASED["python"][path].items():
        assert_extends(now[member], then)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_has_its_flags_and_defaults(command):
    assert_extends(flags(command), RELEASED["commands"][command])


def test_a_summary_has_its_released_keys():
    assert robfast.evaluate(*toys.wavy(), 0.02).summary().keys() >= set(RELEASED["summary"])


def test_a_curves_summary_has_its_released_keys():
    assert robfast.curve(*toys.wavy(4)).summary().keys() >= set(RELEASED["curve_summary"])


def test_the_program_has_its_released_flags():
    assert set(RELEASED["program"]) <= {
        flag for p in typer.main.get_command(cli.app).params for flag in p.opts
    }


def test_the_wheel_lists_every_package():
    root = Path(__file__).parents[1]
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = (path.parent.relative_to(root) for path in root.glob("robfast/**/__init__.py"))
    assert {".".join(path.parts) for path in found} <= set(listed)

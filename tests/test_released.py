"""A program written against a release's manual keeps working. released.json lists the names that
the manual of 0.3 shows, and no internals, as `described` and `flags` gave them there. Add to it at
a release."""

import inspect
import json
import re
import tomllib
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

import robfast
from robfast import cli
from tests import toys

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def parameters(function):
    """In order, as they would be written; a `*` marks one that must be named."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return []
    words = []
    for parameter in signature.parameters.values():
        mark = "*" if parameter.kind == parameter.KEYWORD_ONLY else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        words.append(f"{mark}{parameter.name}{default}")
    return words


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
    now = described(resolve_name(path))
    for member, then in RELEASED["python"][path].items():
        assert_extends(now[member], then)


def test_every_released_name_is_in_the_manual():
    """In full, or in a table's row or a section about its module."""
    docs = Path(__file__).parents[1] / "docs"
    text = "".join((docs / page).read_text() for page in ("reference.md", "../kernels/README.md"))
    passages = re.split(r"\n(?=## |\| `robfast)", text)

    def is_shown(path):
        module, _, name = path.rpartition(".")
        return path in text or any(
            f"`{module}`" in passage and re.search(rf"`{name}\b", passage) for passage in passages
        )

    assert [path for path in RELEASED["python"] if not is_shown(path)] == []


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

"""Builds a model from the user's own file or module."""

import sys
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from robfast.core.errors import InputError
from robfast.core.verdict import Model
from robfast.data.files import require_file


def import_source(source: str) -> ModuleType:
    """As under `python`, a file can import its neighbours, and modules are sought here first."""
    path = Path(source)
    if path.suffix != ".py":
        sys.path.insert(0, str(Path.cwd()))
        return import_module(source)
    require_file(path)
    sys.path.insert(0, str(path.parent))
    # A name of its own, so that a file called `random.py` replaces no module.
    spec = util.spec_from_file_location(f"robfast_model_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find(spec: str) -> Any:
    """`spec` is file.py:callable or package.module:callable."""
    source, _, name = spec.rpartition(":")
    if not source:
        raise InputError(f"name a function as file.py:callable, not {spec}")
    try:
        found = getattr(import_source(source), name, None)
    except ImportError as error:
        raise InputError(f"{source} cannot be imported: {error}") from error
    if not callable(found):
        raise InputError(f"{source} has no callable named {name}")
    return found


def build(spec: str) -> Model:
    """The callable takes no arguments."""
    found = find(spec)
    model: Model = found if isinstance(found, nn.Module) else found()
    if not callable(model):
        raise InputError(f"{spec} must return a model, not {type(model).__name__}")
    return model

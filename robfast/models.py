"""Builds a model from its name on the command line."""

import sys
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

from torch import nn

from robfast.data.files import read_tensors, require_file
from robfast.engine.passes import Model
from robfast.errors import InputError


def import_source(source: str) -> ModuleType:
    """As under `python`, a file can import its neighbours, and modules are sought here first."""
    path = Path(source).expanduser()
    if path.suffix != ".py":
        sys.path.insert(0, str(Path.cwd()))
        return import_module(source)
    require_file(path)
    sys.path.insert(0, str(path.resolve().parent))
    # A name of its own, so that a file called `random.py` replaces no module.
    spec = util.spec_from_file_location(f"robfast_model_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_weights(model: Model, path: Path) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"weights need an nn.Module to go into, not {type(model).__name__}")
    weights = read_tensors(path, "weights")
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{path} does not fit the model: {reason}") from None


def absolute_name(spec: str) -> str:
    source, colon, name = spec.rpartition(":")
    return f"{Path(source).expanduser().resolve()}{colon}{name}" if source.endswith(".py") else spec


def load_model(spec: str, weights: Path | None = None) -> Model:
    """`spec` is file.py:callable or package.module:callable. The callable takes no arguments."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise InputError(
            f"name a model as file.py:callable or package.module:callable, not {spec!r}"
        )
    try:
        build = getattr(import_source(source), name, None)
    except ImportError as error:
        raise InputError(f"{source} cannot be imported: {error}") from error
    if not callable(build):
        raise InputError(f"{source} has no callable named {name}")
    model: Model = build if isinstance(build, nn.Module) else build()
    if not callable(model):
        raise InputError(f"{spec} must return a model, not {type(model).__name__}")
    if weights is not None:
        load_weights(model, weights)
    return model

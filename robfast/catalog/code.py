"""Loads the user's own model: from a file, a module, or a `torch.export` program."""

import sys
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from robfast.core.errors import InputError, first_line
from robfast.core.verdict import Model
from robfast.data.files import require_file
from robfast.tuning.cuda_graphs import padded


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


EXPORT_SUFFIX = ".pt2"


class FixedBatch(nn.Module):
    """Runs any batch through a program that was exported for one batch size."""

    def __init__(self, program: nn.Module, rows: int) -> None:
        super().__init__()
        self.program, self.rows = program, rows

    def forward(self, images: Tensor) -> Any:
        whole = padded(images, len(images) + -len(images) % self.rows)
        parts = [self.program(part) for part in torch.split(whole, self.rows)]
        return tree_map(lambda *rows: torch.cat(rows)[: len(images)], *parts)


def load_exported(path: Path) -> nn.Module:
    """Loading unpickles, and so may run code."""
    require_file(path)
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # from the archive, the pickles or the graph
        raise InputError(
            f"{path} cannot be loaded ({first_line(error)}); write it with torch.export.save, in a "
            f"torch no newer than {torch.__version__}"
        ) from None
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1:
        raise InputError(f"{path} takes {len(inputs)} tensors; export it with the images alone")
    network = program.module()
    rows = inputs[0].shape[0]
    return FixedBatch(network, rows) if isinstance(rows, int) else network

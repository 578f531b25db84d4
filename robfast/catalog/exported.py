"""A program that `torch.export.save` wrote."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from robfast.core.errors import InputError, first_line
from robfast.data.files import require_file
from robfast.tuning.search_copy import padded

SUFFIX = ".pt2"


class FixedBatch(nn.Module):
    """For a program that takes one batch size alone."""

    def __init__(self, program: nn.Module, rows: int) -> None:
        super().__init__()
        self.program, self.rows = program, rows

    def forward(self, images: Tensor) -> Any:
        whole = padded(images, len(images) + -len(images) % self.rows)
        parts = [self.program(part) for part in torch.split(whole, self.rows)]
        return tree_map(lambda *rows: torch.cat(rows)[: len(images)], *parts)


def load(path: Path) -> nn.Module:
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
    network, rows = program.module(), inputs[0].shape[0]
    return FixedBatch(network, rows) if isinstance(rows, int) else network

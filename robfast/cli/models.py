"""`robfast models`."""

import json
from typing import Annotated

from rich.console import Console
from rich.table import Table
from typer import Argument

from robfast.catalog import published
from robfast.cli import options
from robfast.core.errors import InputError
from robfast.core.settings import choose
from robfast.data.recipe import DATASETS


def models(
    pattern: Annotated[str, Argument(help="A name, with wildcards.")] = "*",
    dataset: options.Dataset = None,
    norm: options.Norm = "Linf",
    as_json: options.Json = False,
) -> None:
    """List RobustBench's L∞ or L2 zoo, with its published accuracies."""
    members = published.matching(pattern, dataset and choose("dataset", dataset, DATASETS), norm)
    if norm not in (None, members[0].norm):
        raise InputError(f"no such model is in an {norm} zoo; leave out --norm")
    if as_json:
        print(json.dumps({"version": 1, "models": [m._asdict() for m in members]}, indent=2))
        return
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("model", overflow="fold")
    for name in ("ε", "clean", "Auto-\nAttack", "best\nknown"):
        table.add_column(name, justify="right", no_wrap=True)
    for member in members:
        figures = member.clean, member.autoattack, member.best_known
        table.add_row(member.full_name, member.eps, *(f"{figure:.2f}" for figure in figures))
    Console(highlight=False).print(table)

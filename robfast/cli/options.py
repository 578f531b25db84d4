"""The arguments that several commands share."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

from robfast.data.recipe import DATASETS, DataRecipe
from robfast.errors import InputError

BUNDLED = "robfast.bundled:model"
DATA = "Data"

ModelName = Annotated[
    str | None,
    Argument(help="file.py:callable or package.module:callable. Default: the bundled model."),
]
Weights = Annotated[Path | None, Option(help="A state dict: .safetensors or .pt.")]
Device = Annotated[str | None, Option(help="Default: cuda if there is one, else cpu.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
Plot = Annotated[Path | None, Option(help="Write a plot: .png, .svg or .pdf.")]

Data = Annotated[
    Path | None,
    Option(
        help="An .npz or .pt of `images` and `labels`, or an image folder.", rich_help_panel=DATA
    ),
]
Dataset = Annotated[str | None, Option(help=f"{', '.join(DATASETS)}.", rich_help_panel=DATA)]
DataDir = Annotated[Path, Option(help="The folder that holds --dataset.", rich_help_panel=DATA)]
Count = Annotated[int | None, Option("-n", min=1, help="Only the first n.", rich_help_panel=DATA)]
Resize = Annotated[int | None, Option(min=1, help="Pictures' shorter side.", rich_help_panel=DATA)]
Crop = Annotated[int | None, Option(min=1, help="Then their central square.", rich_help_panel=DATA)]
Grey = Annotated[bool, Option("--grey", help="Pictures with one channel.", rich_help_panel=DATA)]


def device_or_default(device: str | None) -> str:
    """Under torchrun, each worker on a node has the GPU of its own number."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device


def data_recipe(
    data: Path | None,
    dataset: str | None,
    data_dir: Path,
    n: int | None,
    resize: int | None,
    crop: int | None,
    grey: bool,
) -> DataRecipe:
    if data and dataset:
        raise InputError("give --data or --dataset, not both; a data set's folder is --data-dir")
    path = data_dir if dataset else data
    return DataRecipe(
        dataset, str(path.expanduser().resolve()) if path else None, n, resize, crop, grey
    )


def check_plot(plot: Path | None) -> None:
    if plot and find_spec("matplotlib") is None:
        raise InputError("--plot needs robfast's `plot` extra: pip install matplotlib")
    if plot and not (plot.suffix.lower() in (".png", ".svg", ".pdf") and plot.parent.is_dir()):
        raise InputError(f"--plot needs a .png, .svg or .pdf in a folder that exists, not {plot}")

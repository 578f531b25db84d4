"""The arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from robfast.attacks import BY_NAME
from robfast.attacks.settings import choose
from robfast.checks.settings import parse_device
from robfast.data.recipe import DATASETS, LAYOUTS, DataRecipe
from robfast.errors import InputError
from robfast.models.recipe import BUNDLED, ModelRecipe, absolute, full_name

DATA = "Data"

ModelName = Annotated[
    str | None,
    Argument(
        help="file.py:callable, package.module:callable, timm:NAME, or a name from "
        "`robfast models`. Default: the bundled model."
    ),
]
ModelDir = Annotated[Path, Option(help="The folder of RobustBench's checkpoints.")]
Radius = Annotated[str | None, Option(help="Default: the model's own, or else 8/255.")]
Attacks = Annotated[
    list[str] | None,
    Option(help=f"{', '.join(BY_NAME)}. Several, with commas, run as a cascade. Default: race."),
]
Effort = Annotated[
    str | None, Option(help="Of the race: fast, standard (the default) or thorough.")
]
NoImages = Annotated[bool, Option("--no-images", help="Store no adversarial images.")]
CleanTolerance = Annotated[
    float, Option(min=0, help="Points by which clean accuracy may miss its published figure.")
]
Tune = Annotated[str, Option(help="auto, off, or the tuning that an earlier run printed.")]
BatchSize = Annotated[int | None, Option(min=1)]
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
Layout = Annotated[
    str | None,
    Option(
        help="A file's axes, if the model takes several: nchw, nhwc or nhw.", rich_help_panel=DATA
    ),
]
Bounds = Annotated[
    str | None,
    Option(help="The pixels' range, if it is not 0,1. ε is in its units.", rich_help_panel=DATA),
]
Mean = Annotated[
    str | None,
    Option(
        help="For a model that expects (pixels − mean) / std. One for each channel, with commas.",
        rich_help_panel=DATA,
    ),
]
Std = Annotated[str | None, Option(help="As --mean.", rich_help_panel=DATA)]
Trust = Annotated[bool, Option("--trust", help="Import the model that the folder names.")]


def use_device(name: str | None) -> torch.device:
    """Under torchrun, each worker on a node has the GPU of its own number."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    device = parse_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda":  # for models that call .cuda() themselves
        torch.cuda.set_device(device)
    return device


def data_recipe(
    data: Path | None,
    dataset: str | None,
    data_dir: Path,
    n: int | None,
    resize: int | None,
    crop: int | None,
    grey: bool,
    layout: str | None = None,
    bounds: Any = None,
) -> DataRecipe:
    if data and dataset:
        raise InputError("give --data or --dataset, not both; a data set's folder is --data-dir")
    name, path = (choose("dataset", dataset, DATASETS), data_dir) if dataset else (None, data)
    layout = layout and choose("layout", layout, LAYOUTS)
    return DataRecipe(
        name, absolute(path) if path else None, n, resize, crop, grey, layout=layout, bounds=bounds
    )


def model_recipe(
    name: str | None,
    weights: Path | None,
    model_dir: Path,
    dataset: str | None = None,
    mean: Any = None,
    std: Any = None,
) -> ModelRecipe:
    file = absolute(weights) if weights else None
    return ModelRecipe(full_name(name or BUNDLED, dataset), file, absolute(model_dir), mean, std)


def attack_names(given: list[str] | None) -> list[str]:
    return ",".join(given or ["race"]).split(",")


def check_plot(plot: Path | None) -> None:
    if plot and not (plot.suffix.lower() in (".png", ".svg", ".pdf") and plot.parent.is_dir()):
        raise InputError(f"--plot needs a .png, .svg or .pdf in a folder that exists, not {plot}")

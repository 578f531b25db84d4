"""`robfast verify`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast.cli import options, summaries
from robfast.cli.stored_model import model_of
from robfast.data.files import read_examples
from robfast.errors import InputError, RobfastError
from robfast.leaderboard.entry import new_entry
from robfast.models.recipe import absolute
from robfast.results import verification
from robfast.results.ledger import finished_folder
from robfast.results.stored import normalisation_of, source_of
from robfast.text import radius_text
from robfast.workers import Workers


def verify(
    results: Annotated[Path, Argument(help="A results folder, or another tool's .pt of images.")],
    model: Annotated[str | None, Argument(help="As for `robfast evaluate`.")] = None,
    weights: options.Weights = None,
    model_dir: options.ModelDir = Path("models"),
    trust: options.Trust = False,
    eps: Annotated[str | None, Option(help="The radius, for a .pt file.")] = None,
    tolerance: Annotated[
        float, Option(min=0, max=1e-6, help="Added to eps, for other tools' float32 rounding.")
    ] = 0,
    device: options.Device = None,
    as_json: options.Json = False,
    data: options.Data = None,
    dataset: options.Dataset = None,
    data_dir: options.DataDir = Path("data"),
    resize: options.Resize = None,
    crop: options.Crop = None,
    grey: options.Grey = False,
    layout: options.Layout = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bounds: options.Bounds = None,
) -> None:
    """Check every adversarial example again, in plain PyTorch."""
    recipe = options.data_recipe(data, dataset, data_dir, None, resize, crop, grey, layout, bounds)
    place = options.use_device(device)
    with redirect_stdout(sys.stderr):
        if results.is_file():
            if eps is None:
                raise InputError("a file of images needs its model, its clean data and --eps")
            tensor = read_examples(results, recipe.pixel_range)
            named = options.model_recipe(model, weights, model_dir, recipe.dataset, mean, std)
            entry = new_entry(named, replace(recipe, n=len(tensor)), absolute(data_dir)).at(eps)
            (network, source), radius = entry.load(place, Workers()), entry.eps
            if tensor.shape[1:] != source.shape:
                raise InputError(
                    f"{results} has images of {tensor.shape[1:]}, the data {source.shape}"
                )
            checked, normalisation = (dict(enumerate(tensor)), ()), named.normalisation
        else:
            if eps or mean or std or bounds:
                raise InputError(
                    "a results folder has its own eps, mean, std and bounds; leave them out"
                )
            folder = finished_folder(results)
            network = model_of(folder, model, weights, model_dir, recipe.dataset, trust)
            source, checked = source_of(folder, recipe), (folder, folder)  # type: ignore[assignment]
            radius, normalisation = folder.identity["eps"], normalisation_of(folder)
        found = verification.verify(
            network, source, *checked, radius + tolerance, place, normalisation
        )
    robust = found.correct - found.broken
    if as_json:
        accuracies = {
            "clean_accuracy": found.correct / found.n,
            "robust_accuracy": robust / found.n,
        }
        print(json.dumps({"version": 1, "eps": radius, **accuracies, **asdict(found)}, indent=2))
    else:
        rows = {
            "verified examples": f"{found.broken} at L∞ ε = {radius_text(radius)}",
            "clean accuracy": summaries.share(found.correct, found.n),
            "robust accuracy": summaries.share(robust, found.n),
        }
        if found.thin:
            rows["thin successes"] = f"samples {', '.join(map(str, found.thin))}"
        summaries.print_rows(
            rows | {f"sample {i}": why for i, why in list(found.failures.items())[:10]}
        )
    if found.failures:
        hint = (
            "; --tolerance 1e-7 allows for float32 rounding"
            if results.is_file() and not tolerance
            else ""
        )
        raise RobfastError(f"{len(found.failures)} of the examples failed{hint}")

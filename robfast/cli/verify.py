"""`robfast verify`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast import inputs
from robfast.borrowing import on_device, unwrapped
from robfast.cli import options, summaries
from robfast.data.files import read_examples
from robfast.engine.passes import Model
from robfast.errors import InputError, RobfastError
from robfast.leaderboard.entry import new_entry
from robfast.models.recipe import BUNDLED, ModelRecipe, absolute
from robfast.results import verification
from robfast.results.folder import Folder
from robfast.results.identity import weights_digest
from robfast.results.ledger import finished_folder
from robfast.results.stored import recorded, source_of
from robfast.text import radius_text
from robfast.workers import Workers


def named_model(folder: Folder, weights: Path | None, trust: bool) -> ModelRecipe:
    if (name := recorded(folder, "model")) is None:
        raise InputError(f"{folder.path} does not name its model; give it after the folder")
    if name != BUNDLED and not trust:
        raise InputError(
            f"{folder.path} names the model {name!r}, and importing it runs its code; "
            "give the model yourself, or pass --trust"
        )
    file = absolute(weights) if weights else recorded(folder, "weights")
    return ModelRecipe(name, file, recorded(folder, "model_dir") or "models")


def model_of(folder: Folder, recipe: ModelRecipe) -> Model:
    model = unwrapped(recipe.load())
    if weights_digest(model) != folder.identity["weights"]:
        raise InputError(f"these are not the weights that {folder.path} was made with")
    return model


def verify(
    results: Annotated[Path, Argument(help="A results folder, or another tool's .pt of images.")],
    model: Annotated[str | None, Argument(help="As for `robfast evaluate`.")] = None,
    weights: options.Weights = None,
    model_dir: options.ModelDir = Path("models"),
    trust: Annotated[
        bool, Option("--trust", help="Import the model that the folder names.")
    ] = False,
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
) -> None:
    """Check every adversarial example again, in plain PyTorch."""
    recipe = options.data_recipe(data, dataset, data_dir, None, resize, crop, grey)
    place = options.use_device(device)
    with redirect_stdout(sys.stderr):
        if results.is_file():
            if eps is None:
                raise InputError("a file of images needs its model, its clean data and --eps")
            tensor, radius = read_examples(results), inputs.parse_eps(eps)
            named = options.model_recipe(model, weights, model_dir, recipe.dataset)
            entry = new_entry(named, replace(recipe, n=len(tensor)), absolute(data_dir))
            source = entry.data.open(Workers())
            if tensor.shape[1:] != source.shape:
                raise InputError(
                    f"{results} has images of {tensor.shape[1:]}, the data {source.shape}"
                )
            network = named.load()
            checked = (dict(enumerate(tensor)), ())
        else:
            if eps is not None:
                raise InputError("a results folder has its own eps; leave out --eps")
            folder = finished_folder(results)
            zoo = recipe.dataset or (recorded(folder, "data") or {}).get("dataset")
            named = (
                options.model_recipe(model, weights, model_dir, zoo)
                if model
                else named_model(folder, weights, trust)
            )
            network, radius = model_of(folder, named), folder.identity["eps"]
            source, checked = source_of(folder, recipe), (folder, folder)  # type: ignore[assignment]
        found = verification.verify(
            on_device(network, place), source, *checked, radius + tolerance, place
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

"""The model that a results folder was made with."""

from pathlib import Path

from robfast.borrowing import unwrapped
from robfast.cli import options
from robfast.engine.passes import Model
from robfast.errors import InputError
from robfast.models.recipe import BUNDLED, ModelRecipe, absolute
from robfast.results.folder import Folder
from robfast.results.identity import weights_digest
from robfast.results.stored import recorded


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


def model_of(
    folder: Folder,
    name: str | None,
    weights: Path | None,
    model_dir: Path,
    dataset: str | None,
    trust: bool,
) -> Model:
    if name:
        dataset = dataset or (recorded(folder, "data") or {}).get("dataset")
        recipe = options.model_recipe(name, weights, model_dir, dataset)
    else:
        recipe = named_model(folder, weights, trust)
    model = unwrapped(recipe.load())
    if weights_digest(model) != folder.identity["weights"]:
        raise InputError(f"these are not the weights that {folder.path} was made with")
    return model

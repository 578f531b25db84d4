"""The model that a results folder was made with."""

from robfast.catalog.recipe import BUNDLED, ModelRecipe, absolute
from robfast.cli.options import WeightOptions
from robfast.core.errors import InputError
from robfast.core.verdict import Model
from robfast.model.borrowing import unwrapped
from robfast.model.fingerprint import weights_digest
from robfast.results.folder import Folder
from robfast.results.identity import differences


def named_model(folder: Folder, given: WeightOptions) -> ModelRecipe:
    if (name := folder.fact("model")) is None:
        raise InputError(f"{folder.path} does not name its model; give it after the folder")
    if name != BUNDLED and not given.trust:
        raise InputError(
            f"{folder.path} names the model {name!r}, and importing it runs its code; "
            "give the model yourself, or pass --trust"
        )
    file = absolute(given.weights) if given.weights else folder.fact("weights")
    key = given.weights_key or (None if given.weights else folder.fact("weights_key"))
    return ModelRecipe(name, file, folder.fact("model_dir") or "models", weights_key=key)


def model_of(
    folder: Folder, name: str | None, weights: WeightOptions, dataset: str | None
) -> Model:
    if name:
        stored = data if isinstance(data := folder.fact("data"), dict) else {}
        recipe = weights.recipe(name, dataset or stored.get("dataset"), folder.threat.norm)
    else:
        recipe = named_model(folder, weights)
    model = unwrapped(recipe.load())
    if differences({"weights": weights_digest(model)}, folder.identity, ["weights"]):
        raise InputError(f"these are not the weights that {folder.path} was made with")
    return model

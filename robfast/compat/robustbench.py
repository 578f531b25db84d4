"""The interface of `robustbench.benchmark`, over robfast's engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from robfast.catalog import published, zoo
from robfast.compat import advice
from robfast.compat.autoattack import AutoAttack
from robfast.core.config import FolderName
from robfast.core.errors import InputError
from robfast.core.norms import parse_norm
from robfast.core.settings import check_whole, choose
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data import vision
from robfast.data.recipe import DATASETS, DataRecipe
from robfast.data.sources import DatasetSource, Source

Preprocessing = str | Callable[[Any], Any] | None


def samples(
    dataset: str, folder: Path, n: int, preprocessing: Preprocessing, model_name: str | None
) -> Source:
    n = min(check_whole("n_examples", n, 1, 10**9), published.SAMPLES[dataset])
    if dataset != "imagenet":
        vision.cifar(dataset, folder, download=True)
    if isinstance(preprocessing, str):
        by_name = {name.lower(): sizing for name, sizing in vision.PREPROCESSINGS.items()}
        preprocessing = choose("preprocessing", preprocessing, by_name).transform(grey=False)
    if preprocessing and dataset == "imagenet":
        pictures = vision.Pictures(vision.imagenet_files(folder, n), preprocessing)
        return DatasetSource(pictures, Workers())
    if preprocessing:
        transformed = vision.cifar(dataset, folder, transform=preprocessing)
        return DatasetSource(torch.utils.data.Subset(transformed, range(n)), Workers())
    recipe = DataRecipe(dataset, str(folder), n)
    if dataset == "imagenet":
        if model_name is None:
            raise InputError("ImageNet needs `preprocessing`, or the `model_name` of a zoo member")
        recipe = replace(recipe, **zoo.sizing(published.member(model_name, dataset))._asdict())
    return recipe.open(Workers())


@advice.reworded(advice.BENCHMARK)
def benchmark(
    model: Model,
    n_examples: int = 10000,
    dataset: str | Enum = "cifar10",
    threat_model: str | Enum = "Linf",
    to_disk: bool = False,
    model_name: str | None = None,
    data_dir: FolderName = "./data",
    corruptions_data_dir: FolderName | None = None,
    device: torch.device | str | None = None,
    batch_size: int = 32,
    eps: float | None = None,
    log_path: FolderName | None = None,
    preprocessing: Preprocessing = None,
    aa_state_path: FolderName | None = None,
    *,
    attack: str = "autoattack",
    tune: str = "float32",
) -> tuple[float, float]:
    """Clean and robust accuracy. `attack` is "autoattack", or "race" for robfast's default."""
    version = choose("attack", attack, {"autoattack": "standard", "race": "race"})
    name = choose("dataset", str(getattr(dataset, "value", dataset)), DATASETS)
    norm = parse_norm(str(getattr(threat_model, "value", threat_model)))
    if eps is None:
        raise InputError(f"the {norm} threat model needs `eps`")
    if corruptions_data_dir is not None:
        raise InputError("robfast does not evaluate corruptions; leave out corruptions_data_dir")
    if isinstance(model, Sequence) or isinstance(device, list | tuple):
        raise InputError("give one model and one device; `robfast leaderboard` takes several")
    if to_disk and (model_name is None or version != "standard"):
        raise InputError(
            "to_disk stores an AutoAttack figure: it needs that attack, and model_name"
        )
    if to_disk and norm == "L1":
        raise InputError("RobustBench has no L1 leaderboard; leave out to_disk")
    utils = zoo.package() if to_disk else None
    source = samples(name, Path(data_dir), n_examples, preprocessing, model_name)
    adversary = AutoAttack(
        model, norm, eps, version=version, device=device, log_path=log_path, tune=tune
    )
    result = adversary._cascade(source, None, batch_size, aa_state_path)
    clean, robust = result.clean_accuracy, result.robust_accuracy
    adversary.logger.log(f"robust accuracy: {robust:.2%}")
    print(f"Clean accuracy: {clean:.2%}\nAdversarial accuracy: {robust:.2%}")
    if utils:
        kinds = utils.BenchmarkDataset(name), utils.ThreatModel(norm)
        utils.update_json(*kinds, model_name, clean, robust, eps)
    return clean, robust

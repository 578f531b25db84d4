"""The interface of `robustbench.benchmark`, over robfast's engine."""

import math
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
from robfast.core.errors import InputError, advising
from robfast.core.norms import parse_norm
from robfast.core.randomness import CPU
from robfast.core.settings import check_whole, choose, parse_device
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.corruption import measure
from robfast.data import vision
from robfast.data.corrupted import Corrupted, open_corrupted
from robfast.data.recipe import DATASETS, DataRecipe
from robfast.data.sources import DatasetSource, Source
from robfast.model.batching import BatchSize
from robfast.model.borrowing import device_of
from robfast.model.opening import Purpose, open_model
from robfast.pipeline.corruptions import count_correct
from robfast.results.corruptions import Corruptions

Preprocessing = str | Callable[[Any], Any] | None


def samples(
    dataset: str,
    folder: Path,
    n: int,
    preprocessing: Preprocessing,
    model_name: str | None,
    norm: str | None = None,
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
        recipe = replace(
            recipe, **zoo.sizing(published.member(model_name, dataset, norm))._asdict()
        )
    return recipe.open(Workers())


def under_corruptions(
    model: Model, clean: Source, data: Corrupted, device: torch.device | str | None, rows: int
) -> tuple[float, Corruptions]:
    """The clean accuracy too. It prints what RobustBench prints."""
    place = (device_of(model) or CPU) if device is None else parse_device(device)
    batch = BatchSize(check_whole("batch_size", rows, 1, 10**9))
    with open_model(model, clean, place, batch=batch, purpose=Purpose.MEASURE) as judge:
        accuracy = count_correct(judge, clean, "clean images") / len(clean)
    print(f"Clean accuracy: {accuracy:.2%}")
    found = measure(model, data, place, None, rows, progress=True)
    for kind, row in found.accuracies.items():
        for severity, share in row.items():
            print(f"corruption={kind}, severity={severity}: {share:.2%} accuracy")
    print(f"Adversarial accuracy: {found.accuracy:.2%}")
    return accuracy, found


@advising(advice.BENCHMARK)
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
    threat = str(getattr(threat_model, "value", threat_model))
    if isinstance(model, Sequence) or isinstance(device, list | tuple):
        raise InputError("give one model and one device; `robfast leaderboard` takes several")
    if threat in (published.CORRUPTIONS, published.CORRUPTIONS_3D):
        if to_disk and model_name is None:
            raise InputError("to_disk needs model_name")
        utils = zoo.package() if to_disk else None
        n = min(check_whole("n_examples", n_examples, 1, 10**9), published.SAMPLES[name])
        folder = Path(corruptions_data_dir or data_dir)
        with advising(advice.BENCHMARK_CORRUPTIONS):
            data = open_corrupted(name, folder, n, threat == published.CORRUPTIONS_3D)
        source = samples(name, Path(data_dir), n, preprocessing, model_name, published.CORRUPTIONS)
        clean, found = under_corruptions(model, source, data, device, batch_size)
        if utils:  # it insists on an mCE, which CIFAR has none of
            kinds = utils.BenchmarkDataset(name), utils.ThreatModel(threat)
            mce = {"corruptions_mce": math.nan if found.mce is None else found.mce}
            utils.update_json(*kinds, model_name, clean, found.accuracy, eps, mce)
        return clean, found.accuracy
    norm = parse_norm(threat)
    if eps is None:
        raise InputError(f"the {norm} threat model needs `eps`")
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

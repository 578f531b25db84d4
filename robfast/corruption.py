"""`corruptions`: accuracy under noise, blur, weather and compression, with no attack."""

import warnings
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from robfast.core.config import FolderName
from robfast.core.errors import InputError, RobfastWarning
from robfast.core.randomness import CPU
from robfast.core.settings import (
    Normalisation,
    Numbers,
    check_whole,
    parse_device,
    parse_normalisation,
)
from robfast.core.verdict import Model
from robfast.data.corrupted import SEVERITIES, Corrupted, open_corrupted
from robfast.data.sources import Source
from robfast.model.batching import BatchSize
from robfast.model.borrowing import device_of
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model


@dataclass(frozen=True)
class Corruptions:
    """A model's accuracies on a corrupted test set, each from 0 to 1.

    Attributes:
        data: The set's name, such as "CIFAR-10-C".
        n: The images of each kind and severity.
        accuracies: By kind, then by severity from 1 to 5, as in `accuracies["fog"][5]`.
        mce: On ImageNet, the mean over kinds of the error as a share of AlexNet's. Otherwise None.
    """

    data: str
    n: int
    accuracies: dict[str, dict[int, float]]
    mce: float | None

    @property
    def accuracy(self) -> float:
        """The mean over kinds and severities, by which RobustBench ranks models."""
        return fmean(share for row in self.accuracies.values() for share in row.values())

    def summary(self) -> dict[str, Any]:
        """For JSON. Each kind has a list, from severity 1 to 5."""
        figures = {"data": self.data, "n": self.n, "accuracy": self.accuracy, "mce": self.mce}
        rows = {kind: list(row.values()) for kind, row in self.accuracies.items()}
        return {"version": 1, **figures, "accuracies": rows}


def accuracy_on(judge: Judge, source: Source, labels: Tensor, title: str) -> float:
    """A tie goes to the first class, as in RobustBench."""
    correct = 0
    for ids, images in source.batches(range(len(labels)), judge.batch.rows):
        if (outputs := judge.outputs(images)).isnan().any():
            raise InputError(
                f"the model's logits are NaN on {title}; check its weights and normalisation"
            )
        correct += int((outputs.argmax(1).cpu() == labels[ids]).sum())
    return correct / len(labels)


def measure(
    model: Model,
    data: Corrupted,
    device: torch.device,
    normalisation: Normalisation | None,
    batch_size: int | None,
    progress: bool,
) -> Corruptions:
    rows = None if batch_size is None else check_whole("batch_size", batch_size, 1, 10**9)
    cells = list(product(kinds := data.suite.kinds, SEVERITIES))
    found: dict[str, dict[int, float]] = {kind: {} for kind in kinds}
    console, batch = Console(stderr=True), BatchSize(rows) if rows else None
    is_hidden = not (progress and (console.is_terminal or console.is_jupyter))
    with open_model(
        model, data.source(*cells[0]), device, normalisation, batch=batch, purpose=Purpose.MEASURE
    ) as judge:
        judge.batch.fit(judge.source.shape.numel(), 0, len(data.labels), device)
        for kind, severity in track(cells, "", console=console, transient=True, disable=is_hidden):
            source, title = data.source(kind, severity), f"{kind} at severity {severity}"
            found[kind][severity] = accuracy_on(judge, source, data.labels, title)
    mce = fmean((1 - fmean(found[kind].values())) / alexnet for kind, alexnet in kinds.items())
    result = Corruptions(data.suite.name, len(data.labels), found, mce if data.has_mce else None)
    if result.accuracy <= 1.5 / judge.classes:
        warnings.warn(
            f"Accuracy is {result.accuracy:.1%}, and chance is {1 / judge.classes:.1%}. Check the "
            "weights, the normalisation (mean and std), and that the model is for this data set.",
            RobfastWarning,
            3,
        )
    return result


def corruptions(
    model: Model,
    dataset: str = "cifar10",
    data_dir: FolderName = "data",
    *,
    n: int | None = None,
    three_d: bool = False,
    mean: Numbers = None,
    std: Numbers = None,
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> Corruptions:
    """Measures accuracy under each kind and severity of corruption, as RobustBench does.

    Args:
        model: A classifier of pixels from 0 to 1.
        dataset: cifar10, cifar100 or imagenet.
        data_dir: The folder that holds CIFAR-10-C, CIFAR-100-C, ImageNet-C or ImageNet-3DCC.
        n: Only the first n images of each kind and severity.
        three_d: Use ImageNet-3DCC in place of ImageNet-C.
        mean: For a model that expects (pixels − mean) / std: one value, or one per channel.
        std: The standard deviation that goes with the mean.
        batch_size: Default: what suits the images and the device.
        device: By default the model's. For another, the model is copied.
        progress: Show a progress bar on standard error.
    """
    normalisation = parse_normalisation(mean, std)
    place = (device_of(model) or CPU) if device is None else parse_device(device)
    data = open_corrupted(dataset, Path(data_dir).expanduser(), n, three_d)
    return measure(model, data, place, normalisation, batch_size, progress)

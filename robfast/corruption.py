"""`corruptions`: accuracy under noise, blur, weather and compression, with no attack."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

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
from robfast.data.corrupted import Choice, Corrupted, open_corrupted
from robfast.data.layouts import LAST, for_channels_last_model, parse_layout
from robfast.data.own_corrupted import open_own
from robfast.data.sources import Source
from robfast.evaluation import as_folder
from robfast.model.batching import BatchSize
from robfast.model.borrowing import device_of
from robfast.model.onnx_model import implied_layout
from robfast.model.opening import Purpose, open_model
from robfast.model.widths import logit_widths
from robfast.pipeline.corruptions import in_memory, into_folder, with_full_batch_checked
from robfast.results.corruptions import Corruptions, corruptions_of


def measure(
    model: Model,
    data: Corrupted,
    device: torch.device,
    normalisation: Normalisation | None,
    batch_size: int | None,
    progress: bool,
    out: Path | None = None,
    layout: str | None = None,
) -> Corruptions:
    batch = None
    if batch_size is not None:
        batch = BatchSize(check_whole("batch_size", batch_size, 1, 10**9))

    def laid_out(source: Source) -> Source:
        has_channels_last = (layout or implied_layout(model)) == LAST
        return for_channels_last_model(source) if has_channels_last else source

    data = data.for_model(lambda part: logit_widths(model, laid_out(part), device, normalisation))
    source = laid_out(data.source(*data.suite.parts[0]))
    with open_model(
        model, source, device, normalisation, batch=batch, purpose=Purpose.MEASURE
    ) as judge:
        judge.batch.fit(source.shape.numel(), 0, len(source), device)
        judge = with_full_batch_checked(judge)
        store = into_folder(judge, data, out, progress) if out else in_memory(judge, data, progress)
    result = corruptions_of(store)
    for warning in result.warnings:
        warnings.warn(warning, RobfastWarning, stacklevel=3)
    return result


def corruptions(
    model: Model,
    dataset: str = "cifar10",
    data_dir: FolderName = "data",
    *,
    n: int | None = None,
    three_d: bool = False,
    data: FolderName | None = None,
    kinds: Iterable[str] | str | None = None,
    severities: Iterable[int] | int | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    layout: str | None = None,
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    out: FolderName | None = None,
) -> Corruptions:
    """Measures accuracy under each kind and severity of corruption, as RobustBench does.

    Args:
        model: A classifier of pixels from 0 to 1.
        dataset: cifar10, cifar100 or imagenet.
        data_dir: The folder that holds CIFAR-10-C, CIFAR-100-C, ImageNet-C or ImageNet-3DCC.
        n: Only the first n images of each kind and severity.
        three_d: Use ImageNet-3DCC in place of ImageNet-C.
        data: The folder of a set of your own, in place of `dataset`. It is laid out as CIFAR-10-C
            or as ImageNet-C.
        kinds: Only these kinds, such as ["fog", "snow"].
        severities: Only these severities.
        mean: For a model that expects (pixels − mean) / std: one value, or one per channel.
        std: The standard deviation that goes with the mean.
        layout: "nhwc" for a model that takes its channels last.
        batch_size: Default: what suits the images and the device.
        device: By default the model's. For another, the model is copied.
        progress: Show a progress bar on standard error.
        out: A results folder. Each kind and severity is saved as it ends, and the same call
            resumes.
    """
    normalisation = parse_normalisation(mean, std)
    place = (device_of(model) or CPU) if device is None else parse_device(device)
    layout = parse_layout("layout", layout)
    folder = as_folder("out", out)
    choice = Choice(kinds, severities)
    if data is None:
        images = open_corrupted(dataset, Path(data_dir).expanduser(), n, three_d, choice)
    elif three_d or (dataset, data_dir) != ("cifar10", "data"):
        raise InputError("data is a set of your own; leave out dataset, data_dir and three_d")
    else:
        images = open_own(Path(data).expanduser(), n, choice)
    return measure(model, images, place, normalisation, batch_size, progress, folder, layout)

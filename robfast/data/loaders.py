"""A `DataLoader`'s samples are what iterating it gives. Only a shuffle is undone."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from robfast.core.errors import InputError, writing
from robfast.core.limits import SAMPLES, UNPACKED_BYTES, check_limit, check_size
from robfast.core.randomness import generators_kept
from robfast.data.checks import as_pair, check_labels

COMPARED_BATCHES = 3  # are read twice, to see whether the loader is random


def unshuffled(loader: DataLoader[Any]) -> DataLoader[Any]:
    batches, sampler = loader.batch_sampler, loader.sampler
    if type(batches) is data.BatchSampler:
        sampler = batches.sampler
    if type(sampler) is data.SubsetRandomSampler:
        order: Any = sorted(map(int, sampler.indices))
    elif type(sampler) is data.RandomSampler and not sampler.replacement:
        order = range(len(sampler.data_source))
    else:
        return loader
    if len(order) != len(sampler):
        return loader
    if isinstance(batches, data.BatchSampler):
        batches = data.BatchSampler(order, batches.batch_size, batches.drop_last)
    # A loader refuses to have these set, and a subclass may be built in any way.
    vars(other := copy(loader)).update(sampler=order, batch_sampler=batches, _iterator=None)
    return other


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether it gives its whole data set as it is, which can then be read by index."""
    batches = loader.batch_sampler
    return (
        type(loader).__iter__ is DataLoader.__iter__
        and (loader.num_workers, loader.collate_fn) == (0, data.default_collate)
        and not isinstance(loader.dataset, data.IterableDataset)
        and type(batches) is data.BatchSampler
        and not batches.drop_last
        and isinstance(batches.sampler, data.SequentialSampler | range)
        and len(batches.sampler) == len(loader.dataset)  # type: ignore[arg-type]
        and next(iter(batches.sampler), 0) == 0
    )


def batches_of(loader: DataLoader[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in loader:
        images, labels = as_pair(batch)
        has_rows = labels.shape[:1] == images.shape[:1] and images.ndim != 3
        if loader.batch_sampler is None and not has_rows:  # it gives single samples
            images, labels = images[None], labels[None]
        yield images.cpu().contiguous(), check_labels(labels, len(images))


def check_room(shape: list[int], element_bytes: int) -> None:
    check_size(shape)
    size = torch.Size(shape).numel() * element_bytes
    check_limit(size, UNPACKED_BYTES, "bytes from a DataLoader", "pass its Dataset, to stream it")


def read_whole(loader: DataLoader[Any]) -> tuple[Tensor, Tensor]:
    """Images and labels. The images are mapped from a temporary file, so need not fit in memory."""
    try:
        check_limit(length := len(loader), SAMPLES, "batches", "evaluate them in parts")
    except TypeError:  # an iterable data set need not know its length
        length = 0
    with generators_kept(), NamedTemporaryFile(prefix="robfast-") as file:
        if not (trial := list(islice(batches_of(loader), COMPARED_BATCHES))):
            raise InputError("the DataLoader is empty")
        first, labels, count = trial[0][0], list[Tensor](), 0
        check_room([max(length - 1, 1) * len(first), *first.shape[1:]], first.itemsize)
        for number, (images, batch_labels) in enumerate(batches_of(loader)):
            before = trial[number][0] if number < len(trial) else images
            if before.shape != images.shape or not torch.allclose(before, images, 0, 0, True):
                raise InputError(
                    "the DataLoader gives other images each time: it has a random transform or a "
                    "random sampler; use its test transform, and a fixed list of samples"
                )
            if (images.shape[1:], images.dtype) != (first.shape[1:], first.dtype):
                raise InputError(f"batch {number} has another shape or type; resize and crop them")
            check_room([count := count + len(images), *first.shape[1:]], first.itemsize)
            labels.append(batch_labels)
            with writing(file.name):
                file.write(images.view(torch.uint8).numpy().data)
                file.flush()
        if not labels:
            raise InputError("the DataLoader can be iterated only once; put its samples in a list")
        size = count * first.shape[1:].numel()
        mapped = torch.from_file(file.name, True, size, dtype=first.dtype, device="cpu")
    return mapped.view(count, *first.shape[1:]), torch.cat(labels)

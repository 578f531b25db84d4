"""Reads a `Dataset` or a `DataLoader`.

A data set is decoded in worker processes where that is known to be safe. A loader's samples are
what iterating it gives, except that a shuffle is undone.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from itertools import chain, islice
from multiprocessing import current_process
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, Subset

from robfast.core.errors import InputError, RobfastError, writing
from robfast.core.limits import SAMPLES, UNPACKED_BYTES, check_limit, check_size
from robfast.core.randomness import CPU, generators_kept
from robfast.data.checks import as_pair, check_annotations, check_labels

T = TypeVar("T")

DECODED_AHEAD = 32
FILES_PER_WORKER, MOST_WORKERS = 256, 16  # fewer files would not repay a process
FILES_PER_BATCH = 8


def reads_files(dataset: object) -> bool:
    """Whether each sample is its own file. Other data sets may share a handle, or hold state."""
    if type(dataset) is Subset:
        return reads_files(dataset.dataset)
    return f"{type(dataset).__module__}.{type(dataset).__name__}" in (
        "robfast.data.vision.Pictures",
        "torchvision.datasets.folder.ImageFolder",
        "torchvision.datasets.imagenet.ImageNet",
    )


def folders_in_sorted_order(dataset: Any) -> list[str]:
    """An `ImageFolder`'s classes, if its labels are no more than their places. Otherwise none."""
    if type(dataset) is Subset:
        return folders_in_sorted_order(dataset.dataset)
    kind = f"{type(dataset).__module__}.{type(dataset).__name__}"
    if kind != "torchvision.datasets.folder.ImageFolder" or dataset.target_transform:
        return []
    folders = dict(enumerate(dataset.classes))
    is_as_read = all(folders.get(label) in Path(path).parts for path, label in dataset.samples)
    return list(dataset.classes) if is_as_read else []


def usable_workers(dataset: object, samples: int) -> int:
    """0 unless processes can be forked: spawning reruns the script and pickles the data set."""
    if sys.platform != "linux" or current_process().daemon or not reads_files(dataset):
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(cores, samples // FILES_PER_WORKER, MOST_WORKERS)


class Decoding(Dataset[T | RobfastError], Generic[T]):
    """Our errors travel as values: a loader would put its traceback in their message."""

    def __init__(self, decode: Callable[[int], T]) -> None:
        self.decode = decode

    def __getitem__(self, index: int) -> T | RobfastError:
        try:
            return self.decode(index)
        except RobfastError as error:
            return error


def in_workers(
    decode: Callable[[int], T], ids: Sequence[int], workers: int
) -> Iterator[tuple[int, T]]:
    loader: DataLoader[Any] = DataLoader(
        Decoding(decode),
        FILES_PER_BATCH,
        sampler=ids,
        num_workers=workers,
        collate_fn=list,
        multiprocessing_context="fork",
        generator=torch.Generator(torch.get_default_device()),  # to leave the global one alone
    )
    for index, sample in zip(ids, chain.from_iterable(loader), strict=True):
        if isinstance(sample, RobfastError):
            raise sample
        yield index, sample


def in_a_thread(decode: Callable[[int], T], ids: Iterable[int]) -> Iterator[tuple[int, T]]:
    waiting = iter(ids)
    ahead: deque[tuple[int, Future[T]]] = deque()
    with ThreadPoolExecutor(1) as pool:
        while True:
            more = islice(waiting, DECODED_AHEAD - len(ahead))
            ahead.extend((index, pool.submit(decode, index)) for index in more)
            if not ahead:
                return
            index, future = ahead.popleft()
            yield index, future.result()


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


def batches_of(loader: DataLoader[Any], has_classes: bool) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in loader:
        images, labels = as_pair(batch)
        has_rows = labels.shape[:1] == images.shape[:1] and images.ndim != 3
        if loader.batch_sampler is None and not has_rows:  # it gives single samples
            images, labels = images[None], labels[None]
        yield (
            images.cpu().contiguous(),
            (check_labels if has_classes else check_annotations)(labels, len(images)),
        )


def check_room(shape: list[int], element_bytes: int) -> None:
    check_size(shape)
    size = torch.Size(shape).numel() * element_bytes
    check_limit(size, UNPACKED_BYTES, "bytes from a DataLoader", "pass its Dataset, to stream it")


def read_whole(loader: DataLoader[Any], has_classes: bool = True) -> tuple[Tensor, Tensor]:
    """Images and labels. The images are mapped from a temporary file, so need not fit in memory."""
    try:
        check_limit(length := len(loader), SAMPLES, "batches", "evaluate them in parts")
    except TypeError:  # an iterable data set need not know its length
        length = 0
    with generators_kept(CPU, "torch"), NamedTemporaryFile(prefix="robfast-") as file:
        if not (trial := list(islice(batches_of(loader, has_classes), COMPARED_BATCHES))):
            raise InputError("the DataLoader is empty")
        first = trial[0][0]
        labels: list[Tensor] = []
        count = 0
        check_room([max(length - 1, 1) * len(first), *first.shape[1:]], first.itemsize)
        for number, (images, batch_labels) in enumerate(batches_of(loader, has_classes)):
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

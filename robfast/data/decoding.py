"""Decodes a data set's samples, with `DataLoader`'s workers where that is known to be safe."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from multiprocessing import current_process
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, Subset

from robfast.core.errors import RobfastError

T = TypeVar("T")

DECODED_AHEAD = 32
FILES_PER_WORKER, MOST_WORKERS = 256, 16  # fewer files would not repay a process
FILES_PER_BATCH = 8


def reads_files(dataset: object) -> bool:
    """Each sample from a file of its own. Other data sets may share a handle, or hold state."""
    if type(dataset) is Subset:
        return reads_files(dataset.dataset)
    return f"{type(dataset).__module__}.{type(dataset).__name__}" in (
        "robfast.data.vision.Pictures",
        "torchvision.datasets.folder.ImageFolder",
        "torchvision.datasets.imagenet.ImageNet",
    )


def usable_workers(dataset: object, samples: int) -> int:
    """Only where processes can be forked, so that neither the script nor the data set matters."""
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
    waiting, ahead = iter(ids), deque[tuple[int, Future[T]]]()
    with ThreadPoolExecutor(1) as pool:
        while True:
            more = islice(waiting, DECODED_AHEAD - len(ahead))
            ahead.extend((index, pool.submit(decode, index)) for index in more)
            if not ahead:
                return
            index, future = ahead.popleft()
            yield index, future.result()

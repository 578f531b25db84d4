"""Samples by index, from memory or from a data set that decodes them on demand."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from robfast.core.errors import InputError
from robfast.core.limits import check_size
from robfast.core.threat import UNIT, Bounds
from robfast.core.workers import Workers
from robfast.data.checks import CHUNK, as_pixels, as_tensor, check_labels, check_pixels

DECODED_AHEAD = 32


def digest_of(image: Tensor) -> bytes:
    return sha256(image.cpu().contiguous().numpy().data).digest()


class Source(ABC):
    labels: Tensor
    shape: torch.Size  # of one float32 image
    bounds: Bounds
    rounding: float  # the furthest that a pixel moved on its way to float32 and into the bounds
    device = torch.device("cpu")

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]: ...

    @abstractmethod
    def image_digests(self) -> Iterable[bytes]: ...

    def read(self, ids: Iterable[int]) -> Tensor:
        return torch.stack([image for _, image in self.stream(ids)])

    def batches(self, ids: Iterable[int], size: int) -> Iterator[tuple[list[int], Tensor]]:
        samples = self.stream(ids)
        while batch := list(islice(samples, size)):
            yield [index for index, _ in batch], torch.stack([image for _, image in batch])

    def checksum(self) -> int:
        """Quick, and changes if the caller writes to images that are shared with us."""
        return 0

    def digest(self) -> str:
        """Of the pixels and labels, whatever they were read from."""
        labels = self.labels.numpy().astype("<i8").tobytes()
        return sha256(b"".join(self.image_digests()) + labels).hexdigest()


class TensorSource(Source):
    """Converts images as they are read, so that it takes no memory of its own."""

    def __init__(self, images: Any, labels: Any, bounds: Bounds = UNIT) -> None:
        self.images, self.bounds = as_tensor("images", images), bounds
        self.rounding = check_pixels(self.images, bounds)
        self.labels = check_labels(labels, len(self.images))
        self.shape, self.device = self.images.shape[1:], self.images.device

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        if self.images.dtype == torch.float32 and not self.rounding:
            return ((index, self.images[index]) for index in ids)
        return ((index, as_pixels(self.images[index], self.bounds)) for index in ids)

    def image_digests(self) -> Iterable[bytes]:
        return (digest_of(image) for _, image in self.stream(range(len(self))))

    def checksum(self) -> int:
        total = 0
        for part in torch.split(self.images, max(CHUNK // self.shape.numel(), 1)):
            total = crc32(part.cpu().contiguous().view(torch.uint8).numpy().data, total)
        return total


class Decoded(NamedTuple):
    image: Tensor
    label: int
    digest: bytes
    rounding: float


class DatasetSource(Source):
    """Reads every sample once at the start, to check it and to learn its label and digest.

    One thread decodes by default, since a data set may not be safe to share between several.
    """

    def __init__(
        self, dataset: Any, workers: Workers, bounds: Bounds = UNIT, threads: int = 1
    ) -> None:
        self.dataset, self.bounds, self.threads = dataset, bounds, threads
        check_size([len(dataset)])
        if len(dataset) == 0:
            raise InputError("the data set is empty")
        self.refuse_randomness()
        self.shape = self.decode(0).image.shape
        mine = self.decoded(workers.share(range(len(dataset))))
        shares = workers.gather(lambda: [(i, s.label, s.digest, s.rounding) for i, s in mine])
        _, labels, self.digests, roundings = zip(
            *sorted(row for share in shares for row in share), strict=True
        )
        self.labels, self.rounding = torch.tensor(labels), max(roundings)

    def decode(self, index: int) -> Decoded:
        item = self.dataset[index]
        if not (isinstance(item, tuple | list) and len(item) >= 2):
            raise InputError(
                f"the data set must give (image, label) pairs, not {type(item).__name__}"
            )
        given, label = as_tensor("each image", item[0]), as_tensor("each label", item[1])
        rounding, image = (
            check_pixels(given[None], self.bounds),
            as_pixels(given, self.bounds).cpu(),
        )
        return Decoded(image, int(check_labels(label[None], 1)), digest_of(image), rounding)

    def refuse_randomness(self) -> None:
        with torch.random.fork_rng([]):
            before = torch.get_rng_state()
            first = range(min(len(self.dataset), 3))
            readings = {tuple(self.decode(i).digest for i in first) for _ in range(5)}
            if len(readings) > 1 or not torch.equal(before, torch.get_rng_state()):
                raise InputError("the data set has a random transform; use its test transform")

    def decoded(self, ids: Iterable[int]) -> Iterator[tuple[int, Decoded]]:
        waiting = iter(ids)
        ahead: deque[tuple[int, Future[Decoded]]] = deque()
        with ThreadPoolExecutor(self.threads) as pool:
            while True:
                more = islice(waiting, DECODED_AHEAD - len(ahead))
                ahead.extend((index, pool.submit(self.decode, index)) for index in more)
                if not ahead:
                    return
                index, future = ahead.popleft()
                if (shape := future.result().image.shape) != self.shape:
                    raise InputError(
                        f"image {index} has shape {tuple(shape)} and image 0 has "
                        f"{tuple(self.shape)}; resize and crop them to one size"
                    )
                yield index, future.result()

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        for index, (image, _, digest, _) in self.decoded(ids):
            if digest != self.digests[index]:
                raise InputError(
                    f"image {index} changed between two readings; is a transform random?"
                )
            yield index, image

    def image_digests(self) -> Iterable[bytes]:
        return list(self.digests)


def unchanged(source: Source, checksum: int) -> Source:
    if source.checksum() != checksum:
        raise InputError("the images were written to after their evaluation; give it a copy")
    return source


def as_source(images: Any, labels: Any, workers: Workers, bounds: Bounds = UNIT) -> Source:
    if isinstance(images, Source):
        return images
    if isinstance(images, Iterator) or isinstance(
        getattr(images, "dataset", images), IterableDataset
    ):
        raise InputError(
            "samples are read by index, more than once: pass a Dataset, not an iterator"
        )
    if isinstance(images, DataLoader):
        loader, images = images, images.dataset
        if len(loader.sampler) != len(images):  # type: ignore[arg-type]
            raise InputError("the DataLoader samples a part of its data set; pass a Subset instead")
    if labels is not None:
        return TensorSource(images, labels, bounds)
    if hasattr(images, "shape") or not (
        hasattr(images, "__getitem__") and hasattr(images, "__len__")
    ):
        raise InputError("give labels with the images, or a Dataset of (image, label) pairs")
    return DatasetSource(images, workers, bounds)

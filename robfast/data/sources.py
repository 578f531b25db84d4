"""Samples by index, from memory or from a data set that decodes them on demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import chain, islice
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from robfast.core.errors import InputError
from robfast.core.limits import check_size
from robfast.core.randomness import drawn_by, generators_kept
from robfast.core.threat import UNIT, Bounds
from robfast.core.workers import Workers
from robfast.data.checks import (
    CHUNK,
    as_pair,
    as_pixels,
    as_tensor,
    check_annotations,
    check_labels,
    check_pixels,
    has_picture,
)
from robfast.data.loaders import (
    folders_in_sorted_order,
    in_a_thread,
    in_workers,
    is_plain,
    read_whole,
    reads_files,
    unshuffled,
    usable_workers,
)
from robfast.data.vision import ClassFolders, Pictures

KEPT_BYTES = 2**30  # of decoded pictures: 7,000 of ImageNet's


def bytes_of(values: Tensor) -> memoryview:
    """In row order. A tensor counts as contiguous whatever the strides of its axes of length 1, so
    they are made anew."""
    row = values.cpu().resolve_neg().contiguous().as_strided([values.numel()], [1])
    return row.view(torch.uint8).numpy().data


def digest_of(image: Tensor) -> bytes:
    return sha256(bytes_of(image)).digest()


class Source(ABC):
    shape: torch.Size  # of one float32 image
    bounds: Bounds
    device = torch.device("cpu")
    class_folders: ClassFolders | None = None
    class_names: tuple[str, ...] | None = None  # of the classes in its label maps
    annotations: Tensor | None = None  # labels that are not classes; `labels` are then all 0
    has_pictures = False  # which are decoded with their channels first
    channels_last = False  # the model takes them so. A source gives them first; see layouts.py
    is_layout_assumed = False

    @property
    def model_shape(self) -> torch.Size:
        """Of one image, as the model takes it."""
        return self.shape[1:] + self.shape[:1] if self.channels_last else self.shape

    @property
    def per_channel_shape(self) -> tuple[int, ...]:
        """Of one value for each channel, as the caller would give it."""
        ones = (1,) * (len(self.shape) - 1)
        return (*ones, self.shape[0]) if self.channels_last else (self.shape[0], *ones)

    @property
    @abstractmethod
    def labels(self) -> Tensor: ...

    @property
    @abstractmethod
    def rounding(self) -> float:
        """The furthest that a pixel moved on its way to float32 and into the bounds."""

    def facts(self) -> dict[str, Any]:
        """What a result may need to warn of."""
        return {}

    @property
    def kept_logits(self) -> tuple[int, ...]:
        """Those that the model is restricted to, if it is."""
        return self.class_folders.kept_logits if self.class_folders else ()

    def check_class_count(self, classes: int) -> None:  # noqa: B027
        """Refuses a model that the labels may not have been numbered for."""

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]: ...

    @abstractmethod
    def image_digests(self) -> Iterable[bytes]: ...

    def read(self, ids: Iterable[int]) -> Tensor:
        return torch.stack([image for _, image in self.stream(ids)])

    def whole(self) -> Tensor:
        return self.read(range(len(self)))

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
        if self.annotations is not None:
            labels = b"".join(digest_of(row.double()) for row in self.annotations.unsqueeze(1))
        labels += np.array(self.kept_logits, "<i8").tobytes()
        return sha256(b"".join(self.image_digests()) + labels).hexdigest()


class TensorSource(Source):
    """Converts images as they are read, so that it takes no memory of its own."""

    def __init__(
        self, images: Any, labels: Any, bounds: Bounds = UNIT, has_classes: bool = True
    ) -> None:
        self.images, self.bounds = as_tensor("images", images), bounds
        self._rounding = check_pixels(self.images, bounds)
        if not has_classes:
            self.annotations = check_annotations(labels, len(self.images))
            labels = torch.zeros(len(self.images), device="cpu")
        self._labels = check_labels(labels, len(self.images))
        self.shape, self.device = self.images.shape[1:], self.images.device

    @property
    def labels(self) -> Tensor:
        return self._labels

    @property
    def rounding(self) -> float:
        return self._rounding

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        if self.images.dtype == torch.float32 and not self.rounding:
            return ((index, self.images[index]) for index in ids)
        return ((index, as_pixels(self.images[index], self.bounds)) for index in ids)

    def whole(self) -> Tensor:
        return as_pixels(self.images, self.bounds)

    def image_digests(self) -> Iterable[bytes]:
        return (digest_of(image) for _, image in self.stream(range(len(self))))

    def checksum(self) -> int:
        total = 0
        for part in torch.split(self.images, max(CHUNK // self.shape.numel(), 1)):
            total = crc32(bytes_of(part), total)
        return total


def compact(label: Tensor) -> NDArray[Any]:
    """A map of classes in 64 bits would take more memory than its image."""
    is_small = not label.is_floating_point() and torch.equal(label.short().to(label), label)
    return (label.short() if is_small and label.element_size() > 2 else label).cpu().numpy()


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8 | np.float32]  # in 8 bits where that loses nothing
    label: Any  # a class number, or else an array
    digest: bytes
    rounding: float

    @property
    def image(self) -> Tensor:
        pixels = torch.from_numpy(self.pixels)
        return pixels if pixels.is_floating_point() else pixels.float().div_(255)


class Index(NamedTuple):
    labels: Tensor
    digests: list[bytes]
    rounding: float


class DatasetSource(Source):
    """Reads every sample once before the job, to check it and to learn its label and digest. That
    waits until they are needed, so that a job past a limit is refused first. It keeps the pictures
    that it had to decode, as far as there is room."""

    has_classes = True

    def __init__(
        self, dataset: Any, workers: Workers, bounds: Bounds = UNIT, has_classes: bool = True
    ) -> None:
        self.dataset, self.workers, self.bounds = dataset, workers, bounds
        self.has_classes = has_classes
        self.kept: dict[int, Decoded] = {}
        self.room = KEPT_BYTES // workers.count if reads_files(dataset) else 0
        check_size([len(dataset)])
        if len(dataset) == 0:
            raise InputError("the data set is empty")
        self.refuse_randomness()
        self.shape = self.decode(0).image.shape
        self.has_pictures = isinstance(dataset, Pictures) or has_picture(dataset[0])

    def __len__(self) -> int:
        return len(self.dataset)

    def check_class_count(self, classes: int) -> None:
        folders = folders_in_sorted_order(self.dataset)
        are_numbers = folders == [str(number) for number in range(len(folders))]
        if self.has_classes and not are_numbers and len(folders) < classes:
            raise InputError(
                f"the ImageFolder has {len(folders)} class folders and the model {classes} logits, "
                "so a missing folder may have shifted its labels; give it a target_transform from "
                "its labels to the model's classes (`int`, if they are the same)"
            )

    @cached_property
    def index(self) -> Index:
        workers = self.workers
        mine = self.decoded(workers.share(range(len(self))))
        shares = workers.gather(lambda: [(i, s.label, s.digest, s.rounding) for i, s in mine])
        _, labels, digests, roundings = zip(*sorted(chain(*shares)), strict=True)
        self.workers = Workers()  # a process group cannot be pickled
        if len({np.shape(label) for label in labels}) > 1:
            raise InputError("the labels differ in shape; resize and crop them to one size")
        return Index(torch.from_numpy(np.array(labels)), list(digests), max(roundings))

    @property
    def labels(self) -> Tensor:
        return self.index.labels if self.has_classes else self.no_classes

    @cached_property
    def no_classes(self) -> Tensor:
        return torch.zeros(len(self), dtype=torch.long, device="cpu")

    @property
    def annotations(self) -> Tensor | None:  # type: ignore[override]
        return None if self.has_classes else self.index.labels

    @property
    def rounding(self) -> float:
        return self.index.rounding

    def decode(self, index: int) -> Decoded:
        if index in self.kept:
            return self.kept[index]
        given, label = as_pair(self.dataset[index])
        rounding = check_pixels(given[None], self.bounds)
        image = as_pixels(given, self.bounds).cpu()
        kept = int(check_labels(label[None], 1)) if self.has_classes else compact(label)
        facts = kept, digest_of(image), rounding
        if self.room > 0:
            small = Decoded(image.mul(255).round_().byte().numpy(), *facts)
            if torch.equal(small.image, image):
                return small
        return Decoded(image.numpy(), *facts)

    def refuse_randomness(self) -> None:
        first, readings = range(min(len(self.dataset), 3)), set[tuple[bytes, ...]]()

        def read() -> None:
            readings.update(tuple(self.decode(i).digest for i in first) for _ in range(5))

        with generators_kept() as drawn:
            drawn |= drawn_by(read)
            if len(readings) > 1 or "torch" in drawn:
                raise InputError("the data set has a random transform; use its test transform")

    def decoded(self, ids: Iterable[int]) -> Iterator[tuple[int, Decoded]]:
        samples = in_a_thread(self.decode, ids)
        if len(self.kept) == len(self):
            samples = ((index, self.kept[index]) for index in ids)
        elif isinstance(ids, Sequence):
            unread = sum(index not in self.kept for index in ids)
            if (workers := usable_workers(self.dataset, unread)) > 1:
                samples = in_workers(self.decode, ids, workers)
        for index, sample in samples:
            if sample.pixels.shape != self.shape:
                raise InputError(
                    f"image {index} has shape {sample.pixels.shape} and image 0 has "
                    f"{tuple(self.shape)}; resize and crop them to one size"
                )
            if index not in self.kept and sample.pixels.nbytes <= self.room:
                self.kept[index], self.room = sample, self.room - sample.pixels.nbytes
            yield index, sample

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        for index, sample in self.decoded(ids):
            if "index" in vars(self) and sample.digest != self.index.digests[index]:
                raise InputError(
                    f"image {index} changed between two readings; is a transform random?"
                )
            yield index, sample.image

    def image_digests(self) -> Iterable[bytes]:
        return self.index.digests


def unchanged(source: Source, checksum: int) -> Source:
    if source.checksum() != checksum:
        raise InputError("the images were written to after their evaluation; give it a copy")
    return source


def is_pairs(images: Any, labels: Any) -> bool:
    is_indexed = hasattr(images, "__getitem__") and not isinstance(images, Tensor | np.ndarray)
    return labels is None and is_indexed and isinstance(images[0], tuple | Mapping)


def as_source(
    images: Any, labels: Any, workers: Workers, bounds: Bounds = UNIT, has_classes: bool = True
) -> Source:
    if isinstance(images, Source):
        return images
    if isinstance(images, Iterator | IterableDataset):
        raise InputError(
            "samples are read more than once: pass a Dataset or a DataLoader, not an iterator"
        )
    if not (has_classes or isinstance(images, Dataset | DataLoader) or is_pairs(images, labels)):
        return TensorSource(images, labels, bounds, has_classes)
    is_array = isinstance(images, Tensor | np.ndarray)
    is_radius = isinstance(labels, str) or (isinstance(labels, float) and 0 < labels < 1)
    if (is_radius and not is_array) or (
        labels is not None and isinstance(images, Dataset | DataLoader)
    ):
        raise InputError(
            "a data set has its own labels, so leave them out; give the radius as eps="
        )
    if isinstance(images, DataLoader):
        if is_plain(loader := unshuffled(images)):
            return DatasetSource(loader.dataset, workers, bounds, has_classes)
        source = TensorSource(*read_whole(loader, has_classes), bounds, has_classes)
        if workers.count > 1 and len(set(workers.gather(source.checksum))) > 1:
            raise InputError("each worker needs all the samples; leave out the DistributedSampler")
        return source
    if labels is not None:
        return TensorSource(images, labels, bounds)
    if is_array or not (hasattr(images, "__getitem__") and hasattr(images, "__len__")):
        raise InputError(
            "there are no labels",
            "give labels with the images",
            in_python="a Dataset of (image, label) pairs",
        )
    return DatasetSource(images, workers, bounds, has_classes)

"""CIFAR-10-C, CIFAR-100-C, ImageNet-C and ImageNet-3DCC, as their authors lay them out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.core.errors import InputError, dataset_missing
from robfast.core.settings import check_whole, choose
from robfast.core.workers import Workers
from robfast.data import vision
from robfast.data.checks import as_pixels
from robfast.data.sources import DatasetSource, Source, TensorSource

T = TypeVar("T")

SEVERITIES = range(1, 6)
CIFAR_IMAGES = 10_000  # of each severity, one severity after another in a kind's file
IMAGENET_IMAGES = 5_000  # on RobustBench's list

# The kinds, with the error by which mCE divides each: AlexNet's mean on RobustBench's images.
KINDS = {
    "gaussian_noise": 0.8816,
    "shot_noise": 0.88832,
    "impulse_noise": 0.91724,
    "defocus_blur": 0.82204,
    "glass_blur": 0.8308,
    "motion_blur": 0.78724,
    "zoom_blur": 0.79572,
    "snow": 0.868,
    "frost": 0.83148,
    "fog": 0.82364,
    "brightness": 0.55848,
    "contrast": 0.85432,
    "elastic_transform": 0.64804,
    "pixelate": 0.71856,
    "jpeg_compression": 0.6068,
}
KINDS_3D = {
    "near_focus": 0.61068,
    "far_focus": 0.65152,
    "bit_error": 0.68336,
    "color_quant": 0.5962,
    "flash": 0.80124,
    "fog_3d": 0.77356,
    "h265_abr": 0.5674,
    "h265_crf": 0.5252,
    "iso_noise": 0.93152,
    "low_light": 0.82248,
    "xy_motion_blur": 0.82484,
    "z_motion_blur": 0.79588,
}


# The authors' kinds for validation, which no published mean includes.
EXTRA_KINDS = "speckle_noise", "gaussian_blur", "spatter", "saturate"
ALEXNET_ERRORS = KINDS | KINDS_3D


class Choice(NamedTuple):
    """Some of a set's kinds and severities, as they were given. None is all."""

    kinds: Iterable[str] | str | None = None
    severities: Iterable[int] | int | str | None = None


EVERYTHING = Choice()


def plain(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip()).casefold()


def chosen(what: str, given: object, available: Sequence[T]) -> tuple[T, ...]:
    """In the set's own order, so that one choice is one job however it was written."""
    if isinstance(given, str):
        given = re.split(r"[,;]", given)
    parts = given if isinstance(given, Iterable) else [given]
    names = {plain(part.item() if isinstance(part, Tensor) else part) for part in parts} - {""}
    unknown = names - set(map(plain, available))
    if unknown or not names:
        cause = f"this set has no {what} {min(unknown)!r}" if unknown else f"no {what} is chosen"
        raise InputError(f"{cause}; choose among {', '.join(map(str, available))}")
    return tuple(option for option in available if plain(option) in names)


class Suite(NamedTuple):
    name: str  # which is its folder's too
    kinds: tuple[str, ...]
    severities: tuple[int, ...] = tuple(SEVERITIES)
    origin: str = ""
    has_mce: bool = False
    extra_kinds: tuple[str, ...] = ()
    is_own: bool = False

    @property
    def parts(self) -> list[tuple[str, int]]:
        """Each kind with each severity."""
        return list(product(self.kinds, self.severities))

    @property
    def is_published(self) -> bool:
        """Whether it is a standard set, whole."""
        return self in SUITES_BY_NAME.values()

    def narrowed(self, choice: Choice) -> "Suite":
        suite = self
        if choice.kinds is not None:
            kinds = chosen("kind", choice.kinds, self.kinds + self.extra_kinds)
            suite = suite._replace(kinds=kinds)
        if choice.severities is not None:
            severities = chosen("severity", choice.severities, self.severities)
            suite = suite._replace(severities=severities)
        return suite

    @property
    def scope(self) -> str:
        """Its kinds and severities in words, unless they are those of a standard set."""
        if self.is_published:
            return ""
        whole = None if self.is_own else SUITES_BY_NAME[self.name]
        kinds = "each kind" if whole and self.kinds == whole.kinds else ", ".join(self.kinds)
        return f"{kinds} at severity {', '.join(map(str, self.severities))}"


def common_corruptions(name: str, record: int, has_mce: bool = False) -> Suite:
    origin = f"https://zenodo.org/records/{record}"
    return Suite(name, tuple(KINDS), origin=origin, has_mce=has_mce, extra_kinds=EXTRA_KINDS)


SUITES = {
    "cifar10": common_corruptions("CIFAR-10-C", 2535967),
    "cifar100": common_corruptions("CIFAR-100-C", 3555552),
    "imagenet": common_corruptions("ImageNet-C", 2235448, has_mce=True),
}
SUITE_3D = Suite(
    "ImageNet-3DCC",
    tuple(KINDS_3D),
    origin="https://github.com/EPFL-VILAB/3DCommonCorruptions",
    has_mce=True,
)
SUITES_BY_NAME = {suite.name: suite for suite in (*SUITES.values(), SUITE_3D)}


class MappedSource(TensorSource):
    def batches(self, ids: Iterable[int], size: int) -> Iterator[tuple[list[int], Tensor]]:
        """A batch at a time: converting 750,000 images one by one takes most of a minute."""
        remaining = iter(ids)
        while rows := list(islice(remaining, size)):
            yield rows, as_pixels(self.images[rows], self.bounds)


class Corrupted(ABC):
    """The same first n images under each kind and severity. Making one checks all its files."""

    labels: Tensor

    def __init__(self, suite: Suite, folder: Path) -> None:
        self.suite = suite
        self.folder = folder
        self.digests: dict[tuple[str, int], str] = {}

    def for_model(self, logit_widths: Callable[[Source], Collection[int]]) -> "Corrupted":
        """With its labels numbered for a model, if they depend on how many logits that has."""
        return self

    @abstractmethod
    def source(self, kind: str, severity: int) -> Source: ...

    @abstractmethod
    def stored_bytes(self, kind: str, severity: int) -> Iterator[bytes]: ...

    def digest(self, kind: str, severity: int) -> str:
        """Of the images as they are stored, and of the labels."""
        if (kind, severity) not in self.digests:
            digest = sha256(self.labels.numpy().astype("<i8").tobytes())
            for content in self.stored_bytes(kind, severity):
                digest.update(content)
            self.digests[kind, severity] = digest.hexdigest()
        return self.digests[kind, severity]

    def refusal(self, path: Path, fault: str) -> InputError:
        return dataset_missing(
            f"{path} {fault}",
            f"unpack {self.suite.name} from {self.suite.origin} into {self.folder}",
        )


def folder_of(suite: Suite, data_dir: Path) -> Path:
    is_itself = data_dir.name == suite.name and not (data_dir / suite.name).is_dir()
    return data_dir if is_itself else data_dir / suite.name


class CorruptedCifar(Corrupted):
    def __init__(self, suite: Suite, data_dir: Path, n: int) -> None:
        super().__init__(suite, folder_of(suite, data_dir))
        self.labels = torch.from_numpy(self.mapped("labels")[:n].astype(np.int64))
        for kind in suite.kinds:
            self.mapped(kind)

    def mapped(self, name: str) -> NDArray[Any]:
        if not (path := self.folder / f"{name}.npy").is_file():
            raise self.refusal(path, "is missing")
        try:  # copy-on-write, since torch takes no read-only array
            array: NDArray[Any] = np.lib.format.open_memmap(path, "c")
        except ValueError:
            raise self.refusal(path, "is cut short or damaged") from None
        if name == "labels":
            fits = array.ndim == 1 and len(array) >= CIFAR_IMAGES and array.dtype.kind in "iu"
        else:
            sides = array.shape[:1], array.shape[3:]
            fits = sides == ((len(SEVERITIES) * CIFAR_IMAGES,), (3,)) and array.dtype == np.uint8
        if not fits:
            raise self.refusal(
                path, f"has {array.dtype} of shape {array.shape}, unlike the original"
            )
        return array

    def images(self, kind: str, severity: int) -> NDArray[Any]:
        return self.mapped(kind)[(severity - 1) * CIFAR_IMAGES :][: len(self.labels)]

    def stored_bytes(self, kind: str, severity: int) -> Iterator[bytes]:
        yield self.images(kind, severity).tobytes()

    def source(self, kind: str, severity: int) -> Source:
        images = torch.from_numpy(self.images(kind, severity))
        return MappedSource(images.permute(0, 3, 1, 2), self.labels)


class CorruptedImageNet(Corrupted):
    def __init__(self, suite: Suite, data_dir: Path, n: int) -> None:
        super().__init__(suite, folder_of(suite, data_dir))
        self.names = vision.robustbench_file("imagenet_test_image_ids.txt").split()[:n]
        classes = vision.imagenet_classes()
        labels = [classes[name.partition("/")[0]] for name in self.names]
        self.labels = torch.tensor(labels, device="cpu")
        for kind, severity in suite.parts:
            for path in self.paths(kind, severity):
                if not (path.is_file() and path.stat().st_size):
                    raise self.refusal(path, "is missing or empty")

    def paths(self, kind: str, severity: int) -> list[Path]:
        folder = self.folder / kind / str(severity)
        return [folder / name for name in self.names]

    def stored_bytes(self, kind: str, severity: int) -> Iterator[bytes]:
        return map(Path.read_bytes, self.paths(kind, severity))

    def source(self, kind: str, severity: int) -> Source:
        files = list(zip(self.paths(kind, severity), self.labels.tolist(), strict=True))
        # RobustBench scales these alike for every model, whatever its own preprocessing.
        transform = vision.PREPROCESSINGS["Res224"].transform(grey=False)
        source = DatasetSource(vision.Pictures(files, transform), Workers())
        source.room = 0  # each picture is used once
        return source


def open_corrupted(
    dataset: str, data_dir: Path, n: int | None, three_d: bool, choice: Choice = EVERYTHING
) -> Corrupted:
    suite = choose("dataset", dataset, SUITES)
    if suite is SUITES["imagenet"]:
        n = check_whole("n", IMAGENET_IMAGES if n is None else n, 1, IMAGENET_IMAGES)
        return CorruptedImageNet((SUITE_3D if three_d else suite).narrowed(choice), data_dir, n)
    if three_d:
        raise InputError(f"{dataset} has no 3D corruptions; they are for imagenet alone")
    n = check_whole("n", CIFAR_IMAGES if n is None else n, 1, CIFAR_IMAGES)
    return CorruptedCifar(suite.narrowed(choice), data_dir, n)

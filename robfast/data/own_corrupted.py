"""A corrupted set of the user's own, laid out as CIFAR-10-C or as ImageNet-C."""

from collections.abc import Callable, Collection, Iterator
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from robfast.core.errors import InputError, first_line
from robfast.core.settings import check_whole
from robfast.core.workers import Workers
from robfast.data import class_folders, vision
from robfast.data.corrupted import SEVERITIES, Choice, Corrupted, MappedSource, Suite
from robfast.data.sources import DatasetSource, Source

LABELS = "labels.npy"


def visible(folder: Path, pattern: str) -> list[Path]:
    return [path for path in sorted(folder.glob(pattern)) if not vision.is_hidden(Path(path.name))]


def own_suite(folder: Path, kinds: list[str], severities: list[int], choice: Choice) -> Suite:
    if not (kinds and severities):
        raise InputError(
            f"{folder} is no corrupted set; it needs {LABELS} and KIND.npy for each kind, or "
            "pictures in KIND/SEVERITY/CLASS/"
        )
    whole = Suite(folder.resolve().name, tuple(kinds), tuple(severities), is_own=True)
    return whole.narrowed(choice)


def mapped(path: Path) -> NDArray[Any]:
    try:  # copy-on-write, since torch takes no read-only array
        array: NDArray[Any] = np.lib.format.open_memmap(path, "c")
    except (ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read as an array: {first_line(error)}") from None
    return array


def labels_of_one_severity(path: Path, images: int) -> NDArray[Any]:
    """The file has them once, or five times over as CIFAR-10-C does."""
    labels = mapped(path)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels):
        raise InputError(f"{path} must hold a row of whole class numbers")
    if images > len(labels) and images % len(labels) == 0:
        return labels
    once = labels[: len(labels) // len(SEVERITIES)]
    if images == len(labels) and np.array_equal(labels, np.tile(once, len(SEVERITIES))):
        return once
    raise InputError(
        f"each kind has {images} images and {path} {len(labels)} labels, which does not show the "
        "severities; store the same images at each, one severity after another, and the labels "
        "of one severity"
    )


class OwnArrays(Corrupted):
    def __init__(self, folder: Path, n: int | None, choice: Choice) -> None:
        files = [path for path in visible(folder, "*.npy") if path.name != LABELS]
        kinds = [path.stem for path in files]
        first = own_suite(folder, kinds, [1], choice._replace(severities=None)).kinds[0]
        shape = mapped(folder / f"{first}.npy").shape
        labels = labels_of_one_severity(folder / LABELS, shape[0] if shape else 0)
        self.count = len(labels)
        severities = list(range(1, shape[0] // self.count + 1))
        super().__init__(own_suite(folder, kinds, severities, choice), folder)
        n = check_whole("n", self.count if n is None else n, 1, self.count)
        self.labels = torch.from_numpy(labels[:n].astype(np.int64))
        has_channels_last = len(shape) == 3 or (len(shape) == 4 and shape[3] in (1, 3))
        for kind in self.suite.kinds:
            array = mapped(folder / f"{kind}.npy")
            if not (has_channels_last and array.shape == shape and array.dtype == np.uint8):
                raise InputError(
                    f"{folder / kind}.npy has {array.dtype} of shape {array.shape}; every kind "
                    "needs uint8 of one shape, (images, height, width, 1 or 3 channels)"
                )

    def images(self, kind: str, severity: int) -> NDArray[Any]:
        start = (severity - 1) * self.count
        return mapped(self.folder / f"{kind}.npy")[start : start + len(self.labels)]

    def stored_bytes(self, kind: str, severity: int) -> Iterator[bytes]:
        yield self.images(kind, severity).tobytes()

    def source(self, kind: str, severity: int) -> Source:
        images = torch.from_numpy(self.images(kind, severity))
        with_channels = images if images.ndim == 4 else images[..., None]
        return MappedSource(with_channels.permute(0, 3, 1, 2), self.labels)


class OwnPictures(Corrupted):
    """They are not resized, which would weaken their corruption."""

    def __init__(
        self,
        folder: Path,
        n: int | None,
        choice: Choice,
        classes: tuple[str, ...] | None,
        logits: str | None,
    ) -> None:
        kinds = visible(folder, "*/")
        names = {path.name for kind in kinds for path in visible(kind, "*/")}
        severities = sorted(int(name) for name in names if name.isdecimal())
        suite = own_suite(folder, [kind.name for kind in kinds], severities, choice)
        super().__init__(suite, folder)
        self.pictures = {part: self.listed(*part) for part in suite.parts}
        first = self.pictures[suite.parts[0]]
        counts = {name: len(files) for name, files in first.items()}
        for (kind, severity), pictures in self.pictures.items():
            if {name: len(files) for name, files in pictures.items()} != counts:
                raise InputError(
                    f"{folder / kind / str(severity)} has other classes or numbers of pictures "
                    f"than {suite.parts[0][0]}/{suite.parts[0][1]}; give each the same images"
                )
        total = sum(counts.values())
        self.n = check_whole("n", total if n is None else n, 1, total)
        self.numberings = class_folders.numberings(first, classes, logits)
        self.number(next(iter(self.numberings)))

    def listed(self, kind: str, severity: int) -> dict[str, list[Path]]:
        path = self.folder / kind / str(severity)
        if not path.is_dir():
            raise InputError(
                f"{path} is missing",
                "give each kind the same severities",
                in_python="choose some with kinds and severities",
                on_command_line="choose some with --kinds and --severities",
            )
        pictures, _ = vision.list_pictures(path)
        return pictures

    def number(self, numbering: str) -> None:
        self.class_folders = self.numberings[numbering]
        labels = [label for _, label in self.files(*self.suite.parts[0])]
        self.labels = torch.tensor(labels, device="cpu")
        self.digests = {}

    def for_model(self, logit_widths: Callable[[Source], Collection[int]]) -> Corrupted:
        widths = logit_widths(self.source(*self.suite.parts[0]))
        fitted = copy(self)
        fitted.number(class_folders.fitting_numbering(self.numberings, widths))
        return fitted

    def files(self, kind: str, severity: int) -> list[tuple[Path, int]]:
        pictures = self.pictures[kind, severity]
        labels = self.class_folders.labels
        return [(file, labels[name]) for name in labels for file in pictures[name]][: self.n]

    def stored_bytes(self, kind: str, severity: int) -> Iterator[bytes]:
        yield np.array(self.class_folders.kept_logits, "<i8").tobytes()
        for file, _ in self.files(kind, severity):
            yield file.read_bytes()

    def source(self, kind: str, severity: int) -> Source:
        transform = vision.Sizing().transform(grey=False)
        source = DatasetSource(vision.Pictures(self.files(kind, severity), transform), Workers())
        source.class_folders = self.class_folders
        source.room = 0  # each picture is used once
        return source


def open_own(
    folder: Path,
    n: int | None,
    choice: Choice,
    classes: tuple[str, ...] | None = None,
    logits: str | None = None,
) -> Corrupted:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    if (folder / LABELS).is_file():
        if logits:
            raise InputError("--logits is for class folders; leave it out")
        return OwnArrays(folder, n, choice)
    return OwnPictures(folder, n, choice, classes, logits)

"""CIFAR, ImageNet and folders of pictures, through torchvision's readers."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import ExifTags, Image

from robfast.core.errors import InputError, dataset_missing, first_line, require_extra

CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


def torchvision() -> Any:
    return require_extra("torchvision", "data", "this data")


def with_even_margins(side: int, picture: Image.Image) -> Image.Image:
    width, height = (length - (length - side) % 2 for length in picture.size)
    return picture.crop((0, 0, width, height))


class Sizing(NamedTuple):
    """Scale the shorter side to `resize`, or both if `squash`; then take the central square."""

    resize: int | None = None
    crop: int | None = None
    interpolation: str = "bilinear"
    squash: bool = False
    floor_crop: bool = False  # an odd margin is halved downwards, where torchvision rounds to even

    def transform(self, grey: bool) -> Any:
        steps = torchvision().transforms
        size = [self.resize] * (2 if self.squash else 1)
        wanted = [grey and steps.Grayscale()]
        wanted += [self.resize and steps.Resize(size, steps.InterpolationMode(self.interpolation))]
        wanted += [self.crop and self.floor_crop and partial(with_even_margins, self.crop)]
        wanted += [self.crop and steps.CenterCrop(self.crop), steps.PILToTensor()]
        return steps.Compose([step for step in wanted if step])


INTERPOLATIONS = {name: name for name in ("bilinear", "bicubic", "lanczos", "nearest")}

# RobustBench's names
PREPROCESSINGS = {
    "Res256Crop224": Sizing(256, 224),
    "BicubicRes256Crop224": Sizing(256, 224, "bicubic"),
    "Crop288": Sizing(None, 288),
    "Res224": Sizing(224, squash=True),
}


class Pictures:
    """Image files and their labels. `read_label` gets a label and the size of its picture."""

    def __init__(
        self,
        files: Sequence[tuple[Path, Any]],
        transform: Callable[[Any], Any],
        read_label: Callable[[Any, tuple[int, int]], Any] | None = None,
    ) -> None:
        self.files, self.transform, self.read_label = files, transform, read_label
        # Those that a viewer would rotate or mirror. It is shared with a loader's workers.
        self.turned = torch.zeros(len(files), dtype=torch.bool, device="cpu")
        self.turned.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self.files[index]
        try:
            with Image.open(path) as picture:
                if picture.mode.startswith(("I", "F")):  # converting would clip it to 255
                    raise OSError("it has over 8 bits a pixel; store such images as an array")
                colours = picture.convert("RGB")
                if picture.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
                    self.turned[index] = True
                label = self.read_label(label, colours.size) if self.read_label else label
                return self.transform(colours), label
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as a picture: {first_line(error)}") from None


def cifar(name: str, folder: Path, **options: Any) -> Any:
    """The test set in its own order, which is RobustBench's."""
    reader = getattr(torchvision().datasets, name.upper())
    try:
        return reader(folder, train=False, **options)  # checks a file's MD5 before it unpickles it
    except (RuntimeError, OSError):
        raise dataset_missing(
            f"{name} is missing or damaged",
            f"unpack {reader.url} so that {folder / CIFAR_FOLDERS[name]} exists",
        ) from None


def robustbench_file(name: str) -> str:
    """Read without importing the package, which fails on a current setuptools."""
    spec = find_spec("robustbench")
    if spec is None or spec.origin is None:
        raise InputError(
            "ImageNet's image list and class numbers come from RobustBench: "
            "pip install --no-deps robustbench"
        )
    return (Path(spec.origin).parent / "helper_files" / name).read_text("utf-8")


def imagenet_classes() -> dict[str, int]:
    classes: dict[str, int] = json.loads(robustbench_file("imagenet_class_to_id_map.json"))
    return classes


def imagenet_files(folder: Path, n: int | None) -> list[tuple[Path, int]]:
    names = robustbench_file("imagenet_test_image_ids.txt").split()[:n]
    classes = imagenet_classes()
    files = [(folder / "val" / name, classes[name.partition("/")[0]]) for name in names]
    if missing := [path for path, _ in files if not path.is_file()]:
        raise dataset_missing(
            f"{len(missing)} of the {len(files)} ImageNet images are missing, as is {missing[0]}",
            f"put the validation set in {folder / 'val'}",
        )
    return files


MORE_FORMATS = ".gif", ".jfif", ".avif"  # torchvision would pass over these in silence


class ClassFolders(NamedTuple):
    labels: dict[str, int]
    are_named: bool  # False if the names are class numbers, WordNet ids or the model's own
    empty: list[str]  # those that have no picture
    kept_logits: tuple[int, ...] = ()  # if the model is restricted to these, which `labels` index


def is_hidden(path: Path) -> bool:
    """What notebooks, macOS and file servers leave among pictures."""
    return any(part.startswith((".", "__MACOSX", "@eaDir")) for part in path.parts)


def is_picture(name: str) -> bool:
    return name.lower().endswith((*torchvision().datasets.folder.IMG_EXTENSIONS, *MORE_FORMATS))


def all_pictures(folder: Path) -> list[Path]:
    """At any depth, in sorted order."""
    paths = (
        Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names
    )
    found = [p for p in paths if is_picture(p.name) and not is_hidden(p.relative_to(folder))]
    if not found:
        raise InputError(f"{folder} has no pictures")
    return sorted(found)


def list_pictures(folder: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """Each subfolder's pictures in torchvision's order, and the other files."""
    readers = torchvision().datasets.folder
    visible = [path for path in sorted(folder.iterdir()) if not is_hidden(Path(path.name))]
    names = [path.name for path in visible if path.is_dir()]
    skipped = [path for path in visible if not path.is_dir()]
    pictures: dict[str, list[Path]] = {name: [] for name in names}
    numbers = {name: number for number, name in enumerate(names)}
    files = readers.make_dataset(folder, numbers, None, bool, allow_empty=True) if names else ()
    for file, number in files:
        if not is_hidden(Path(file).relative_to(folder)):
            (pictures[names[number]] if is_picture(file) else skipped).append(Path(file))
    if not any(pictures.values()):
        raise InputError(
            f"{folder} must have a subfolder of pictures for each class; an encoder needs none, "
            "with --task embedding"
        )
    return pictures, skipped


def by_model_names(names: list[str], classes: tuple[str, ...] | None) -> dict[str, int] | None:
    """Each name's logit. None if the model's names leave the usual numbering as it is."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_/-]+", " ", name).strip().casefold()

    exact, whole, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for number, name in enumerate(classes or ()):
        exact[name].add(number)
        whole[plain(name)].add(number)
        for synonym in name.split(","):
            synonyms[plain(synonym)].add(number)
    found = {name: exact[name] or whole[plain(name)] or synonyms[plain(name)] for name in names}
    if not (unknown := [name for name in names if len(found[name]) != 1]):
        return {name: min(found[name]) for name in names}
    is_in_order = all(place in found[name] for place, name in enumerate(names) if found[name])
    if is_in_order or all(name.isdecimal() for name in names):
        return None
    raise InputError(
        f"the class {unknown[0]!r} is not one of the model's own (id2label or "
        "--class-names), or is several; name each class's folder as the model does, or by its "
        "number"
    )

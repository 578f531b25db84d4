"""CIFAR, ImageNet and image folders, through torchvision's readers."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from robfast.errors import InputError, first_line

CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


def torchvision() -> Any:
    if find_spec("torchvision") is None:
        raise InputError("this data needs robfast's `data` extra: pip install torchvision")
    import torchvision

    return torchvision


class Pictures:
    """Image files and their labels."""

    def __init__(
        self, files: list[tuple[Path, int]], resize: int | None, crop: int | None, grey: bool
    ) -> None:
        steps = torchvision().transforms
        wanted = [grey and steps.Grayscale(), resize and steps.Resize(resize)]
        wanted += [crop and steps.CenterCrop(crop), steps.PILToTensor()]
        self.files, self.transform = files, steps.Compose([step for step in wanted if step])
        self.load = torchvision().datasets.folder.pil_loader

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.files[index]
        try:
            return self.transform(self.load(path)), label
        except OSError as error:
            raise InputError(f"{path} cannot be read as a picture: {first_line(error)}") from None


def cifar(name: str, folder: Path) -> tuple[Any, Any]:
    """The test set in its own order, which is RobustBench's."""
    reader = getattr(torchvision().datasets, name.upper())
    try:
        dataset = reader(folder, train=False)  # checks each file's MD5 before it unpickles it
    except RuntimeError:
        raise InputError(
            f"{name} is missing or damaged; unpack {reader.url} so that "
            f"{folder / CIFAR_FOLDERS[name]} exists, or name its parent with --data-dir"
        ) from None
    return dataset.data.transpose(0, 3, 1, 2), dataset.targets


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
    names, classes = robustbench_file("imagenet_test_image_ids.txt").split()[:n], imagenet_classes()
    files = [(folder / "val" / name, classes[name.partition("/")[0]]) for name in names]
    if missing := [path for path, _ in files if not path.is_file()]:
        raise InputError(
            f"{len(missing)} of the {len(files)} ImageNet images are missing, as is {missing[0]}; "
            "put the validation set there, or name val's parent with --data-dir"
        )
    return files


def folder_files(folder: Path) -> list[tuple[Path, int]]:
    """A subfolder per class. Numbers and WordNet ids keep their meaning in a subset."""
    readers = torchvision().datasets.folder
    names = sorted(
        path.name for path in folder.iterdir() if path.is_dir() and path.name[0] not in "._"
    )
    if not names:
        raise InputError(f"{folder} must have a subfolder of pictures for each class")
    classes = {name: number for number, name in enumerate(names)}
    if all(name.isdecimal() for name in names):
        classes = {name: int(name) for name in names}
    elif len(names) < 1000 and all(re.fullmatch(r"n\d{8}", name) for name in names):
        classes = {name: number for name, number in imagenet_classes().items() if name in names}
        if unknown := set(names) - set(classes):
            raise InputError(f"{min(unknown)} is not an ImageNet class; number the folders instead")
    files = readers.make_dataset(folder, classes, readers.IMG_EXTENSIONS, allow_empty=True)
    return [(Path(path), label) for path, label in files if not Path(path).name.startswith(".")]

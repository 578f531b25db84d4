"""A folder of pictures, with a subfolder for each class."""

import re
from pathlib import Path
from typing import NamedTuple

from robfast.core.errors import InputError
from robfast.data.vision import imagenet_classes, torchvision

MORE_FORMATS = ".gif", ".jfif", ".avif"  # torchvision would pass over these in silence


class ClassFolders(NamedTuple):
    labels: dict[str, int]
    are_named: bool  # or else each name says its own label
    empty: list[str]  # those that have no picture


def is_hidden(path: Path) -> bool:
    """What notebooks, macOS and file servers leave among pictures."""
    return any(part.startswith((".", "__MACOSX", "@eaDir")) for part in path.parts)


def listed(folder: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """Each subfolder's pictures in torchvision's order, and the other files."""
    readers, visible = torchvision().datasets.folder, sorted(folder.iterdir())
    visible = [path for path in visible if not is_hidden(Path(path.name))]
    names, skipped = [p.name for p in visible if p.is_dir()], [p for p in visible if not p.is_dir()]
    pictures: dict[str, list[Path]] = {name: [] for name in names}
    numbers = {name: number for number, name in enumerate(names)}
    files = readers.make_dataset(folder, numbers, None, bool, allow_empty=True) if names else ()
    for file, number in files:
        if not is_hidden(Path(file).relative_to(folder)):
            is_picture = file.lower().endswith((*readers.IMG_EXTENSIONS, *MORE_FORMATS))
            (pictures[names[number]] if is_picture else skipped).append(Path(file))
    if not any(pictures.values()):
        raise InputError(f"{folder} must have a subfolder of pictures for each class")
    return pictures, skipped


def numbered(names: list[str], empty: list[str]) -> ClassFolders:
    """Numbers and WordNet ids keep their meaning in a subset."""
    if all(name.isdecimal() for name in names):
        return ClassFolders({name: int(name) for name in names}, False, empty)
    if len(names) < 1000 and all(re.fullmatch(r"n\d{8}", name) for name in names):
        classes = imagenet_classes()
        if unknown := set(names) - set(classes):
            raise InputError(f"{min(unknown)} is not an ImageNet class; number the folders instead")
        return ClassFolders({name: classes[name] for name in names}, False, empty)
    return ClassFolders({name: number for number, name in enumerate(names)}, True, empty)


def numberings(pictures: dict[str, list[Path]]) -> dict[str, ClassFolders]:
    """A subfolder without pictures may be clutter, or may hold a class's place."""
    empty = [name for name in pictures if not pictures[name]]
    found = {"with pictures": numbered([name for name in pictures if pictures[name]], [])}
    return found | ({"all": numbered(list(pictures), empty)} if empty else {})

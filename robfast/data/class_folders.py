"""Which of a model's logits each folder of pictures stands for."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from robfast.core.errors import InputError
from robfast.data.text_files import read_lines
from robfast.data.vision import ClassFolders, by_model_names, imagenet_classes, list_pictures

LOGITS = {name: name for name in ("all", "present", "sorted")}
IMAGENET_CLASSES = 1000
WORDNET_ID = re.compile(r"n\d{8}")
# Digests of the 200 WordNet ids of ImageNet-A and of ImageNet-R, whose authors drop other logits.
RESTRICTED_SETS = "ff8c384504d3ec59", "354baa0a46566aa6"
TINY_IMAGENET_LABELS = "val_annotations.txt"


def tiny_imagenet_pictures(folder: Path) -> dict[str, list[Path]]:
    """Its validation pictures are in one folder, and a table gives their WordNet ids."""
    table = folder / TINY_IMAGENET_LABELS
    pictures: dict[str, list[Path]] = {}
    for number, line in read_lines(table).items():
        cells = line.split()
        if len(cells) < 2 or not (folder / "images" / cells[0]).is_file():
            raise InputError(
                f"line {number} of {table} must name a picture in images/, and its class"
            )
        pictures.setdefault(cells[1], []).append(folder / "images" / cells[0])
    return {name: sorted(pictures[name]) for name in sorted(pictures)}


def pictures_by_class(folder: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """And the files that are skipped."""
    is_flat = any((folder / "images").glob("*.*"))
    if (folder / TINY_IMAGENET_LABELS).is_file() and is_flat:
        return tiny_imagenet_pictures(folder), []
    return list_pictures(folder)


def in_sorted_order(names: list[str], empty: list[str]) -> ClassFolders:
    return ClassFolders({name: number for number, name in enumerate(names)}, True, empty)


def as_imagenet(names: list[str]) -> ClassFolders:
    classes = imagenet_classes()
    unknown = set(names) - set(classes)
    if unknown:
        raise InputError(f"{min(unknown)} is not an ImageNet class; number the folders instead")
    return ClassFolders({name: classes[name] for name in names}, False, [])


def are_wordnet_ids(names: Collection[str]) -> bool:
    return all(WORDNET_ID.fullmatch(name) for name in names)


def restricted(folders: ClassFolders) -> ClassFolders:
    """The other logits are dropped, and the classes that stay are numbered from 0."""
    kept = sorted(set(folders.labels.values()))
    if len(kept) < 2:
        raise InputError("--logits present needs the folders of at least two classes")
    places = {logit: place for place, logit in enumerate(kept)}
    labels = {name: places[logit] for name, logit in folders.labels.items()}
    return ClassFolders(labels, False, [], tuple(kept))


def by_names(names: list[str], classes: tuple[str, ...] | None) -> dict[str, ClassFolders]:
    """The numbering that the folders' names state, if they state one."""
    own = by_model_names(names, classes)
    if own:
        return {"names": ClassFolders(own, False, [])}
    if all(name.isdecimal() for name in names):
        return {"names": ClassFolders({name: int(name) for name in names}, False, [])}
    if are_wordnet_ids(names):
        with suppress(InputError):  # `fitting_numbering` raises it, if the model needs these
            return {"imagenet": as_imagenet(names)}
    return {}


def numberings(
    pictures: Mapping[str, list[Path]], classes: tuple[str, ...] | None, logits: str | None
) -> dict[str, ClassFolders]:
    """Those that are possible. Empty subfolders may be clutter, or hold a class's place."""
    names = [name for name in pictures if pictures[name]]
    empty = [name for name in pictures if not pictures[name]]
    by_order = {"sorted": in_sorted_order(names, [])}
    if empty:
        by_order["with empty"] = in_sorted_order(list(pictures), empty)
    if logits == "sorted":
        return {"names": in_sorted_order(list(pictures), empty)._replace(are_named=False)}
    stated = by_names(names, classes)
    if logits and not stated:
        if not are_wordnet_ids(names):
            raise InputError(
                f"--logits {logits} needs to know each folder's class; name the folders by number, "
                "or list all the model's classes with --class-names FILE"
            )
        stated = {"imagenet": as_imagenet(names)}
    is_restricted_set = sha256(" ".join(names).encode()).hexdigest().startswith(RESTRICTED_SETS)
    found = stated if logits or "names" in stated else stated | by_order
    if logits == "present" or (logits is None and is_restricted_set):
        narrowed = {name: restricted(folders) for name, folders in stated.items()}
        # A results folder of an earlier release finds its images among the unrestricted.
        unrestricted = {f"all {name}": folders for name, folders in stated.items()}
        return narrowed if logits else found | narrowed | unrestricted
    return found


def fitting_numbering(candidates: Mapping[str, ClassFolders], widths: Collection[int]) -> str:
    """`widths` are the numbers of logits in the model's outputs; none, if it hides them."""
    first = next(iter(candidates))
    if first == "names" or not widths:
        return first
    names = list(candidates[first].labels)
    if are_wordnet_ids(names) and IMAGENET_CLASSES in widths and first == "imagenet":
        return first
    for name in ("sorted", "with empty"):
        if name in candidates and len(candidates[name].labels) in widths:
            return name
    width = max(widths)
    if width < len(names):  # the check of the labels says so, unless these are class numbers
        return "sorted" if "sorted" in candidates and width > 2 else first
    if are_wordnet_ids(names) and IMAGENET_CLASSES in widths:
        as_imagenet(names)  # which says why it cannot number them
    raise InputError(
        f"there are {len(names)} class folders and the model has {width} logits, so it is not "
        "known which folder is which class",
        "name each folder by its class's number",
        on_command_line="list the model's classes with --class-names FILE, or give --logits sorted "
        "if the folders in sorted order are its first classes",
    )

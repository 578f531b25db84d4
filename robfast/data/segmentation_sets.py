"""Pairs pictures with label maps, in plain folders and as Pascal VOC, Cityscapes and ADE20K are
published."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from robfast.core.errors import InputError
from robfast.data.label_maps import CITYSCAPES_CLASSES, VOID, may_be_reduced, stored_values
from robfast.data.text_files import read_lines
from robfast.data.vision import all_pictures, is_hidden, is_picture

PICTURE_FOLDERS = "images", "JPEGImages", "imgs", "img", "image", "leftImg8bit"
MAP_FOLDERS = "masks", "labels", "annotations", "SegmentationClass", "gtFine"
LOSSLESS = ".png", ".tif", ".tiff", ".gif", ".bmp", ".pgm"
EVERY_SPLIT = "all"
VALIDATION = "val", "validation"

CITYSCAPES_MAP = re.compile(r"(?P<stem>.+)_gt(fine|coarse)_label(?P<train>train)?ids")
ADE20K_PICTURE = re.compile(r"ade_(train|val)_\d{8}")
ADE20K_CLASSES = 150
VOC_PICTURE = re.compile(r"20(0[789]|1[012])_\d{6}")
VOC_CLASSES = (
    "background",
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
)


class Pair(NamedTuple):
    picture: Path
    map: Path


class Numbering(NamedTuple):
    """How a set's maps are numbered, as far as its files show."""

    label_map: str = "none"
    names: tuple[str, ...] | None = None  # of the classes that this gives
    most_classes: int | None = None  # a model with more was trained on another numbering


def subfolder(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The first that has pictures: Pascal VOC's Annotations are XML."""
    found = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    candidates = [found[name.casefold()] for name in names if name.casefold() in found]
    filled = (path for path in candidates if any(is_picture(f.name) for f in path.rglob("*")))
    return next(filled, candidates[0] if candidates else None)


def without_maps(folder: Path) -> Path:
    """The part of a segmentation data set that holds its pictures, or any other folder whole."""
    return (subfolder(folder, MAP_FOLDERS) and subfolder(folder, PICTURE_FOLDERS)) or folder


def stem_of(picture: Path) -> str:
    return picture.stem.casefold().removesuffix("_leftimg8bit")


def listed_pictures(listing: Path, pictures: list[Path]) -> list[Path]:
    by_name = {key: path for path in pictures for key in (stem_of(path), path.name.casefold())}
    listed = []
    for number, line in read_lines(listing).items():
        name = line.strip('"').casefold()
        if name not in by_name:
            raise InputError(
                f"line {number} of {listing} names {line!r}, and there is no such picture; "
                "list one picture's name on each line"
            )
        listed.append(by_name[name])
    return list(dict.fromkeys(listed))


def pictures_of_split(folder: Path, root: Path, split: str | None) -> list[Path]:
    """A split is a list, as in Pascal VOC, or a subfolder. The default is the validation set of a
    published layout, and otherwise everything."""
    pictures = all_pictures(root)
    if split == EVERY_SPLIT:
        return pictures
    lists = sorted(folder.glob("ImageSets/Segmentation/*.txt"))
    splits = {path.stem: path for path in lists or sorted(root.glob("*/"))}
    splits = {name.casefold(): path for name, path in splits.items() if not is_hidden(Path(name))}
    if split is None:
        is_published = root.name == "leftImg8bit" or ADE20K_PICTURE.match(stem_of(pictures[-1]))
        has_validation = not splits.keys().isdisjoint(VALIDATION)
        if not (lists or (is_published and has_validation)):
            return pictures
    wanted = (split or "val").casefold()
    spellings = (wanted, *VALIDATION) if wanted in VALIDATION else (wanted,)
    chosen = next((splits[name] for name in spellings if name in splits), None)
    if chosen is None:
        names = ", ".join([*splits, EVERY_SPLIT])
        raise InputError(f"{folder} has no split {wanted!r}; give --split, as one of {names}")
    return listed_pictures(chosen, pictures) if lists else all_pictures(chosen)


def maps_by_stem(maps: Path, prefers_train_ids: bool) -> dict[str, list[Path]]:
    """Cityscapes has several files for a picture, of which up to two hold classes."""
    by_stem = defaultdict[str, list[Path]](list)
    label_ids = defaultdict[str, list[Path]](list)
    train_ids = defaultdict[str, list[Path]](list)
    for path in all_pictures(maps):
        cityscapes = CITYSCAPES_MAP.fullmatch(path.stem.casefold())
        if cityscapes:
            kind = train_ids if cityscapes["train"] else label_ids
            kind[cityscapes["stem"]].append(path)
        elif path.suffix.lower() in LOSSLESS:
            by_stem[stem_of(path)].append(path)
    has_all_train_ids = label_ids.keys() <= train_ids.keys()
    takes_train_ids = has_all_train_ids and (prefers_train_ids or not label_ids)
    return by_stem | (train_ids if takes_train_ids else label_ids)


def paired_files(
    folder: Path, given: Path | None, split: str | None, prefers_train_ids: bool
) -> list[Pair]:
    """Each picture and its map. They share a stem, and their subfolder settles any doubt."""
    maps = given or subfolder(folder, MAP_FOLDERS)
    if maps is None:
        raise InputError(
            f"{folder} has no label maps; put the pictures in its images/ and the maps in its "
            "masks/, or name the maps' folder with --labels"
        )
    if not maps.is_dir():
        raise InputError(f"there is no folder {maps}; --labels names a folder of label maps")
    by_stem = maps_by_stem(maps, prefers_train_ids)
    root = subfolder(folder, PICTURE_FOLDERS) or folder
    pairs = []
    for picture in pictures_of_split(folder, root, split):
        if picture.is_relative_to(maps):
            continue
        found = by_stem.get(stem_of(picture), [])
        beside = maps / picture.parent.relative_to(root)
        found = [path for path in found if path.parent == beside] or found
        if len(found) != 1:
            raise InputError(
                f"{picture} has {len(found) or 'no'} label maps in {maps}; give it one, named "
                f"{picture.stem}.png, or leave the picture out"
            )
        pairs.append(Pair(picture, found[0]))
    if not pairs:
        raise InputError(f"{folder} has label maps but no pictures; put those in its images/")
    return pairs


def ade20k_names(picture: Path) -> tuple[str, ...] | None:
    """From the table beside its images/, whose fifth column has each class's synonyms."""
    tables = (parent / "objectInfo150.txt" for parent in picture.parents[:3])
    table = next((path for path in tables if path.is_file()), None)
    if table is None:
        return None
    _, *rows = read_lines(table).values()
    return tuple(row.split(None, 4)[-1].partition(",")[0].strip() for row in rows)


def published_numbering(pairs: list[Pair]) -> Numbering:
    stems = [stem_of(pair.picture) for pair in pairs]
    cityscapes = CITYSCAPES_MAP.fullmatch(pairs[0].map.stem.casefold())
    if cityscapes:
        names = tuple(CITYSCAPES_CLASSES.values())
        if cityscapes["train"]:
            return Numbering(names=names)
        return Numbering("cityscapes", names, most_classes=len(CITYSCAPES_CLASSES))
    if all(ADE20K_PICTURE.fullmatch(stem) for stem in stems):
        ade_names = ade20k_names(pairs[0].picture)
        if any(VOID in stored_values(pair.map) for pair in pairs):  # so they were renumbered
            return Numbering(names=ade_names)
        return Numbering("ade20k", ade_names, most_classes=ADE20K_CLASSES)
    if all(VOC_PICTURE.fullmatch(stem) for stem in stems):
        return Numbering(names=VOC_CLASSES)
    return Numbering()


def numbering_of(pairs: list[Pair], label_map: str | None, reduces_labels: bool) -> Numbering:
    """`reduces_labels` says that the model was trained with 0 ignored, and the rest lowered."""
    if label_map == "cityscapes":
        return Numbering(label_map, tuple(CITYSCAPES_CLASSES.values()))
    if label_map:
        return Numbering(label_map)
    published = published_numbering(pairs)
    if not reduces_labels or published.label_map != "none":
        return published
    if ADE20K_PICTURE.fullmatch(stem_of(pairs[0].picture)):
        return published
    if published.names != VOC_CLASSES and any(VOID in stored_values(pair.map) for pair in pairs):
        raise may_be_reduced()
    return Numbering("ade20k")

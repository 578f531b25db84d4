"""A segmentation data set as people store it: a folder of pictures, and one of label maps."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from robfast.core.errors import InputError, first_line
from robfast.data.vision import Sizing, all_pictures

PICTURE_FOLDERS = "images", "JPEGImages", "imgs", "img", "image"
MAP_FOLDERS = "masks", "labels", "annotations", "SegmentationClass"
LOSSLESS = ".png", ".tif", ".tiff", ".gif", ".bmp", ".pgm"


def subfolder(folder: Path, names: tuple[str, ...]) -> Path | None:
    found = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    return next((found[name.casefold()] for name in names if name.casefold() in found), None)


def without_maps(folder: Path) -> Path:
    """The part of a segmentation data set that holds its pictures, or any other folder whole."""
    return (subfolder(folder, MAP_FOLDERS) and subfolder(folder, PICTURE_FOLDERS)) or folder


def paired_files(folder: Path, given: Path | None) -> list[tuple[Path, Path]]:
    """Each picture and its map. They share a stem, and their subfolder settles any doubt."""
    if (maps := given or subfolder(folder, MAP_FOLDERS)) is None:
        raise InputError(
            f"{folder} has no label maps; put the pictures in its images/ and the maps in its "
            "masks/, or name the maps' folder with --labels"
        )
    if not maps.is_dir():
        raise InputError(f"there is no folder {maps}; --labels names a folder of label maps")
    by_stem = defaultdict[str, list[Path]](list)
    for path in all_pictures(maps):
        if path.suffix.lower() in LOSSLESS:
            by_stem[path.stem.casefold()].append(path)
    root, pairs = subfolder(folder, PICTURE_FOLDERS) or folder, []
    for picture in all_pictures(root):
        if picture.is_relative_to(maps):
            continue
        found = by_stem[picture.stem.casefold()]
        beside = maps / picture.parent.relative_to(root)
        found = [path for path in found if path.parent == beside] or found
        if len(found) != 1:
            raise InputError(
                f"{picture} has {len(found) or 'no'} label maps in {maps}; give it one, named "
                f"{picture.stem}.png, or leave the picture out"
            )
        pairs.append((picture, found[0]))
    if not pairs:
        raise InputError(f"{folder} has label maps but no pictures; put those in its images/")
    return pairs


def read_map(path: Path, size: tuple[int, int], sizing: Sizing) -> Tensor:
    """Class numbers, scaled and cropped as their picture of this size is, but never blended."""
    try:
        with Image.open(path) as stored:
            values = np.atleast_3d(np.array(stored))  # a palette's indices, not its colours
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a label map: {first_line(error)}") from None
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise InputError(
            f"{path} is a map of colours; save each pixel's class number, as a grey or palette PNG"
        )
    if (own := values.shape[1::-1]) != size:
        raise InputError(
            f"{path} is {own[0]} × {own[1]} and its picture {size[0]} × {size[1]}; "
            "save them at one size"
        )
    # A crop pads with 0, which must not pass for a class.
    shifted = Image.fromarray(values[..., 0].astype(np.int32) + 1)
    scaled: Tensor = sizing._replace(interpolation="nearest").transform(grey=False)(shifted)[0]
    if sizing.crop and not scaled.all():
        raise InputError(f"--crop {sizing.crop} is larger than {path}; lower it, or add --resize")
    return scaled - 1

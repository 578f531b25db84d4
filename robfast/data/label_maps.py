"""Reads label maps: what a pixel's stored value is, and which class that value stands for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from robfast.core.errors import InputError, first_line
from robfast.data.text_files import read_label_table
from robfast.data.vision import Sizing

VOID = 255
PALETTES = {name: name for name in ("indices", "greys")}
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
Colour = tuple[int, ...]

# The ids of the 19 classes that Cityscapes evaluates, in the order of their train ids.
CITYSCAPES_CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
CITYSCAPES_IDS = range(34)
TRAIN_IDS = {label_id: train_id for train_id, label_id in enumerate(CITYSCAPES_CLASSES)}
LABEL_MAPS: dict[str, Mapping[Any, int]] = {
    "none": {},
    "cityscapes": dict.fromkeys(CITYSCAPES_IDS, VOID) | TRAIN_IDS,
    "ade20k": {0: VOID} | {value: value - 1 for value in range(1, VOID)},
}


def name_or_file(label_map: str, base: Path = Path()) -> str:
    """A label map's name, or else its file's absolute path."""
    if label_map.strip().lower() in LABEL_MAPS:
        return label_map.strip().lower()
    path = (base / Path(label_map).expanduser()).resolve()
    if not path.is_file():
        raise InputError(f"the label map {label_map!r} is no file, nor {', '.join(LABEL_MAPS)}")
    return str(path)


def label_table(label_map: str) -> Mapping[Any, int]:
    """Of a name or a file. It is empty if the stored values are the classes."""
    return LABEL_MAPS[label_map] if label_map in LABEL_MAPS else read_label_table(Path(label_map))


def has_colours(table: Mapping[Any, int]) -> bool:
    return any(isinstance(value, str) for value in table)


def renumbered(values: Tensor, table: Mapping[Any, int], where: str) -> Tensor:
    """One map's classes. 255 stays, unless the table has it."""
    if not table:
        return values
    numbers, places = torch.unique(values, return_inverse=True)
    stored: list[Any] = numbers.tolist()
    if has_colours(table):
        stored = [f"#{int(number):06x}" for number in stored]
    for value in stored:
        if value not in table and value != VOID:
            raise InputError(f"{where} has the value {value}, to which --label-map gives no class")
    classes = [table.get(value, VOID) for value in stored]
    in_order: Tensor = torch.tensor(classes, dtype=torch.int32, device="cpu")[places]
    return in_order


def may_be_reduced() -> InputError:
    return InputError(
        "the model was trained with 0 ignored and the other labels lowered by one, and the maps "
        "have the label 255, so that may have been done to them; give --label-map none if so, or "
        "--label-map ade20k to do it"
    )


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as stored:
            yield stored
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a label map: {first_line(error)}") from None


def stored_values(path: Path) -> set[int]:
    with opened(path) as stored:
        return set(np.unique(np.array(stored)).tolist())


def palette_of(path: Path) -> dict[int, Colour] | None:
    """Without the black entries that pad it."""
    with opened(path) as stored:
        if stored.mode != "P":
            return None
        colours = np.reshape(stored.getpalette() or (), (-1, 3)).tolist()
    return {i: tuple(colour) for i, colour in enumerate(colours) if i == 0 or any(colour)}


def palette_meaning(maps: Sequence[Path]) -> str:
    """Whether a palette's indices are the labels, or its grey levels.

    A GIF's writer or a PNG optimiser keeps only the entries in use, and so renumbers them. A
    palette that all maps share, and that has unused entries, was not made in that way."""
    palettes = {path: palette for path in maps if (palette := palette_of(path))}
    entries = {entry for palette in palettes.values() for entry in palette.items()}
    is_shared = len(dict(entries)) == len(entries)
    if entries <= {(0, BLACK), (1, WHITE)} or all(colour == (i, i, i) for i, colour in entries):
        return "indices"
    if is_shared and any(palettes[path].keys() - stored_values(path) - {0} for path in palettes):
        return "indices"
    are_gifs = all(path.suffix.lower() == ".gif" for path in palettes)
    may_be_indices = is_shared and not are_gifs
    are_grey = all(len(set(colour)) == 1 for _, colour in entries)
    if are_grey and may_be_indices:
        raise InputError(
            f"{min(palettes)} has a palette of greys, so its labels may be the palette's indices "
            "or the grey levels; give --palette indices or --palette greys"
        )
    if are_grey:
        return "greys"
    if not may_be_indices:
        raise InputError(
            f"the palettes of maps such as {min(palettes)} seem to have been renumbered when they "
            "were saved; give each colour's class with --label-map FILE, or --palette indices"
        )
    return "indices"


@dataclass(frozen=True)
class MapReader:
    sizing: Sizing
    palette: str | None  # None if the table is of colours
    table: Mapping[Any, int]

    @property
    def reads_colours(self) -> bool:
        return has_colours(self.table)

    def values(self, path: Path) -> NDArray[np.int32]:
        """A colour is the number 0xRRGGBB."""
        with opened(path) as stored:
            expands = self.reads_colours or (stored.mode == "P" and self.palette == "greys")
            values = np.atleast_3d(np.array(stored.convert("RGB") if expands else stored))
        if self.reads_colours:
            return values.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)
        if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
            raise InputError(
                f"{path} is a map of colours; give each colour's class with --label-map FILE, or "
                "save the class numbers as a grey PNG"
            )
        return values[..., 0].astype(np.int32)

    def __call__(self, path: Path, size: tuple[int, int]) -> Tensor:
        """Class numbers, scaled and cropped as their picture of this size is, but never blended."""
        values = self.values(path)
        height, width = values.shape
        if (width, height) != size:
            raise InputError(
                f"{path} is {width} × {height} and its picture {size[0]} × {size[1]}; "
                "save them at one size"
            )
        # A crop pads with 0, which must not pass for a class.
        nearest = self.sizing._replace(interpolation="nearest").transform(grey=False)
        shifted: Tensor = nearest(Image.fromarray(values + 1))[0]
        if self.sizing.crop and not shifted.all():
            raise InputError(
                f"--crop {self.sizing.crop} is larger than {path}; lower it, or add --resize"
            )
        return renumbered(shifted - 1, self.table, str(path))

"""Reads the files that users name. No data or weights file can run code."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from robfast.errors import InputError

# What training scripts save beside the weights: their options, and scores as NumPy numbers.
BYSTANDERS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


class Bystander:
    """Takes the place of each, so that none of their code runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}")


def read_npz(path: Path) -> tuple[Tensor, Tensor]:
    require_file(path)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file; write it with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if {"images", "labels"} <= set(arrays):
                return torch.from_numpy(arrays["images"]), torch.from_numpy(arrays["labels"])
            found = ", ".join(list(arrays)[:5]) or "nothing"
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} does not hold plain arrays of numbers: {error}") from None
    raise InputError(f"{path} must hold arrays named images and labels, but holds {found}")


def read_tensors(path: Path, what: str) -> Any:
    require_file(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        is_mappable = zipfile.is_zipfile(path)  # then it need not fit in memory
        with torch.serialization.safe_globals([(Bystander, name) for name in BYSTANDERS]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
    except Exception:  # damaged bytes can fail an unpickler in any way
        with path.open("rb") as file:
            if file.read(100).lstrip().lower().startswith((b"<!doctype", b"<html")):
                raise InputError(f"{path} is an HTML page, not {what}; download it again") from None
        raise InputError(
            f"{path} is not a whole file of plain {what}; save them with safetensors or torch.save"
        ) from None


def read_arrays(path: Path) -> tuple[Tensor, Tensor]:
    """Images and labels: by those names, or from torch.save as a pair."""
    if path.suffix.lower() not in (".pt", ".pth", ".safetensors"):
        return read_npz(path)
    match read_tensors(path, "tensors"):
        case {"images": Tensor() as images, "labels": labels} | [Tensor() as images, labels]:
            return images, labels
    raise InputError(f"{path} must hold a pair of images and labels, or a dictionary of the two")


def read_examples(path: Path) -> Tensor:
    """Another tool's adversarial images: a tensor, alone or as the only one in a dictionary."""
    stored = read_tensors(path, "tensors")
    values = stored.values() if isinstance(stored, dict) else [stored]
    match [value for value in values if isinstance(value, Tensor) and value.ndim > 1]:
        case [images] if len(images):
            return images / 255 if images.dtype == torch.uint8 else images.detach().float()
    raise InputError(f"{path} must hold one tensor of images")

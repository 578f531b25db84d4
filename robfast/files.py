"""Reads the files that users name. No data or weights file can run code."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from robfast.errors import InputError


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


def read_weights(path: Path) -> Any:
    require_file(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        raise InputError(
            f"{path} is not a whole file of plain weights; "
            "save the model's state_dict() with safetensors or torch.save"
        ) from None

"""Reads the files that users name. No data or weights file can run code."""

import math
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from robfast.core.errors import InputError, first_line
from robfast.core.limits import UNPACKED_BYTES, check_limit, check_size
from robfast.core.threat import Bounds
from robfast.data.checks import as_pixels, as_tensor
from robfast.data.pickles import STAND_INS, Bystander


def require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}")


def check_unpacked(path: Path, size: int) -> None:
    check_limit(size, UNPACKED_BYTES, f"unpacked bytes in {path}", "use a Dataset or a folder")


def check_header(archive: zipfile.ZipFile, name: str, path: Path) -> None:
    """NumPy allocates what an array's header asks for before it reads any of it."""
    with archive.open(name) as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    check_size(shape)
    check_unpacked(path, size := math.prod(shape) * dtype.itemsize)
    if size > archive.getinfo(name).file_size and not dtype.hasobject:
        raise EOFError(f"{name} is cut short")


def read_npz(path: Path) -> tuple[Tensor, Tensor]:
    require_file(path)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file; write it with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            names = {name.lower(): name for name in arrays}
            if not {"images", "labels"} <= names.keys():
                found = ", ".join(list(arrays)[:5]) or "nothing"
                raise InputError(
                    f"{path} must hold arrays named images and labels, but holds {found}"
                )
            for key in ("images", "labels"):
                check_header(arrays.zip, f"{names[key]}.npy", path)
            return as_tensor("images", arrays[names["images"]]), as_tensor(
                "labels", arrays[names["labels"]]
            )
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory; use a .pt file or a folder") from None
    except Exception as error:  # damaged bytes can fail a zip reader in many ways
        raise InputError(
            f"{path} does not hold plain arrays of numbers: {first_line(error)}"
        ) from None


def is_mappable(path: Path) -> bool:
    """Then it need not fit in memory. torch.save writes a zip file without compression."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if is_packed := any(member.compress_type != zipfile.ZIP_STORED for member in members):
        check_unpacked(path, sum(member.file_size for member in members))
    return not is_packed


def read_tensors(path: Path, what: str) -> Any:
    require_file(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with (
            torch.serialization.safe_globals(STAND_INS),
            warnings.catch_warnings(action="ignore"),  # of a plain pickle's protocol
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable(path))
    except InputError:
        raise
    except Exception as error:  # damaged bytes can fail an unpickler in any way
        with path.open("rb") as file:
            if file.read(100).lstrip().lower().startswith((b"<!doctype", b"<html")):
                raise InputError(f"{path} is an HTML page, not {what}; download it again") from None
        cause = f"is not a whole file of plain {what}"
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"holds a {foreign[1]} besides plain {what}, and loading that could run code"
        elif "Unsupported operand" in str(error) and zipfile.is_zipfile(path):
            cause = "has a pickle protocol that torch cannot load safely"
        elif "TorchScript" in str(error):
            cause = f"is a TorchScript program, not plain {what}"
        raise InputError(
            f"{path} {cause}; save the {what} alone, with safetensors or torch.save's defaults"
        ) from None


def read_arrays(path: Path) -> tuple[Tensor, Tensor]:
    """Images and labels: by those names, or from torch.save as a pair."""
    if path.suffix.lower() not in (".pt", ".pth", ".safetensors"):
        return read_npz(path)
    match read_tensors(path, "tensors"):
        case {"images": Tensor() as images, "labels": labels} | [Tensor() as images, labels]:
            if not isinstance(labels, Bystander):
                return images, labels
    raise InputError(
        f"{path} must hold a pair of images and labels, or a dictionary of the two, as tensors"
    )


def read_examples(path: Path, bounds: Bounds) -> Tensor:
    """Another tool's adversarial images: a tensor, alone or as the only one in a dictionary."""
    stored = read_tensors(path, "tensors")
    values = stored.values() if isinstance(stored, dict) else [stored]
    match [value for value in values if isinstance(value, Tensor) and value.ndim > 1]:
        case [images] if len(images):
            check_size(images.shape)
            return (
                as_pixels(images, bounds)
                if images.dtype == torch.uint8
                else images.detach().float()
            )
    raise InputError(f"{path} must hold one tensor of images")

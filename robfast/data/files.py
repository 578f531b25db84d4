"""Reads the files that users name. No data or weights file can run code."""

import math
import re
import warnings
import zipfile
from collections import OrderedDict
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

NO_LABELS = "; an encoder needs no labels, with --task embedding"


# Training scripts save other objects beside the weights. The types listed here are unpickled as
# inert stand-ins, and torch's `weights_only` loader refuses every other type.
class Placeholder:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class AsDictionary:
    """The loader fills only exact dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def as_list(*_: object) -> list[object]:
    return []


BUILTINS = "bool bytes dict float frozenset int list range slice str tuple".split()  # noqa: SIM905
PATHS = "Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"
IGNORED_TYPES = {
    "argparse": ["Namespace"],
    "builtins": BUILTINS,
    "datetime": ["date", "datetime", "time", "timedelta", "timezone"],
    "decimal": ["Decimal"],
    "fractions": ["Fraction"],
    "numpy": ["dtype", "ndarray"],
    "numpy._core.multiarray": ["_reconstruct", "scalar"],
    "numpy.core.multiarray": ["_reconstruct", "scalar"],
    "numpy.random._mt19937": ["MT19937"],
    "numpy.random._pcg64": ["PCG64"],
    "numpy.random._pickle": ["__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"],
    "numpy.random.bit_generator": ["SeedSequence", "__pyx_unpickle_SeedSequence"],
    "omegaconf.base": ["ContainerMetadata", "Metadata"],
    "omegaconf.dictconfig": ["DictConfig"],
    "omegaconf.listconfig": ["ListConfig"],
    "omegaconf.nodes": ["AnyNode", "BooleanNode", "FloatNode", "IntegerNode", "StringNode"],
    "pathlib": PATHS,
    "pathlib._local": PATHS,
    "random": ["Random"],
    "time": ["struct_time"],
    "torch.torch_version": ["TorchVersion"],
    "types": ["SimpleNamespace"],
    "typing": ["Any"],
    "uuid": ["UUID"],
}
DICTIONARIES = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
STAND_INS: list[Any] = [
    *(
        (Placeholder, f"{module}.{name}")
        for module, names in IGNORED_TYPES.items()
        for name in names
    ),
    *((AsDictionary, name) for name in DICTIONARIES),
    (as_list, "collections.deque"),
]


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


def read_npz(path: Path, needs_labels: bool = True) -> tuple[Tensor, Tensor | None]:
    require_file(path)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file; write it with numpy.savez")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            names = {name.lower(): name for name in arrays}
            keys = ["images", "labels"] if needs_labels or len(names) > 1 else ["images"]
            if not set(keys) <= names.keys():
                found = ", ".join(list(arrays)[:5]) or "nothing"
                raise InputError(
                    f"{path} must hold arrays named images and labels, but holds {found}"
                    + NO_LABELS * (list(names) == ["images"])
                )
            for key in keys:
                check_header(arrays.zip, f"{names[key]}.npy", path)
            found_arrays = {key: as_tensor(key, arrays[names[key]]) for key in keys}
            return found_arrays["images"], found_arrays.get("labels")
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory; use a .pt file or a folder") from None
    except Exception as error:  # damaged bytes can fail a zip reader in many ways
        raise InputError(
            f"{path} does not hold plain arrays of numbers: {first_line(error)}"
        ) from None


def is_mappable(path: Path) -> bool:
    """Whether it is an uncompressed zip, as torch.save writes, and so need not fit in memory."""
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


def read_arrays(path: Path, needs_labels: bool = True) -> tuple[Tensor, Tensor | None]:
    """Images and labels: by those names, or from torch.save as a pair. Only images that are alone
    in their file count as unlabelled, so that labels under another name are not passed over."""
    if path.suffix.lower() not in (".pt", ".pth", ".safetensors"):
        return read_npz(path, needs_labels)
    if isinstance(stored := read_tensors(path, "tensors"), dict):
        if [str(name).lower() for name in stored] == ["images"]:
            (stored,) = stored.values()
        else:
            stored = {str(name).lower(): value for name, value in stored.items()} | stored
    match stored:
        case Tensor() if not needs_labels:
            return stored, None
        case {"images": Tensor() as images, "labels": labels} | [Tensor() as images, labels]:
            if not isinstance(labels, Placeholder):
                return images, labels
    raise InputError(
        f"{path} must hold a pair of images and labels, or a dictionary of the two, as tensors"
        + NO_LABELS * isinstance(stored, Tensor)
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

"""Loads RobustBench's models through its own package, with its silent failures closed off."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module, util
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from robfast.catalog import timm_hub
from robfast.catalog.published import Member
from robfast.catalog.weights import misfit, weights_only
from robfast.core.errors import InputError, first_line
from robfast.data.files import read_tensors
from robfast.data.vision import PREPROCESSINGS, Sizing

# Checkpoints may lack these: the architecture sets its normalisation, and the count is unused.
CONSTANTS = {"mu", "sigma", "mean", "std", "num_batches_tracked"}


def package() -> Any:
    """`robustbench.utils`. The package's `__init__` needs modules that a current install lacks."""
    missing = "needs the `robustbench` extra: pip install robustbench==1.1.1 'huggingface_hub<2'"
    if "robustbench" not in sys.modules and util.find_spec("robustbench") is None:
        raise InputError(f"the zoo {missing}")
    with warnings.catch_warnings(action="ignore"):
        try:
            import_module("robustbench")
        except ImportError:
            spec = util.find_spec("robustbench")
            assert spec is not None
            sys.modules["robustbench"] = util.module_from_spec(spec)
        try:
            return import_module("robustbench.utils")
        except ImportError as error:
            raise InputError(f"{error}; the zoo {missing}") from None


def listing(member: Member) -> dict[str, Any]:
    utils = package()
    models = utils.all_models[utils.BenchmarkDataset(member.dataset)][
        utils.ThreatModel(member.norm)
    ]
    if member.name not in models:
        raise InputError(f"this robustbench has no {member.name}: pip install robustbench==1.1.1")
    return dict(models[member.name])


def timm_name(member: Member) -> str:
    """Under which the package registers the members that have no file on Google Drive."""
    return f"{member.name.lower().replace('-', '_')}_{member.dataset}_{member.norm.lower()}"


def sizing(member: Member) -> Sizing:
    if member.dataset != "imagenet":
        return Sizing()
    name = listing(member).get("preprocessing")
    return PREPROCESSINGS[name] if name else timm_hub.sizing(timm_name(member))


def drive_files(member: Member, model_dir: Path) -> dict[Path, str]:
    """Where the package looks for each of the member's checkpoints, and its id on Google Drive."""
    path = model_dir / member.dataset / member.norm / f"{member.name}.pt"
    if isinstance(ids := listing(member)["gdrive_id"], list):
        return {Path(f"{path}_m{number}.pt"): part for number, part in enumerate(ids)}
    return {path: ids} if ids else {}


def remedy(path: Path, drive_id: str) -> str:
    return f"download https://drive.google.com/uc?id={drive_id} in a browser, and put it at {path}"


def download(path: Path, drive_id: str) -> None:
    """Through a draft, so that Drive's quota page never takes the checkpoint's place."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            package().download_gdrive_new(drive_id, draft := Path(scratch, path.name))
            read_tensors(draft, "weights")
            draft.replace(path)
    except Exception as error:  # gdown has errors of its own, and passes on those of requests
        raise InputError(
            f"{path.name} could not be downloaded ({first_line(error)}); {remedy(path, drive_id)}"
        ) from None


@contextmanager
def building() -> Iterator[None]:
    with weights_only(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        if not torch.cuda.is_available():  # Bai2023's constructor moves constants to a GPU
            stack.enter_context(patch.object(torch.Tensor, "cuda", lambda tensor: tensor))
        yield


def load(member: Member, model_dir: Path, weights: Path | None) -> nn.Module:
    """`weights` stands in for the member's one checkpoint."""
    utils, files = package(), drive_files(member, model_dir)
    if weights and len(files) != 1:
        raise InputError(f"{member.name} does not load from one file, so it takes no --weights")
    for path, drive_id in files.items():
        if not (weights or path.is_file()):
            download(path, drive_id)
    opened: list[Path] = []
    tolerant = utils._safe_load_state_dict

    def read(path: str | Path, **_: Any) -> Any:
        opened.append(Path(path))
        return read_tensors(weights or Path(path), "weights")

    def strict(model: nn.Module, name: str, state: Mapping[str, Any], dataset: Any) -> Any:
        absent = (key for key in model.state_dict() if key not in state)
        if missing := [key for key in absent if key.rpartition(".")[2] not in CONSTANTS]:
            raise RuntimeError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
        return tolerant(model, name, state, dataset)

    ours = {
        "torch": SimpleNamespace(load=read, device=torch.device),
        "os": SimpleNamespace(path=SimpleNamespace(exists=bool, isfile=bool)),  # we have looked
        "_safe_load_state_dict": strict,
    }
    try:
        with patch.dict(vars(utils), ours), building():
            model: nn.Module = utils.load_model(member.name, model_dir, member.dataset, member.norm)
    except Exception as error:  # a foreign checkpoint can trip the package's key renaming anywhere
        if not files:
            raise InputError(timm_hub.unloadable(member.name, error)) from error
        if not opened:
            raise
        path = weights or opened[-1]
        cause = str(error) if isinstance(error, InputError) else misfit(path, error)
        cause = cause.partition("; ")[0]
        raise InputError(f"{cause}; {remedy(path, files[opened[-1]])}") from error
    return model

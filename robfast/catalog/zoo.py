"""Loads RobustBench's models through its own package, with checks for its silent failures."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module, util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from robfast.catalog import timm_hub
from robfast.catalog.published import Member
from robfast.catalog.weights import misfit, weights_only
from robfast.core.errors import InputError, first_line
from robfast.data.files import STAND_INS, read_tensors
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
    """The name in timm's registry of a member that has no file on Google Drive."""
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
    """Checks a temporary copy first, since Drive may send its quota page in place of the file."""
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


class StayOnCpu(TorchFunctionMode):
    """Makes `Tensor.cuda` do nothing. Bai2023's constructor calls it even without a GPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.cuda else func(*args, **(kwargs or {}))


@contextmanager
def building() -> Iterator[None]:
    """Lets the package build and load a model on any machine, without running a file's code."""
    with (
        weights_only(),
        torch.serialization.safe_globals(STAND_INS),
        warnings.catch_warnings(action="ignore"),
        nullcontext() if torch.cuda.is_available() else StayOnCpu(),
    ):
        yield


@contextmanager
def recording_missing_keys(missing: dict[nn.Module, list[str]]) -> Iterator[None]:
    """Adds an item to `missing` for each network that is built and given a state dict here.

    The package retries some checkpoints with `strict=False`, which leaves random weights in place.
    """

    def record(layer: nn.Module, keys: Any) -> None:
        # One `load_state_dict` passes the same growing list to all its layers' hooks.
        if not any(keys.missing_keys is known for known in missing.values()):
            missing[layer] = keys.missing_keys

    def watch(layer: nn.Module, *_: object) -> None:
        hooks.enter_context(layer.register_load_state_dict_post_hook(record))  # type: ignore[no-untyped-call]

    with ExitStack() as hooks, register_module_parameter_registration_hook(watch):
        yield


@contextmanager
def folder_with(member: Member, weights: Path) -> Iterator[Path]:
    """A temporary model folder in which `weights` is the member's checkpoint."""
    with TemporaryDirectory() as folder:
        (path,) = drive_files(member, Path(folder))
        path.parent.mkdir(parents=True)
        if weights.suffix.lower() == ".safetensors":
            torch.save(read_tensors(weights, "weights"), path)
        else:
            path.symlink_to(weights.resolve())
        yield Path(folder)


def load(member: Member, model_dir: Path, weights: Path | None) -> nn.Module:
    """`weights` replaces the member's one checkpoint."""
    utils = package()
    files = drive_files(member, model_dir)
    if weights and len(files) != 1:
        raise InputError(f"{member.name} does not load from one file, so it takes no --weights")

    def refusal(index: int, error: Exception) -> InputError:
        path, drive_id = list(files.items())[min(index, len(files) - 1)]
        cause = str(error) if isinstance(error, InputError) else misfit(weights or path, error)
        return InputError(f"{cause.partition('; ')[0]}; {remedy(weights or path, drive_id)}")

    for index, (path, drive_id) in enumerate(files.items()):
        if not (weights or path.is_file()):
            download(path, drive_id)
        try:
            read_tensors(weights or path, "weights")  # its errors say what is wrong with a file
        except InputError as error:
            raise refusal(index, error) from error
    missing: dict[nn.Module, list[str]] = {}
    failure = None
    source = folder_with(member, weights) if weights else nullcontext(model_dir)
    with source as folder, building(), recording_missing_keys(missing):
        try:
            model: nn.Module = utils.load_model(member.name, folder, member.dataset, member.norm)
        except Exception as error:  # a foreign checkpoint can fail the key renaming in any way
            if not files:
                raise InputError(timm_hub.unloadable(member.name, error)) from error
            failure = error
    for index, keys in enumerate(missing.values() if files else ()):
        if absent := [key for key in keys if key.rpartition(".")[2] not in CONSTANTS]:
            lack = RuntimeError(f"it lacks {len(absent)} tensors, such as {absent[0]}")
            raise refusal(index, lack) from failure
    if failure:
        # A RuntimeError is from the last state dict loaded; any other is from renaming the next.
        index = max(len(missing) - isinstance(failure, RuntimeError), 0)
        raise refusal(index, failure) from failure
    return model

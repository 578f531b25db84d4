"""`evaluate` and `Evaluator`: check what the caller gave, and run it as a job."""

import json
import sys
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robfast.attacks import AttackSpec, cascade
from robfast.core.errors import InputError, first_line
from robfast.core.goal import MarginFunction, parse_goal
from robfast.core.settings import (
    Numbers,
    check_seed,
    check_whole,
    parse_device,
    parse_normalisation,
)
from robfast.core.text import printable
from robfast.core.threat import parse_norm, parse_threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.sources import Source, as_source
from robfast.engine.job import Job
from robfast.kernels import dispatch
from robfast.model.batching import BatchSize, first_batch_size
from robfast.model.behaviour import checked
from robfast.model.borrowing import device_behind, device_of, unwrapped
from robfast.model.precision import callers_tf32
from robfast.pipeline.invocation import Invocation, Storage
from robfast.pipeline.search import Runtime
from robfast.results.result import Result
from robfast.tuning.options import parse_tuning
from robfast.tuning.tuner import Tuner

USUAL_EPS = 8 / 255  # in L∞; the other norms have no default
Images: TypeAlias = Tensor | ArrayLike | Dataset[Any] | DataLoader[Any] | Source
FolderName: TypeAlias = str | PathLike[str]


def as_folder(option: str, name: object) -> Path | None:
    if not isinstance(name, str | PathLike | None):
        raise InputError(
            f"{option} must name a results folder, not be a {type(name).__name__}; "
            "an evaluation makes one when it is given out="
        )
    return None if name is None else Path(name)


def as_json(provenance: dict[str, Any]) -> dict[str, Any]:
    """Now, so that no commit can fail on it. Paths and other objects become text."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        return dict(json.loads(json.dumps({**provenance}, default=plain)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"provenance must be a dictionary with text keys: {first_line(error)}"
        ) from None


class Evaluator:
    """`evaluate` with everything but the model fixed, for use after each epoch of training.

    Called again on the same model, it reads the current weights into the tuned copy that it kept.
    """

    def __init__(
        self,
        images: Images,
        labels: Tensor | ArrayLike | None = None,
        eps: float | str | Tensor = USUAL_EPS,
        attack: AttackSpec = "race",
        seed: int = 0,
        *,
        effort: str | None = None,
        mean: Numbers = None,
        std: Numbers = None,
        bounds: Numbers = None,
        norm: str = "Linf",
        tune: str = "auto",
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        backend: str | None = None,
        progress: bool = False,
        distributed: bool = False,
        trace: bool | Literal["full"] = False,
        target: Tensor | ArrayLike | None = None,
        top: int | None = None,
        reject: int | None = None,
        margin: MarginFunction | None = None,
        levels: int | None = None,
    ) -> None:
        if trace not in (False, True, "full"):
            raise InputError(f"trace must be False, True or 'full', not {trace!r}")
        if (norm := parse_norm(norm)) != "Linf" and eps is USUAL_EPS:
            raise InputError(f"{norm} has no default radius; give eps")
        threat = parse_threat(
            eps, images.bounds if isinstance(images, Source) else bounds, norm, levels
        )
        self._job = Job(threat, tuple(cascade(attack, effort, norm)), check_seed(seed), trace)
        self._normalisation = parse_normalisation(mean, std)
        if batch_size is not None:
            batch_size = check_whole("batch_size", batch_size, 1, 2**20)
        self._batch_size, self._tune = batch_size, tune
        parse_tuning(tune)
        self._device = None if device is None else parse_device(device)
        self._workers = Workers(distributed)
        self._source = as_source(images, labels, self._workers, threat.bounds)
        goal = parse_goal(len(self._source), target, top, reject, margin)
        self._job = replace(self._job, goal=goal)
        if threat.region:
            threat.region.check(self._source.shape)
            rows = first_batch_size(self._source.shape.numel())
            for _, clean in self._source.batches(range(len(self._source)), rows):
                threat.region.check_images(clean, threat.eps, threat.bounds)
        self._backend, self._progress = backend, progress and self._workers.rank == 0
        self.free()

    def free(self) -> None:
        """Drop the tuned copy and its compiled code. The next call tunes again."""
        rows = self._batch_size or first_batch_size(self._source.shape.numel())
        self._batch = BatchSize(rows, is_provisional=self._batch_size is None)
        self._tuner = Tuner(self._tune)
        self._tuned_for: tuple[weakref.ref[nn.Module], torch.device] | None = None

    def __call__(
        self,
        model: Model,
        *,
        out: FolderName | None = None,
        keep_images: bool = True,
        survivors_of: FolderName | None = None,
        provenance: dict[str, Any] | None = None,
        surrogate: Model | None = None,
    ) -> Result:
        """The arguments are `evaluate`'s. `provenance` is stored with a folder's records."""
        if out is None and (self._workers.count > 1 or not keep_images):
            raise InputError(
                "several workers, or leaving out images, need a results folder (--out)"
            )
        if out is not None and self._job.trace:
            raise InputError("a results folder keeps no trace; leave out one of trace and out")
        folder, earlier = as_folder("out", out), as_folder("survivors_of", survivors_of)
        storage, started = (
            Storage(folder, keep_images, earlier, as_json(provenance or {})),
            time.monotonic(),
        )
        model, source, rows = unwrapped(model), self._source, min(self._batch_size or 3, 3)
        runtime = self._runtime(model)
        scene = source, runtime.device, self._normalisation, rows
        with checked(model, *scene) as ready, ExitStack() as stack:
            try:
                guide = (
                    None if surrogate is None else stack.enter_context(checked(surrogate, *scene))
                )
            except InputError as error:
                raise InputError(f"of the surrogate: {error}") from error
            invocation = Invocation(self._job, ready, source, runtime, storage, started, guide)
            result = invocation.run(self._progress)
        if ready.output and self._workers.rank == 0:
            print(f"note: evaluated the model's {ready.output}", file=sys.stderr)
        if result.bridges and self._workers.rank == 0:
            print(f"note: bridged {printable(', '.join(result.bridges))}", file=sys.stderr)
        if self._tuner.skipped:
            print(f"note: skipped {self._tuner.skipped[-1]}", file=sys.stderr)
        for warning in result.warnings if self._workers.rank == 0 else ():
            print(f"warning: {warning}", file=sys.stderr)
        return result

    def _runtime(self, model: Model) -> Runtime:
        device = self._device or device_of(model) or self._source.device
        is_unplaced = not (self._device or isinstance(model, nn.Module)) and device.type == "cpu"
        if is_unplaced and callable(model) and torch.cuda.is_available():
            device = device_behind(model, self._source.read([0, 0]))
        tuned_for = (weakref.ref(model), device) if isinstance(model, nn.Module) else None
        if tuned_for != self._tuned_for:
            self.free()
            self._tuned_for = tuned_for
        self._tuner.permitted, length = callers_tf32(device), self._source.shape.numel()
        backend = dispatch.resolve(self._backend, device, length, self._job.takes_thresholds)
        return Runtime(device, backend, self._batch, self._tuner, self._workers)


def evaluate(
    model: Model,
    images: Images,
    labels: Tensor | ArrayLike | None = None,
    eps: float | str | Tensor = USUAL_EPS,
    attack: AttackSpec = "race",
    seed: int = 0,
    *,
    effort: str | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    bounds: Numbers = None,
    norm: str = "Linf",
    tune: str = "auto",
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    progress: bool = False,
    distributed: bool = False,
    trace: bool | Literal["full"] = False,
    out: FolderName | None = None,
    keep_images: bool = True,
    survivors_of: FolderName | None = None,
    surrogate: Model | None = None,
    target: Tensor | ArrayLike | None = None,
    top: int | None = None,
    reject: int | None = None,
    margin: MarginFunction | None = None,
    levels: int | None = None,
) -> Result:
    """Measure the model's accuracy when each image may be changed by up to `eps`.

    Args:
        model: A module or function from a batch of images to `(N, classes)` logits.
        images: A tensor or array with a sample in each row and pixels in [0, 1], or uint8. Or a
            `Dataset` or `DataLoader`.
        labels: A class number for each image. A data set needs none.
        eps: The radius, in the pixels' units: a number, or text such as "8/255". L2 and L1 have
            no default. In L∞ it may be a tensor that broadcasts to a sample.
        attack: A name, a configured attack, or a list in which each attack gets the survivors of
            the one before.
        seed: With a sample's position, it decides all of that sample's noise.
        effort: The race's: "fast", "standard" (the default) or "thorough".
        mean: With `std`, for a model that expects (pixels − mean) / std: one value, or one for
            each channel.
        std: As `mean`.
        bounds: The lowest and highest pixel, if they are not 0 and 1.
        norm: "Linf", "L2" or "L1".
        tune: How to speed up the search's copy of the model: "auto", "float32" (the same without
            bf16 and fp16), "off", or an earlier result's `tuning`.
        batch_size: By default, what suits the model and the device.
        device: By default the model's. For another, the model is copied.
        backend: The step kernel: "triton", "cpp" or "eager". By default the device's fastest.
        progress: Show a progress bar on standard error.
        distributed: Share the job among all the processes of a torchrun. It needs `out`.
        trace: Record every pass in `result.trace`. With "full", a search goes on after its success.
        out: A folder that takes the samples as they finish. The same call resumes there.
        keep_images: Whether that folder keeps the adversarial images.
        survivors_of: An earlier folder. Its successes stand, and only its survivors are attacked.
        surrogate: Another model of the same classes, which gives the gradients.
        target: A success is then this class alone. One for all samples, or one for each.
        top: A success is then the label's leaving the top k.
        reject: A class, such as a detector's, that is no success.
        margin: A success is then `margin(logits, labels)` below 0.
        levels: 256 allows only 8-bit images. For L∞.
    """
    settings = dict(locals())
    of_the_call = {
        key: settings.pop(key)
        for key in ("model", "out", "keep_images", "survivors_of", "surrogate")
    }
    return Evaluator(**settings)(**of_the_call)

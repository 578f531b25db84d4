"""`Evaluator` and `evaluate`: check the inputs, open the ledger, and run a sitting."""

import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias
from uuid import uuid4

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robfast.attacks import AttackSpec, cascade
from robfast.borrowing import device_of, unwrapped
from robfast.checks import settings
from robfast.checks.behaviour import examine
from robfast.checks.interface import adapted
from robfast.checks.outputs import check_classes
from robfast.checks.settings import Numbers
from robfast.data.sources import Source, as_source
from robfast.engine.batching import BatchSize, first_batch_size
from robfast.engine.job import Job, Record
from robfast.engine.passes import Model
from robfast.engine.tracer import in_order
from robfast.errors import InputError
from robfast.kernels import dispatch
from robfast.progress import progress_bar
from robfast.results.carry import Earlier
from robfast.results.identity import environment, pixel_settings, stored_identity
from robfast.results.ledger import finished_folder, folder_ledger, memory_ledger
from robfast.results.result import Result, collect
from robfast.results.stored import result_of
from robfast.sitting import Sitting
from robfast.tuning.options import parse_tuning
from robfast.tuning.tuner import Tuner
from robfast.workers import Workers

Images: TypeAlias = Tensor | ArrayLike | Dataset[Any] | DataLoader[Any] | Source
FolderName: TypeAlias = str | PathLike[str]


class Evaluator:
    """`evaluate` with everything but the model fixed, for use after each epoch of training.

    Called again on the same model, it reads the current weights into the tuned copy that it kept.
    """

    def __init__(
        self,
        images: Images,
        labels: Tensor | ArrayLike | None = None,
        eps: float | str = 8 / 255,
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
    ) -> None:
        settings.check_norm(norm)
        if trace not in (False, True, "full"):
            raise InputError(f"trace must be False, True or 'full', not {trace!r}")
        self._trace = trace
        pixels = images.bounds if isinstance(images, Source) else settings.parse_bounds(bounds)
        self._eps, self._attacks = settings.parse_eps(eps, pixels), cascade(attack, effort)
        self._seed, self._normalisation = (
            settings.check_seed(seed),
            settings.parse_normalisation(mean, std),
        )
        if batch_size is not None:
            batch_size = settings.check_whole("batch_size", batch_size, 1, 2**20)
        self._batch_size, self._pinned = batch_size, parse_tuning(tune)
        self._device = None if device is None else settings.parse_device(device)
        self._workers = Workers(distributed)
        self._source = as_source(images, labels, self._workers, pixels)
        self._backend, self._progress = backend, progress and self._workers.rank == 0
        self.free()

    def free(self) -> None:
        """Drop the tuned copy and its compiled code. The next call tunes again."""
        self._tuner = Tuner(self._pinned)
        self._batch = BatchSize(self._batch_size) if self._batch_size else None
        self._tuned_for: tuple[weakref.ref[nn.Module], torch.device] | None = None

    def __call__(
        self,
        model: Model,
        *,
        out: FolderName | None = None,
        keep_images: bool = True,
        survivors_of: FolderName | None = None,
        provenance: dict[str, Any] | None = None,
    ) -> Result:
        started = time.perf_counter()
        if out is None and (self._workers.count > 1 or not keep_images):
            raise InputError(
                "several workers, or leaving out images, need a results folder (--out)"
            )
        if out is not None and self._trace:
            raise InputError("a results folder keeps no trace; leave out one of trace and out")
        model, source = unwrapped(model), self._source
        (job, picks_batch_size), rows = self._job(model), min(self._batch_size or 2, 2)
        folder = None if out is None else Path(out)

        def own_identity() -> dict[str, Any]:
            return self._settings() | stored_identity(model, source, job.attacks, keep_images)

        earlier = None if survivors_of is None else Earlier(Path(survivors_of), own_identity())

        def identity() -> dict[str, Any]:
            return own_identity() | {"survivors_of": earlier and earlier.folder.identity}

        with adapted(model, source, job.device, self._normalisation, rows) as (probe, classes):
            check_classes(classes, source.labels, job.attacks)
            subject = examine(probe, source.bounds)
            sitting = Sitting(
                subject, source, job, self._tuner, self._workers, picks_batch_size, classes
            )
            described = (
                (provenance or {}) | self._provenance(job, classes) | environment(job.device)
            )
            described["sitting"] = self._workers.lead(lambda: uuid4().hex)
            opening = (
                folder_ledger(folder, identity(), described, self._workers)
                if folder
                else memory_ledger(identity, described)
            )
            with opening as ledger, progress_bar(len(source), self._progress) as show:
                todo = [index for index in range(len(source)) if index not in ledger.finished]
                for records in self._records(sitting, todo, earlier):
                    if records:
                        described |= self._provenance(job, classes)
                    ledger.add(records)
                    show(*ledger.progress(self._workers.count))
        if folder:
            result = result_of(finished_folder(folder), lambda: source)
        else:
            records = sorted(ledger.records, key=lambda record: record.id)
            found = {r.id: r.adversarial for r in records if r.adversarial is not None}
            how = self._settings() | self._provenance(job, classes)
            result = collect(records, how, time.perf_counter() - started, lambda: source, found)
            result = replace(result, trace=None if job.trace is None else in_order(job.trace))
        self._report(result)
        return result

    def _job(self, model: Model) -> tuple[Job, bool]:
        """And whether its batch size is still to be chosen."""
        source, length = self._source, self._source.shape.numel()
        device = self._device or device_of(model) or source.device
        tuned_for = (weakref.ref(model), device) if isinstance(model, nn.Module) else None
        if tuned_for != self._tuned_for:
            self.free()
            self._tuned_for = tuned_for
        picks_batch_size = self._batch is None
        self._batch = self._batch or BatchSize(first_batch_size(length))
        backend = dispatch.resolve(self._backend, device, length)
        # So that examples are within eps of the images as they were given, too.
        eps = max(self._eps - source.rounding, 0)
        job = Job(self._attacks, eps, self._seed, device, self._batch, backend)
        if self._trace:
            job = replace(job, trace=[], stops_at_success=self._trace != "full")
        return job, picks_batch_size

    def _records(
        self, sitting: Sitting, todo: list[int], earlier: Earlier | None
    ) -> Iterator[list[Record]]:
        if earlier:
            settled = [index for index in todo if earlier.is_settled(index)]
            yield from ([earlier.settled(index)] for index in self._workers.share(settled))
            todo = [index for index in todo if not earlier.is_settled(index)]
        for records in sitting.run(todo) if todo else ():
            if earlier:
                for record in records:
                    record.extend(earlier.record(record.id))
            yield records

    def _settings(self) -> dict[str, Any]:
        chosen = {"eps": self._eps, "attacks": list(map(repr, self._attacks)), "seed": self._seed}
        return chosen | pixel_settings(self._normalisation, self._source.bounds)

    def _provenance(self, job: Job, classes: int) -> dict[str, Any]:
        return {
            "classes": classes,
            "device": str(job.device),
            "backend": job.backend,
            "batch_size": job.batch.rows,
            "tuning": str(self._tuner.tuning),
        }

    def _report(self, result: Result) -> None:
        if self._tuner.skipped:
            print(f"note: skipped {self._tuner.skipped[-1]}", file=sys.stderr)
        for warning in result.warnings if self._workers.rank == 0 else ():
            print(f"warning: {warning}", file=sys.stderr)


def evaluate(
    model: Model,
    images: Images,
    labels: Tensor | ArrayLike | None = None,
    eps: float | str = 8 / 255,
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
) -> Result:
    """Measure the model's accuracy under L∞ perturbations of size `eps`.

    `images` have pixels in [0, 1], or within `bounds`, and `eps` is in the same units. `model` maps
    a batch of them to logits; with `mean` and `std`, it is given (pixels − mean) / std. A Dataset
    or a DataLoader needs no `labels`.

    `attack` is a name, a configured attack, or a list in which each attack gets the survivors of
    the one before. `effort` is the race's: "fast", "standard" (the default) or "thorough". `tune`
    is "auto", "off" or an earlier result's `tuning`. `device` defaults to the model's, and
    `backend` and `batch_size` to the fastest there.

    With `out`, records go to that folder as they finish, and the same call resumes there.
    `survivors_of` is an earlier folder, whose successes stand. `distributed` shares the job among
    all the processes of a torchrun.

    `trace` records every pass in `result.trace`. With "full", a search goes on after its success.
    """
    evaluator = Evaluator(
        images,
        labels,
        eps,
        attack,
        seed,
        effort=effort,
        mean=mean,
        std=std,
        bounds=bounds,
        norm=norm,
        tune=tune,
        batch_size=batch_size,
        device=device,
        backend=backend,
        progress=progress,
        distributed=distributed,
        trace=trace,
    )
    return evaluator(model, out=out, keep_images=keep_images, survivors_of=survivors_of)

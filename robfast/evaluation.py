"""`Evaluator` and `evaluate`: check the inputs, open the ledger, and run a sitting."""

import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robfast import inputs
from robfast.attacks import AttackSpec, cascade
from robfast.borrowing import borrowed, device_of, on_device, unwrapped
from robfast.data.sources import Source, as_source
from robfast.engine.batching import BatchSize, first_batch_size
from robfast.engine.job import Job, Record
from robfast.engine.passes import Model
from robfast.errors import InputError
from robfast.kernels import dispatch
from robfast.progress import progress_bar
from robfast.results.carry import Earlier
from robfast.results.identity import ATTACK_REVISION, environment, weights_digest
from robfast.results.ledger import Ledger, finished_folder, folder_ledger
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
        norm: str = "Linf",
        tune: str = "auto",
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        backend: str | None = None,
        progress: bool = False,
        distributed: bool = False,
    ) -> None:
        inputs.check_norm(norm)
        self._eps, self._attacks = inputs.parse_eps(eps), cascade(attack, effort)
        self._seed = inputs.check_seed(seed)
        if batch_size is not None:
            batch_size = inputs.check_whole("batch_size", batch_size, 1, 2**20)
        self._batch_size, self._pinned = batch_size, parse_tuning(tune)
        self._device = None if device is None else inputs.parse_device(device)
        self._workers = Workers(distributed)
        self._source = as_source(images, labels, self._workers)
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
        sitting, source = self._sitting(model), self._source
        identity = self._settings()
        if out is not None or survivors_of is not None:
            identity |= self._stored_identity(sitting.model, keep_images)
        earlier = None if survivors_of is None else Earlier(Path(survivors_of), identity)
        identity["survivors_of"] = earlier and earlier.folder.identity
        described = (provenance or {}) | self._provenance(sitting.job)
        if out is not None:
            described |= environment(sitting.job.device)
            described["sitting"] = self._workers.lead(lambda: uuid4().hex)
        opening = (
            nullcontext(Ledger({}, None))
            if out is None
            else folder_ledger(Path(out), identity, described, self._workers)
        )
        with opening as ledger, progress_bar(len(source), self._progress) as show:
            todo = [index for index in range(len(source)) if index not in ledger.finished]
            with borrowed(sitting.model, sitting.job.device):
                for records in self._records(sitting, todo, earlier):
                    described |= self._provenance(sitting.job)
                    ledger.add(records)
                    show(*ledger.progress(self._workers.count))
        if out is None:
            records = sorted(ledger.records, key=lambda record: record.id)
            found = {r.id: r.adversarial for r in records if r.adversarial is not None}
            settings = self._settings() | self._provenance(sitting.job)
            result = collect(
                records, settings, time.perf_counter() - started, lambda: source, found
            )
        else:
            result = result_of(finished_folder(Path(out)), lambda: source)
        self._report(result)
        return result

    def _sitting(self, model: Model) -> Sitting:
        if not callable(model):
            raise InputError(
                f"the model must be a module or a function, not {type(model).__name__}"
            )
        model, length = unwrapped(model), self._source.shape.numel()
        device = self._device or device_of(model) or self._source.device
        tuned_for = (weakref.ref(model), device) if isinstance(model, nn.Module) else None
        if tuned_for != self._tuned_for:
            self.free()
            self._tuned_for = tuned_for
        picks_batch_size = self._batch is None
        self._batch = self._batch or BatchSize(first_batch_size(length))
        backend = dispatch.resolve(self._backend, device, length)
        job = Job(self._attacks, self._eps, self._seed, device, self._batch, backend)
        model = on_device(model, device)
        return Sitting(model, self._source, job, self._tuner, self._workers, picks_batch_size)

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
        return {"eps": self._eps, "attacks": list(map(repr, self._attacks)), "seed": self._seed}

    def _stored_identity(self, model: Model, keep_images: bool) -> dict[str, Any]:
        return {
            "weights": weights_digest(model),
            "data": self._source.digest,
            "n": len(self._source),
            "shape": list(self._source.shape),
            "revision": ATTACK_REVISION,
            "images": keep_images,
        }

    def _provenance(self, job: Job) -> dict[str, Any]:
        return {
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
    norm: str = "Linf",
    tune: str = "auto",
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    progress: bool = False,
    distributed: bool = False,
    out: FolderName | None = None,
    keep_images: bool = True,
    survivors_of: FolderName | None = None,
) -> Result:
    """Measure the model's accuracy under L∞ perturbations of size `eps`.

    `images` have pixels in [0, 1], and `model` maps a batch of them to logits. A Dataset or a
    DataLoader needs no `labels`. `attack` is a name, a configured attack, or a list in which each
    attack gets the survivors of the one before. `effort` is the race's: "fast", "standard" (the
    default) or "thorough". `tune` is "auto", "off" or an earlier result's `tuning`. `device`
    defaults to the model's, and `backend` and `batch_size` to the fastest there.

    With `out`, records go to that folder as they finish, and the same call resumes there.
    `survivors_of` is an earlier folder, whose successes stand. `distributed` shares the job among
    all the processes of a torchrun.
    """
    evaluator = Evaluator(
        images,
        labels,
        eps,
        attack,
        seed,
        effort=effort,
        norm=norm,
        tune=tune,
        batch_size=batch_size,
        device=device,
        backend=backend,
        progress=progress,
        distributed=distributed,
    )
    return evaluator(model, out=out, keep_images=keep_images, survivors_of=survivors_of)

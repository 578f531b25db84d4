"""`Evaluator` and `evaluate`: classify the clean images, tune, and attack the correct ones."""

import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from robfast import inputs
from robfast.attacks import AttackSpec, cascade
from robfast.attacks.fab import FAB
from robfast.borrowing import borrowed, device_of, on_device, unwrapped
from robfast.clean import CleanPass, classify
from robfast.engine.batching import BatchSize, best_batch_size, first_batch_size
from robfast.engine.job import Job, Models, Record
from robfast.engine.loop import Engine
from robfast.engine.passes import Model
from robfast.errors import InputError
from robfast.fab import fab_targeted
from robfast.kernels import dispatch
from robfast.progress import progress_bar
from robfast.result import Result, collect
from robfast.tuning.options import parse_tuning
from robfast.tuning.tuner import Tuner

FORWARDS_PER_GRADIENT = 2.5  # in time


class Evaluator:
    """`evaluate` with everything but the model fixed, for use after each epoch of training.

    Called again on the same model, it reads the current weights into the tuned copy that it kept.
    """

    def __init__(
        self,
        images: Tensor | ArrayLike,
        labels: Tensor | ArrayLike,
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
    ) -> None:
        inputs.check_norm(norm)
        self._images = inputs.check_images(images)
        self._labels = inputs.check_labels(labels, len(self._images))
        self._eps, self._attacks = inputs.parse_eps(eps), cascade(attack, effort)
        self._seed = inputs.check_whole("seed", seed, 0, 2**63 - 1)
        if batch_size is not None:
            batch_size = inputs.check_whole("batch_size", batch_size, 1, 2**20)
        self._batch_size, self._pinned = batch_size, parse_tuning(tune)
        self._device = None if device is None else inputs.parse_device(device)
        self._backend, self._progress = backend, progress
        self.free()

    def free(self) -> None:
        """Drop the tuned copy and its compiled code. The next call tunes again."""
        self._tuner = Tuner(self._pinned)
        self._batch = BatchSize(self._batch_size) if self._batch_size else None
        self._tuned_for: tuple[weakref.ref[nn.Module], torch.device] | None = None

    def __call__(self, model: Model) -> Result:
        started = time.perf_counter()
        if not callable(model):
            raise InputError(
                f"the model must be a module or a function, not {type(model).__name__}"
            )
        model, images = unwrapped(model), self._images
        device = self._device or device_of(model) or images.device
        identity = (weakref.ref(model), device) if isinstance(model, nn.Module) else None
        if identity != self._tuned_for:
            self.free()
            self._tuned_for = identity
        backend = dispatch.resolve(self._backend, device, images[0].numel())
        model = on_device(model, device)
        records = [Record(index, forwards=1) for index in range(len(images))]  # the clean pass
        with borrowed(model, device), progress_bar(len(images), self._progress) as show:
            first = self._batch or BatchSize(first_batch_size(images[0]))
            clean = classify(model, images, self._labels, device, first)
            inputs.check_classes(clean.logits.shape[1], self._attacks)
            if self._batch is None:
                self._batch = BatchSize(best_batch_size(images[0], clean.layer_bytes, device))
            job = Job(self._attacks, self._eps, self._seed, device, self._batch, backend)
            for done, standing in self._attack(model, clean, job, records):
                show(done, standing)
        seconds = time.perf_counter() - started
        result = collect(records, clean.correct, images, job, str(self._tuner.tuning), seconds)
        if self._tuner.skipped:
            print(f"note: skipped {self._tuner.skipped[-1]}", file=sys.stderr)
        for warning in result.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        return result

    def _tune(self, model: Model, clean: CleanPass, job: Job, ids: list[int]) -> Models:
        passes = len(ids) * sum(attack.usual_gradients for attack in job.attacks)
        seconds = passes * FORWARDS_PER_GRADIENT * clean.seconds
        rows = ids[: job.batch.rows]
        return self._tuner.models(
            model, self._images[rows], self._labels[rows], job, passes, seconds
        )

    def _attack(
        self, model: Model, clean: CleanPass, job: Job, records: list[Record]
    ) -> Iterator[tuple[int, int]]:
        """Fills in the records. Yields the samples finished, and those not broken so far."""
        ids = clean.correct.nonzero()[:, 0].tolist()
        if not ids or job.eps == 0:
            return
        models = self._tune(model, clean, job, ids)
        records[ids[0]].forwards += self._tuner.forwards
        records[ids[0]].backwards += self._tuner.backwards
        for is_fab, attacks in groupby(job.attacks, lambda attack: isinstance(attack, FAB)):
            stage, part = fab_targeted if is_fab else Engine, replace(job, attacks=list(attacks))
            done, standing = len(records) - len(ids), len(ids)
            for finished in stage(models, self._images, self._labels, clean.logits, ids, part):
                for record in finished:
                    records[record.id].extend(record)
                    done, standing = done + 1, standing - (record.adversarial is not None)
                yield done, standing
            if not (ids := [index for index in ids if records[index].adversarial is None]):
                return


def evaluate(
    model: Model,
    images: Tensor | ArrayLike,
    labels: Tensor | ArrayLike,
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
) -> Result:
    """Measure the model's accuracy under L∞ perturbations of size `eps`.

    `images` have pixels in [0, 1], and `model` maps a batch of them to logits. `attack` is a name,
    a configured attack, or a list in which each attack gets the survivors of the one before.
    `effort` is the race's: "fast", "standard" (the default) or "thorough". `tune` is "auto", "off"
    or an earlier result's `tuning`. `device` defaults to the model's, and `backend` and
    `batch_size` to the fastest there.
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
    )
    return evaluator(model)

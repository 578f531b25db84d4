"""`evaluate`: check the inputs, classify the clean images, attack the correct ones."""

import sys
import time
from dataclasses import replace
from itertools import groupby

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robfast import inputs
from robfast.attacks import AttackSpec, cascade
from robfast.attacks.fab import FAB
from robfast.borrowing import borrowed, device_of, on_device
from robfast.clean import classify
from robfast.engine.job import Job, Record
from robfast.engine.loop import Engine
from robfast.engine.passes import Model
from robfast.errors import InputError
from robfast.fab import fab_targeted
from robfast.findings import audit_of, warnings_of
from robfast.kernels import dispatch
from robfast.progress import progress_bar
from robfast.result import Result
from robfast.verdict import Verdict

BATCH_PIXELS = 2**21  # of a default batch: 13 ImageNet images
LARGEST_DEFAULT_BATCH = 256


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
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Result:
    """Measure the model's accuracy under L∞ perturbations of size `eps`.

    `images` have pixels in [0, 1], and `model` maps a batch of them to logits. `attack` is a name,
    a configured attack, or a list in which each attack gets the survivors of the one before.
    `effort` is the race's: "fast", "standard" (the default) or "thorough".
    `device` defaults to the model's, and `backend` to the fastest there.
    """
    started = time.perf_counter()
    if not callable(model):
        raise InputError(f"the model must be a module or a function, not {type(model).__name__}")
    inputs.check_norm(norm)
    pixels = inputs.check_images(images)
    classes = inputs.check_labels(labels, len(pixels))
    place = inputs.parse_device(device or device_of(model) or pixels.device)
    length = pixels[0].numel()
    if batch_size is None:
        batch_size = min(max(BATCH_PIXELS // length, 1), LARGEST_DEFAULT_BATCH)
    job = Job(
        attacks=cascade(attack, effort),
        eps=inputs.parse_eps(eps),
        seed=inputs.check_whole("seed", seed, 0, 2**63 - 1),
        device=place,
        batch_size=inputs.check_whole("batch_size", batch_size, 1, 2**20),
        backend=dispatch.resolve(backend, place, length),
    )
    model = on_device(model, place)
    records = [Record(index, forwards=1) for index in range(len(pixels))]  # the clean pass
    with borrowed(model, place), progress_bar(len(pixels), progress) as show:
        logits, verdicts = classify(model, pixels, classes, job)
        clean = verdicts <= Verdict.TIED
        ids = clean.nonzero()[:, 0].tolist() if job.eps > 0 else []
        for is_fab, attacks in groupby(job.attacks, lambda attack: isinstance(attack, FAB)):
            stage = fab_targeted if is_fab else Engine
            done, standing = len(pixels) - len(ids), len(ids)
            part = replace(job, attacks=list(attacks))
            for finished in stage(model, pixels, classes, logits, ids, part) if ids else ():
                for record in finished:
                    records[record.id].extend(record)
                    done, standing = done + 1, standing - (record.adversarial is not None)
                show(done, standing)
            ids = [index for index in ids if records[index].adversarial is None]
    result = collect(records, clean, pixels, job, time.perf_counter() - started)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return result


def collect(
    records: list[Record], clean: Tensor, images: Tensor, job: Job, seconds: float
) -> Result:
    audit = audit_of(records)
    return Result(
        clean=clean,
        robust=clean & torch.tensor([record.adversarial is None for record in records]),
        thin=torch.tensor([record.thin for record in records]),
        forwards=torch.tensor([record.forwards for record in records]),
        backwards=torch.tensor([record.backwards for record in records]),
        audit=audit,
        warnings=warnings_of(records, audit),
        eps=job.eps,
        seconds=seconds,
        _settings={
            "attacks": [repr(attack) for attack in job.attacks],
            "seed": job.seed,
            "device": str(job.device),
            "backend": job.backend,
            "batch_size": job.batch_size,
        },
        _images=images,
        _found={r.id: r.adversarial for r in records if r.adversarial is not None},
    )

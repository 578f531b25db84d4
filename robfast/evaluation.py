"""`evaluate`: check the inputs, classify the clean images, attack the correct ones."""

import time
from collections.abc import Iterable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robfast import inputs
from robfast.attacks import AttackSpec, cascade
from robfast.borrowing import borrowed, device_of, on_device
from robfast.clean import classify
from robfast.engine.job import Job, Record
from robfast.engine.loop import Engine
from robfast.engine.passes import Model
from robfast.errors import InputError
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
    attack: AttackSpec = "cr",
    seed: int = 0,
    *,
    norm: str = "Linf",
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Result:
    """Measure the model's accuracy under L∞ perturbations of size `eps`.

    `images` have pixels in [0, 1], and `model` maps a batch of them to logits. `attack` is a name,
    a configured attack, or a list in which each attack gets the survivors of the one before.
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
        attacks=cascade(attack),
        eps=inputs.parse_eps(eps),
        seed=inputs.check_whole("seed", seed, 0, 2**63 - 1),
        device=place,
        batch_size=inputs.check_whole("batch_size", batch_size, 1, 2**20),
        backend=dispatch.resolve(backend, place, length),
    )
    model = on_device(model, place)
    records: list[Record] = []
    with borrowed(model, place), progress_bar(len(pixels), progress) as show:
        logits, verdicts = classify(model, pixels, classes, job)
        clean = verdicts <= Verdict.TIED
        ids = clean.nonzero()[:, 0].tolist()
        standing = len(ids)
        if ids and job.eps > 0:
            for finished in Engine(model, pixels, classes, logits, ids, job):
                records += finished
                standing -= sum(record.adversarial is not None for record in finished)
                show(len(pixels) - len(ids) + len(records), standing)
    return collect(records, clean, pixels, job, time.perf_counter() - started)


def collect(
    records: Iterable[Record], clean: Tensor, images: Tensor, job: Job, seconds: float
) -> Result:
    ordered = [Record(index) for index in range(len(images))]
    for record in records:
        ordered[record.id] = record
    return Result(
        clean=clean,
        robust=clean & torch.tensor([record.adversarial is None for record in ordered]),
        thin=torch.tensor([record.thin for record in ordered]),
        forwards=torch.tensor([1 + record.forwards for record in ordered]),  # with the clean pass
        backwards=torch.tensor([record.backwards for record in ordered]),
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
        _found={r.id: r.adversarial for r in ordered if r.adversarial is not None},
    )

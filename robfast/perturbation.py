"""`perturb`: an attack as a tool, for training and transfer. See docs/perturb.md."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from robfast.attacks import AttackSpec, cascade
from robfast.attacks.pgd import PGD
from robfast.core.errors import InputError
from robfast.core.goal import UNTARGETED, MarginFunction, parse_goal
from robfast.core.randomness import seed_from
from robfast.core.record import Record
from robfast.core.settings import Numbers, check_seed, parse_normalisation
from robfast.core.threat import parse_threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.checks import as_pixels, as_tensor
from robfast.data.sources import TensorSource
from robfast.engine.aim import aiming
from robfast.engine.job import Job, OwnLoss
from robfast.engine.lockstep import highest_points
from robfast.kernels import dispatch
from robfast.model.batching import BatchSize
from robfast.model.behaviour import CheckedModel
from robfast.model.borrowing import borrowed, device_of, unwrapped
from robfast.model.outputs import check_classes
from robfast.model.passes import Objective
from robfast.pipeline.acquaintance import Acquaintance, known, meet
from robfast.pipeline.search import Runtime, Search
from robfast.tuning.tuner import Tuner

USUAL_ATTACK = PGD(steps=10)
FEWEST_TUNED_PASSES = 300  # in one call; with fewer, copying the weights costs what the copy saves


@lru_cache(1)
def calls_under(initial_seed: int) -> "count[int]":
    return count()


def noise_key(seed: int | None) -> int:
    """Without a seed it follows `torch.manual_seed` and the calls since, and draws nothing."""
    initial = torch.initial_seed()
    calls = calls_under(initial)
    key = (initial, next(calls)) if seed is None else check_seed(seed)
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return seed_from((key, rank), 7)


def own_loss(loss: Callable[..., Tensor], model: Model, clean: Tensor, labels: Tensor) -> OwnLoss:
    parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    with torch.no_grad():
        more = [model(clean.clone()).float().clone()] if len(needed) > 2 else []

    def of_rows(logits: Tensor, ids: Tensor) -> Tensor:
        values = loss(logits, labels[ids], *(rows[ids] for rows in more))
        if not (isinstance(values, Tensor) and values.shape == ids.shape):
            raise InputError("the loss must return one number per image; use reduction='none'")
        return values.float()

    return of_rows


def in_lockstep(
    job: Job, attack: PGD, model: CheckedModel, met: Acquaintance, clean: Tensor, labels: Tensor
) -> Tensor:
    if not model.gradient.exists:
        raise InputError("the model has no gradient; use the attack 'race' or 'square'")
    form, device, length = model.exact, clean.device, clean[0].numel()
    passes, ids = len(clean) * attack.steps * attack.runs, torch.arange(len(clean), device=device)
    repays = (
        device.type == "cpu"
        and passes >= FEWEST_TUNED_PASSES
        and not torch.is_autocast_enabled("cpu")
    )
    if repays or met.tuner.pinned:
        form = met.fastest(model, clean, labels, job.threat.typical_change(length))
    loss = attack.plan.loss
    if own := job.loss:
        loss = lambda logits, *_: own(logits, ids)  # noqa: E731
    elif job.goal is not UNTARGETED:
        form = aiming(job.goal, form, model.classes, labels, ids)
    backend = dispatch.resolve(None, device, length, job.takes_thresholds)
    objective = Objective([(loss, len(clean))], labels, labels)
    return highest_points(form, clean, objective, attack, job.threat, job.seed, backend)


def on_the_engine(job: Job, model: CheckedModel, clean: Tensor, labels: Tensor) -> Tensor:
    source, device = TensorSource(clean, labels, job.threat.bounds), clean.device
    backend = dispatch.resolve(None, device, clean[0].numel(), job.takes_thresholds)
    runtime = Runtime(device, backend, BatchSize(len(clean)), Tuner("off"), Workers())
    search, points = Search(job, model, source, runtime), clean.clone()
    records = [Record(*pair) for pair in enumerate(source.labels.tolist())]
    for stage in (search.clean_pass, search.attack):
        for _ in stage(records):
            pass
    for record in records:
        if record.adversarial is not None:
            points[record.id] = record.adversarial
    return points


def perturb(
    model: Model,
    images: Tensor | ArrayLike,
    labels: Tensor | ArrayLike,
    eps: float | str | Tensor,
    attack: AttackSpec = USUAL_ATTACK,
    seed: int | None = None,
    *,
    norm: str = "Linf",
    loss: Callable[..., Tensor] | None = None,
    target: Tensor | ArrayLike | None = None,
    top: int | None = None,
    reject: int | None = None,
    margin: MarginFunction | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    bounds: Any = None,
    levels: int | None = None,
    tune: str = "auto",
) -> Tensor:
    """The point of highest loss that the attack finds for each image of one batch, in float32 and
    on the images' device. No success ends the attack, and none is verified.

    `loss(logits, labels)` or `loss(logits, labels, clean_logits)` gives a value for each image, in
    place of the attack's own. The noise is new at each call, unless there is a `seed`, and differs
    between ranks. The other arguments are as in `evaluate`.
    """
    threat, given = parse_threat(eps, bounds, norm, levels), as_tensor("images", images)
    home = images.device if isinstance(images, Tensor) else given.device
    model, normalisation = unwrapped(model), parse_normalisation(mean, std)
    device = device_of(model) or given.device
    attacks, goal = (
        cascade(attack, None, threat.norm),
        parse_goal(len(given), target, top, reject, margin),
    )
    if loss and not (len(attacks) == 1 and attacks[0].has_one_loss and goal is UNTARGETED):
        raise InputError(
            "a loss of your own needs one of FGSM, PGD, APGD, ACG and Square, and no other goal"
        )
    job = Job(threat, tuple(attacks), noise_key(seed), goal=goal, perturbs=True)

    key = given.shape[1:], device, normalisation, tune, getattr(model, "__func__", None)
    # Checking the numbers in a GPU's tensor waits for it, so there only the first batch is checked.
    if (met := known(model).get(key)) is None or given.is_cpu:
        source = TensorSource(given, labels, threat.bounds)
        met = known(model)[key] = met or meet(model, source, device, normalisation, tune)
        check_classes(met.classes, source, met.settings.head.lone is not None)
        goal.classes(met.classes)
        if threat.region:
            threat.region.check(source.shape)
            threat.region.check_images(as_pixels(given, threat.bounds), threat.eps, threat.bounds)
        job = replace(job, threat=threat.less_rounding(source.rounding, source.shape.numel()))
        labels = source.labels

    with borrowed(model, device, is_exact=False) as borrowing_callees, borrowing_callees():
        clean = as_pixels(given.to(device), threat.bounds).contiguous()
        classes = as_tensor("labels", labels).to(device).clone()
        classes = (classes.argmax(1) if classes.numel() > len(clean) else classes.flatten()).long()
        ready = met.checked(model, device)
        job = replace(job, loss=loss and own_loss(loss, ready.judge, clean, classes))
        if len(attacks) == 1 and isinstance(attacks[0], PGD):
            return in_lockstep(job, attacks[0], ready, met, clean, classes).to(home)
        return on_the_engine(job, ready, clean, classes).to(home)

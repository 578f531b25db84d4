"""`perturb`: an attack as a tool, for training and transfer. See docs/perturb.md.

It keeps nothing between calls, so what it attacks is the model as it is now."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from robfast.attacks import AttackSpec
from robfast.attacks.pgd import PGD
from robfast.core.config import PERTURB, Config, options_of, with_options
from robfast.core.errors import InputError, RobfastWarning
from robfast.core.objective import Objective
from robfast.core.randomness import generators_kept, seed_from, seed_generators
from robfast.core.record import Record
from robfast.core.settings import check_seed, parse_normalisation
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.checks import as_tensor
from robfast.engine.batched_pgd import highest_points
from robfast.engine.job import Job
from robfast.model.batching import BatchSize
from robfast.model.borrowing import device_of, unwrapped
from robfast.model.runner import ModelRunner, prepare
from robfast.pipeline.setup import set_up
from robfast.pipeline.stages import Runtime, Stages, fitted, through
from robfast.stop_rules import WorstPoint
from robfast.tuning.tuner import Tuner

USUAL_ATTACK = PGD(steps=10)


class OwnLoss(Objective):
    """The caller's loss, of the model's own outputs."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.clean_outputs = function, list[Tensor]()
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        needed = (p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.takes_clean_outputs = sum(needed) > 2

    def margins(self, outputs: Tensor, labels: Tensor, *clean: Tensor) -> Tensor:
        values = self.function(outputs, labels, *clean)
        if not (isinstance(values, Tensor) and values.shape == outputs.shape[:1]):
            raise InputError("the loss must return one number per image; use reduction='none'")
        return -values.float()

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        margins = self.margins(outputs, labels, *(rows[ids] for rows in self.clean_outputs))
        return torch.stack([torch.zeros_like(margins), -margins], 1)


def noise_key(seed: int | None) -> int:
    """Without a seed it is drawn from torch's global generator."""
    key = int(torch.randint(2**62, (), device="cpu")) if seed is None else check_seed(seed)
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return seed_from((key, rank), 7)


def check_gradient(model: ModelRunner) -> None:
    model.check_gradient()
    if model.gradient.is_fault:
        raise InputError(f"the model's backward pass fails: {model.gradient.error}")
    if model.gradient.exists and not model.gradient.has_slope:
        message = "The model's gradient is zero on the first image. If it hides its gradient, "
        warnings.warn(message + "only the attack 'race' sees through that.", RobfastWarning, 4)


def worst_points(job: Job, model: ModelRunner, clean: Tensor, tune: str) -> Tensor:
    if len(job.attacks) == 1 and isinstance(attack := job.attacks[0], PGD):
        if not model.gradient.exists:
            raise InputError("the model has no gradient; use the attack 'race' or 'square'")
        job = fitted(job, model)
        Tuner(tune).speed_up_once(model, job.threat, len(clean) * attack.steps * attack.runs)
        return highest_points(job, attack, model, clean)
    runtime = Runtime(job.backend(None, model.device, clean.shape[1:]), Tuner("off"), Workers())
    stages, points = Stages(job, model, runtime), clean.clone()
    records = [Record(*pair) for pair in enumerate(model.source.labels.tolist())]
    for done in through([stages.clean_pass, stages.attack], records):
        for record in done:
            if record.adversarial is not None:
                points[record.id] = record.adversarial
    return points


@with_options(options_of(PERTURB))
def perturb(
    model: Model,
    images: Tensor | ArrayLike,
    labels: Tensor | ArrayLike,
    eps: float | str | Tensor,
    attack: AttackSpec = USUAL_ATTACK,
    seed: int | None = None,
    *,
    loss: Callable[..., Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """The point of highest loss that the attack finds for each image of one batch, in float32 and
    on the images' device. No success ends the attack, and none is verified.

    `loss(outputs, labels)` or `loss(outputs, labels, clean_outputs)` gives a value for each image,
    in place of the attack's own. Without a `seed`, the noise comes from torch's global generator.
    It differs between ranks. The other arguments are as in `evaluate`.
    """
    config, given = Config(eps, attack, noise_key(seed), **options), as_tensor("images", images)
    if loss is not None:
        goals = config.target, config.top, config.reject, config.margin, config.task
        if any(goal is not None for goal in goals):
            raise InputError("a loss of your own takes the place of any other goal; leave one out")
        config = replace(config, task=OwnLoss(loss))
    job, source = set_up(config, given, labels, WorstPoint(), Workers())
    has_one_loss = len(job.attacks) == 1 and job.attacks[0].has_one_loss
    if loss is not None and not has_one_loss:
        raise InputError("a loss of your own needs one of FGSM, PGD, APGD, ACG and Square")
    job = replace(job, stop_rule=WorstPoint(by_loss=has_one_loss))

    device = device_of(unwrapped(model)) or given.device
    with ExitStack() as stack:
        if seed is not None:
            stack.enter_context(generators_kept(device))
            seed_generators(device, job.seed)
        runner = stack.enter_context(
            prepare(
                *(model, source, device, parse_normalisation(config.mean, config.std)),
                threat=job.threat,
                objective=job.objective,
                batch=BatchSize(len(source)),
                for_verdicts=False,
            )
        )
        check_gradient(runner)
        clean = source.whole().to(device).contiguous()
        if isinstance(own := job.objective, OwnLoss) and own.takes_clean_outputs:
            own.clean_outputs = [runner.outputs(clean).float().view(-1, *runner.probe.output_shape)]
        points = worst_points(job, runner, clean, config.tune)
    return points.to(images.device if isinstance(images, Tensor) else given.device)

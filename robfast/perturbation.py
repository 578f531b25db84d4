"""`perturb`: an attack as a tool, for training and transfer. See docs/perturb.md.

It keeps nothing between calls, so what it attacks is the model as it is now."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import cross_entropy

from robfast.attacks import AttackSpec
from robfast.attacks.fab import FAB, UntargetedFAB
from robfast.attacks.pgd import PGD
from robfast.attacks.race import Race
from robfast.core.config import PERTURB, Config, options_of, with_options
from robfast.core.errors import GradientUnavailable, InputError, RobfastWarning
from robfast.core.norms import is_by_element, parse_elements, threat_class
from robfast.core.objective import Objective
from robfast.core.randomness import seed_from, seed_generators
from robfast.core.record import Note, Record
from robfast.core.settings import check_function, check_seed, parse_normalisation
from robfast.core.sparse import Sparse
from robfast.core.tasks import Task, parse_task
from robfast.core.threat import left_the_ball
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.checks import as_tensor
from robfast.data.layouts import in_model_layout
from robfast.data.sources import Source
from robfast.engine.batched_pgd import highest_points
from robfast.engine.job import Job
from robfast.model.batching import BatchSize
from robfast.model.borrowing import device_behind, device_of, may_hide_a_gpu, unwrapped
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.pipeline.setup import set_up
from robfast.pipeline.stages import Runtime, Stages, fitted, through
from robfast.search.search_model import SearchModel
from robfast.stop_rules import WorstPoint
from robfast.tuning.tuner import Tuner

NO_RADIUS = 2.0**-100  # stands for 0, which a run cannot have
USUAL_ATTACK = PGD(steps=10)
# PGD's steps do not find the few pixels, or the one square, that are worth changing.
USUAL_SPARSE_ATTACK = Race(effort="fast")


class OwnLoss(Objective):
    """The caller's loss, of the model's own outputs."""

    is_graded = True

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.clean_outputs = function, list[Tensor]()
        self.takes_clean_outputs = False
        try:
            check_function("loss", function, "outputs", "labels")
        except InputError:
            check_function("loss", function, "outputs", "labels", "perhaps the clean outputs")
            self.takes_clean_outputs = True

    def margins(self, outputs: Tensor, labels: Tensor, *clean: Tensor) -> Tensor:
        values = self.function(outputs, labels, *clean)
        if not (isinstance(values, Tensor) and values.shape == outputs.shape[:1]):
            raise InputError("the loss must return one number per image; use reduction='none'")
        if outputs.requires_grad and torch.is_grad_enabled() and not values.requires_grad:
            message = "The loss has no gradient. Remove any detach, or use the attack 'square'."
            warnings.warn(message, RobfastWarning, 2)
        return -values.float()

    def scores(self, outputs: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        margins = self.margins(outputs, labels, *(rows[ids] for rows in self.clean_outputs))
        return torch.stack([torch.zeros_like(margins), -margins], 1)


def soft_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.shape != labels.shape:
        raise InputError(
            f"soft labels need the logits' shape {tuple(logits.shape)}, not {tuple(labels.shape)}"
        )
    return cross_entropy(logits, labels.to(logits), reduction="none")


def are_soft(labels: Tensor) -> bool:
    is_table = labels.ndim == 2 and labels.shape[1] > 1 and labels.is_floating_point()
    return is_table and not bool((labels.amax(1) == 1).all())


def radii_by_sample(eps: Any, images: Tensor) -> Tensor | None:
    """A vector that also fits the columns is left for `set_up` to refuse."""
    count, shape = len(images), tuple(eps.shape) if is_by_element(eps) else ()
    is_column = shape == (count, *[1] * (images.ndim - 1))
    if is_column or (shape == (count,) and images.shape[-1] != count):
        return parse_elements("eps", eps).flatten()
    return None


def with_radii(job: Job, source: Source, radii: Tensor) -> Job:
    if job.threat.region or any(isinstance(a, FAB | UntargetedFAB) for a in job.attacks):
        raise InputError("a radius for each sample takes no FAB, levels or bounds by element")
    for radius in set(radii.tolist()):
        job.threat.check_eps(radius, job.threat.bounds)
    eps = job.threat.less_rounding(source.rounding, source.shape).eps
    # A share times eps is rounded. It must not pass a radius, or fall short of a whole number.
    nudge = 2**-22 if job.threat.is_discrete else -(2**-22)
    shares = ((radii - radii.max() + eps) / eps * (1 + nudge)).clamp(max=1)
    return replace(job, radius_shares=shares.nan_to_num(0).clamp(min=NO_RADIUS).float().numpy())


def set_up_batch(
    config: Config, images: Tensor, labels: Any, loss: Callable[..., Tensor] | None
) -> tuple[Job, Source]:
    if labels is None:
        shape = (len(images), 0) if parse_task(config.task) else (len(images),)
        labels = torch.zeros(shape, dtype=torch.long, device="cpu")
    labels = as_tensor("labels", labels)
    goals = config.target, config.top, config.reject, config.margin, config.task
    has_goal = any(goal is not None for goal in goals)
    if loss is not None and has_goal:
        raise InputError("a loss of your own takes the place of any other goal; leave one out")
    is_soft = loss is None and not has_goal and are_soft(labels)
    if is_soft:
        loss = soft_cross_entropy
    if loss is not None:
        config = replace(config, task=OwnLoss(loss))
        labels = labels if labels.is_floating_point() else labels.long()
    radii = radii_by_sample(config.eps, images)
    if radii is not None:
        config = replace(config, eps=float(radii.max()))

    races = config.attack is USUAL_ATTACK and issubclass(threat_class(config.norm), Sparse)
    if races:
        config = replace(config, attack=USUAL_SPARSE_ATTACK)

    job, source = set_up(config, images, labels, WorstPoint(), Workers())
    has_one_loss = len(job.attacks) == 1 and job.attacks[0].has_one_loss
    if loss is not None and not (has_one_loss or races):
        what = "soft labels need" if is_soft else "a loss of your own needs"
        raise InputError(f"{what} one of FGSM, PGD, APGD, ACG and Square, and not a list")
    job = replace(job, stop_rule=WorstPoint(by_loss=has_one_loss, ends_at_success=races))
    return job if radii is None else with_radii(job, source, radii), source


def noise_key(seed: int | None) -> int:
    """Without a seed it is drawn from torch's global generator."""
    key = int(torch.randint(2**62, (), device="cpu")) if seed is None else check_seed(seed)
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return seed_from((key, rank), 7)


def check_gradient(judge: Judge) -> None:
    if judge.gradient.is_fault:
        raise InputError(f"the model's backward pass fails: {judge.gradient.error}")
    if judge.gradient.exists and not judge.gradient.has_slope:
        message = "The model's gradient is zero on the first image. If it hides its gradient, "
        warnings.warn(message + "only the attack 'race' sees through that.", RobfastWarning, 4)


def was_held_up(job: Job, record: Record) -> bool:
    if job.radius_shares is not None and job.radius_shares[record.id] == NO_RADIUS:
        return False
    had_other_attack = not record.notes.isdisjoint({Note.NO_GRADIENT, Note.NONFINITE_GRADIENT})
    has_no_slope = record.had_slope is False and not had_other_attack
    return has_no_slope or Note.NONFINITE_OUTPUT in record.notes


def warn_of_nan(held_up: int, images: int) -> None:
    if held_up:
        message = (
            f"The loss or its gradient is NaN or flat on {held_up} of {images} images, so they may "
            "not have been attacked. Look for a log, root or quotient of 0 or a negative number."
        )
        warnings.warn(message, RobfastWarning, 5)


def labelled_by_predictions(judge: Judge, clean: Tensor) -> Judge:
    predictions = judge.outputs(clean).argmax(1)
    if judge.annotations is not None:
        return replace(judge, annotations=predictions)
    judge.source.labels.copy_(predictions)
    return judge


def worst_points(job: Job, judge: Judge, clean: Tensor, tuner: Tuner) -> Tensor:
    attack = job.attacks[0]
    if len(job.attacks) == 1 and isinstance(attack, PGD):
        if not judge.gradient.exists:
            raise GradientUnavailable(
                "the model has no gradient", in_python="use the attack 'race' or 'square'"
            )
        job = fitted(job, judge)
        passes = len(clean) * attack.steps * attack.runs
        search = tuner.tuned_once(SearchModel.plain(judge), job.threat, passes)
        points, is_held_up = highest_points(job, attack, search, clean)
        warn_of_nan(int(is_held_up.sum()), len(clean))
        return points
    backend = job.backend(None, judge.device, clean.shape[1:])
    stages = Stages(job, judge, Runtime(backend, tuner, Workers()))
    records = [Record(index, label) for index, label in enumerate(judge.source.labels.tolist())]
    points = clean.clone()
    for done in through([stages.clean_pass, stages.attack], records):
        for record in done:
            if record.adversarial is not None:
                points[record.id] = record.adversarial
    warn_of_nan(sum(was_held_up(job, record) for record in records), len(clean))
    return points


@with_options(options_of(PERTURB))
def perturb(
    model: Model,
    images: Tensor | ArrayLike,
    labels: Tensor | ArrayLike | None,
    eps: float | str | Tensor,
    attack: AttackSpec = USUAL_ATTACK,
    seed: int | None = None,
    *,
    loss: Callable[..., Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """The point of highest loss that the attack finds for each image of one batch, in float32 and
    on the images' device. No success is verified, and none ends the attack.

    In L0 and for a patch, the default attack is the fast race, which does end at a success.

    `labels` may be rows of class probabilities, or None for the model's own predictions. `eps` may
    have a radius for each image.

    `loss(outputs, labels)` or `loss(outputs, labels, clean_outputs)` gives a value for each image,
    in place of the attack's own. Without a `seed`, the noise comes from torch's global generator.
    It differs between ranks. The other arguments are as in `evaluate`.
    """
    config = Config(eps, attack, noise_key(seed), **options)
    pixels = as_tensor("images", images)
    job, source = set_up_batch(config, pixels, labels, loss)
    tuner = Tuner(config.tune)
    device = device_of(unwrapped(model)) or pixels.device
    if may_hide_a_gpu(model, device):
        device = device_behind(model, source.read([0, 0]))
    with open_model(
        model,
        source,
        device,
        parse_normalisation(config.mean, config.std),
        purpose=Purpose.PERTURB,
        threat=job.threat,
        objective=job.objective,
        batch=BatchSize(len(source)),
        keeps_generators=seed is not None,
        has_labels=labels is not None,
    ) as judge:
        check_gradient(judge)
        if seed is not None:
            seed_generators(device, judge.probe.generators, job.seed)
        clean = source.whole().to(device).contiguous()
        if labels is None and not isinstance(job.objective, Task):
            judge = labelled_by_predictions(judge, clean)
        if isinstance(job.objective, OwnLoss) and job.objective.takes_clean_outputs:
            outputs = judge.outputs(clean).float().view(-1, *judge.probe.output_shape)
            job.objective.clean_outputs = [outputs]
        points = worst_points(job, judge, clean, tuner)
    if job.radius_shares is not None:
        stays = (job.radius_shares == NO_RADIUS).nonzero()[0].tolist()
        if stays:
            points[stays] = clean[stays]
    # The step kernels keep to the ball by construction, and a check would wait for the device.
    if job.threat.kernel is None and not job.threat.allows(points, clean).all():
        raise left_the_ball(job.threat)
    points = in_model_layout(points, source.channels_last)
    return points.to(images.device if isinstance(images, Tensor) else pixels.device)

"""Every entry point borrows and checks the user's model here, and gets its `Judge`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import Enum, auto

import torch
from torch import Tensor

from robfast.core import limits
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError
from robfast.core.norms import Linf
from robfast.core.objective import Objective
from robfast.core.randomness import generators_kept
from robfast.core.settings import Normalisation
from robfast.core.sparse import Sparse
from robfast.core.tasks import Segmentation, Task
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.data.layouts import check_layout_known
from robfast.data.sources import Source
from robfast.model.adapter import Adapter, Normalise
from robfast.model.batching import BatchSize, first_batch_size
from robfast.model.borrowing import BORROWING, borrowed, on_device, unwrapped
from robfast.model.chain_finding import chain_of
from robfast.model.gradients import GradientCheck, check_gradient, in_float32
from robfast.model.independence import check_still_steady, is_repeatable
from robfast.model.judge import FIRST_IMAGES, Judge
from robfast.model.onnx_model import check_levels, implied_access, implied_levels, to_levels
from robfast.model.precision import NO_TF32, callers_tf32
from robfast.model.probing import Probe, find_interface

CHECKED_ROWS = 3  # in the largest batch of the checks


class Purpose(Enum):
    """What the model is opened for, which decides the checks that apply."""

    ATTACK = auto()  # every check
    MEASURE = auto()  # verdicts on fixed images: every check but the gradient's
    PERTURB = auto()  # no verdicts: the gradient's check alone, in the caller's own precision
    INSPECT = auto()  # only to learn how it is called and what it returns


@contextmanager
def open_model(
    model: Model,
    source: Source,
    device: torch.device,
    normalisation: Normalisation | None = None,
    *,
    purpose: Purpose,
    threat: Threat | None = None,
    objective: Objective = WRONG_CLASS,
    batch: BatchSize | None = None,
    keeps_generators: bool = True,
    has_labels: bool = True,
    access: str | None = None,
) -> Iterator[Judge]:
    """On leaving, the model and torch's settings are as they were found."""
    check_arguments(model, source, normalisation)
    if isinstance(threat, Sparse):
        check_layout_known(source, threat.norm)
    scaling = normalisation
    if implied_levels(model):
        scaling = to_levels(source.bounds, normalisation)
        if threat and purpose is not Purpose.INSPECT:
            check_levels(threat)
    access = access or implied_access(model)
    batch = batch or BatchSize(first_batch_size(source.shape.numel()))
    rows = CHECKED_ROWS if batch.is_provisional else min(batch.rows, CHECKED_ROWS)
    model = unwrapped(model)
    with BORROWING, ExitStack() as undo:
        tf32 = callers_tf32(device) if purpose is Purpose.ATTACK else NO_TF32
        in_full_precision = purpose is not Purpose.PERTURB
        first_call = undo.enter_context(borrowed(model, device, in_full_precision))
        normalise = Normalise(*scaling).to(device) if scaling else None
        adapter = Adapter(
            on_device(model, device),
            normalise,
            source.channels_last,
            gives_maps=isinstance(objective, Segmentation),
        )
        probe = Probe(adapter, source, threat or Linf(0, source.bounds), device, rows)
        if keeps_generators:
            probe.generators = undo.enter_context(generators_kept(device))
        with first_call():
            find_interface(probe, objective, has_labels, access)

        annotations = source.annotations
        judge = Judge(
            user_model=model,
            model=adapter.as_given(),
            differentiable=adapter,
            probe=probe,
            normalisation=normalisation,
            objective=objective,
            annotations=None if annotations is None else annotations.to(device, copy=True),
            batch=batch,
            access=access,
            gradient=GradientCheck(exists=False),
            gives_verdicts=purpose in (Purpose.ATTACK, Purpose.MEASURE),
            is_random=False,
            callers_tf32=tf32,
        )
        if isinstance(objective, Task):
            judge = with_task_checked(judge, objective, purpose)
        yield checked(judge, purpose)
        check_still_steady(probe)


def check_arguments(model: Model, source: Source, normalisation: Normalisation | None) -> None:
    if not callable(model):
        raise InputError(f"the model must be a module or a function, not {type(model).__name__}")
    channels = source.shape[0]
    if normalisation and any(len(values) not in (1, channels) for values in normalisation):
        raise InputError(
            f"mean and std need one value, or one for each of the images' {channels} "
            f"channels, not {len(normalisation.mean)} and {len(normalisation.std)}"
        )


def checked(judge: Judge, purpose: Purpose) -> Judge:
    """Refuses a model that no verdict can rest on. Finds whether it is random, and its gradient."""
    if judge.gives_verdicts and not is_repeatable(judge.probe):
        if judge.access in ("scores", "labels"):
            raise InputError(
                "the model is random, and averaging would overrun the queries; leave out access"
            )
        judge = judge.as_random()
    if purpose is Purpose.ATTACK and judge.access == "gradients":
        return with_gradient_checked(judge, in_float32(judge.probe))
    if purpose is Purpose.PERTURB:
        return with_gradient_checked(judge, judge.differentiable)
    return judge


def with_gradient_checked(judge: Judge, differentiable: Adapter) -> Judge:
    if judge.is_random:
        differentiable.chain = chain_of(differentiable, judge.probe)
    gradient = check_gradient(differentiable, judge.probe)
    differentiable.detaches = not gradient.exists
    return replace(judge, differentiable=differentiable, gradient=gradient)


def shaped_outputs(judge: Judge, images: Tensor) -> Tensor:
    judge.passes.add(len(images))
    return judge.outputs(images).view(-1, *judge.probe.output_shape)


@torch.no_grad()
def check_reading(probe: Probe, task: Task) -> None:
    """Refuses probabilities that the task would read as logits."""
    refusal = task.refusal_of_probabilities(probe.output_shape)
    if refusal is None:
        return
    finder = probe.finder()
    if finder.gives_probabilities(probe.adapter.head):
        raise refusal
    finder.check_not_logarithms(probe.adapter.head)


def with_task_checked(judge: Judge, task: Task, purpose: Purpose) -> Judge:
    """Makes the labels if there are none, and checks them against the first outputs."""
    judge.batch.hold(max(judge.objective_bytes, 4 * judge.classes))
    count = max(min(FIRST_IMAGES, limits.CLASSES // judge.classes), 1)
    first_outputs = shaped_outputs(judge, judge.first_images()[:count])
    labels = judge.annotations
    if labels is not None and labels.numel():
        task = task.settled(first_outputs, labels)
        labels = task.as_classes(first_outputs, labels)
    else:
        task = task.settled(first_outputs, None)
        values = len(judge.source) * task.own_labels(first_outputs[:1]).numel()
        limits.check_limit(values, limits.LOGITS, "outputs kept as labels", "evaluate in parts")
        batches = judge.source.batches(range(len(judge.source)), judge.batch.rows)
        labels = torch.cat([task.own_labels(shaped_outputs(judge, x)) for _, x in batches])
    if first_outputs.ndim == 4:
        judge.source.check_class_count(first_outputs.shape[1])
    task.check(first_outputs, labels)
    check_reading(judge.probe, task)
    if purpose is not Purpose.PERTURB:
        task.check_measurable(first_outputs, labels)
    return replace(judge, objective=task, annotations=labels)

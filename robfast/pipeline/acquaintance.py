"""What `perturb` has learnt of a model, so that a training loop pays for it once."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from robfast.core.errors import InputError, RobfastWarning
from robfast.core.record import Passes
from robfast.core.settings import Normalisation
from robfast.core.verdict import Model
from robfast.data.sources import Source
from robfast.model.adapter import Adapter
from robfast.model.batching import BatchSize
from robfast.model.behaviour import CheckedModel
from robfast.model.borrowing import on_device
from robfast.model.gradients import GradientCheck, check_gradient
from robfast.model.interface import adapted
from robfast.model.view import PLAIN, Viewed
from robfast.tuning.lowering import NotFusible
from robfast.tuning.tuner import PASSES_PER_TRIAL_ROW, Tuner


@dataclass
class Acquaintance:
    """It holds no reference to the model, which may then be freed."""

    settings: Adapter
    normalisation: Normalisation | None
    classes: int
    gradient: GradientCheck
    tuner: Tuner

    def checked(self, model: Model, device: torch.device) -> CheckedModel:
        adapter = self.settings.around(on_device(model, device))
        return CheckedModel(
            given=model,
            normalisation=self.normalisation,
            judge=adapter.as_given(),
            exact=adapter.as_given(),
            adapter=adapter,
            classes=self.classes,
            output=None,
            gradient=self.gradient,
            is_random=False,
            passes=Passes(),
        )

    def fastest(self, model: CheckedModel, images: Tensor, labels: Tensor, change: float) -> Model:
        """A copy is chosen and checked once. After that it only takes the new weights."""
        tuner = self.tuner
        if tuner.copy and isinstance(model.exact, nn.Module):
            with suppress(ValueError, RuntimeError, NotFusible):  # the layers have changed
                tuner.copy.refresh(model.exact, images, PLAIN)
                return tuner.copy
            tuner.stand_down()
        if isinstance(model.exact, nn.Module) and not tuner.skipped:
            viewed, batch = Viewed(model.exact, PLAIN), BatchSize(len(images))
            passes = PASSES_PER_TRIAL_ROW * len(images)  # so that a trial takes the whole batch
            tuner.prepare(viewed, images, labels, change, images.device, batch, passes, seconds=1)
        return tuner.copy or model.exact


KNOWN: WeakKeyDictionary[Any, dict[Any, Acquaintance]] = WeakKeyDictionary()


def known(model: Model) -> dict[Any, Acquaintance]:
    """By whatever else an acquaintance depends on."""
    try:
        return KNOWN.setdefault(getattr(model, "__self__", model), {})
    except TypeError:  # it takes no weak reference
        return {}


def meet(
    model: Model,
    source: Source,
    device: torch.device,
    normalisation: Normalisation | None,
    tune: str,
) -> Acquaintance:
    with adapted(model, source, device, normalisation) as (probe, classes):
        gradient = check_gradient(probe.adapter, probe)
        if gradient.is_fault:
            raise InputError(f"the model's backward pass fails: {gradient.error}")
        if gradient.exists and not gradient.has_slope:
            message = "The model's gradient is zero on the first image. If it hides its gradient, "
            warnings.warn(message + "only the attack 'race' sees through that.", RobfastWarning, 3)
        probe.adapter.detaches = not gradient.exists
        settings = probe.adapter.around(nn.Identity())
        return Acquaintance(settings, normalisation, classes, gradient, Tuner(tune))

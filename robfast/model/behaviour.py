"""A model that has passed its checks, and what they found."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from robfast.core.record import Passes
from robfast.core.settings import Normalisation
from robfast.core.verdict import Model
from robfast.data.sources import Source
from robfast.model.adapter import Adapter
from robfast.model.gradients import GradientCheck, check_gradient, for_gradients
from robfast.model.independence import is_repeatable
from robfast.model.interface import adapted


class CheckedModel(NamedTuple):
    given: Model
    normalisation: Normalisation | None
    judge: Model  # the given one, from float32 pixels to logits
    exact: Model  # the same, or a float32 copy for gradients
    adapter: Adapter  # behind `exact`
    classes: int
    output: str | None  # what is taken as the logits, unless that is plain
    gradient: GradientCheck
    is_random: bool
    passes: Passes  # that the checks took


@contextmanager
def checked(
    model: Model,
    source: Source,
    device: torch.device,
    normalisation: Normalisation | None,
    rows: int = 3,
) -> Iterator[CheckedModel]:
    """Borrows the model."""
    with adapted(model, source, device, normalisation, rows) as (probe, classes):
        is_random = not is_repeatable(probe, source.bounds)
        exact = for_gradients(probe)
        gradient = check_gradient(exact, probe)
        exact.detaches = not gradient.exists
        yield CheckedModel(
            given=model,
            normalisation=normalisation,
            judge=probe.adapter.as_given(),
            exact=exact.as_given(),
            adapter=exact,
            classes=classes,
            output=probe.choice,
            gradient=gradient,
            is_random=is_random,
            passes=Passes(probe.forwards, probe.backwards),
        )

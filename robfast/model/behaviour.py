"""Tests, on two images, what every attack assumes: that the model repeats itself, treats each
image alone, and has a gradient."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.record import Passes
from robfast.core.settings import Normalisation
from robfast.core.threat import Bounds
from robfast.core.verdict import Model, rounding
from robfast.data.sources import Source
from robfast.model.adapter import Adapter
from robfast.model.batching import BatchSize
from robfast.model.borrowing import random_states, tensors_of
from robfast.model.interface import FAILURES, Probe, adapted

REPEATS = 16  # a coin flip in the model goes unseen once in 65,536 times
# Of the logits' spread. An ODE solver chooses its steps for the whole batch, and stays below it.
LEAK = 3e-3


class CheckedModel(NamedTuple):
    given: Model
    normalisation: Normalisation | None
    judge: Model  # the given one, from float32 pixels to logits
    exact: Model  # the same, or a float32 copy for gradients
    classes: int
    has_gradient: bool
    is_random: bool
    passes: Passes  # that the checks took


def differ(a: Tensor, b: Tensor, share: float = 0) -> bool:
    share = max(share, 4 * rounding(a.dtype))
    a, b = (logits.double().nan_to_num(0, 0, 0) for logits in (a, b))
    spread = a.amax(1) - a.amin(1) + 0.01 * a.abs().amax(1)
    return bool(((a - b).abs().amax(1) > share * spread).any())


def varies(probe: Probe, images: Tensor, logits: Tensor, repeats: int) -> bool:
    return any(differ(logits, probe.logits(images)) for _ in range(repeats))


def is_repeatable(probe: Probe, bounds: Bounds) -> bool:
    """Refuses a model whose rows affect each other, unless randomness hides whether they do."""
    pair, device = probe.pair, probe.pair.device
    states, logits = random_states(device), probe.logits(pair)
    # Drawing numbers does not make a model random: some draw and ignore them in eval mode.
    if varies(probe, pair, logits, 1 if states == random_states(device) else REPEATS):
        return False
    noise = torch.rand(pair.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    for kept in (0, 1):
        mixed = pair.clone()
        mixed[1 - kept] = bounds.low + bounds.span * noise
        if differ(logits[kept, None], (found := probe.logits(mixed))[kept, None], LEAK):
            if varies(probe, pair, logits, REPEATS) or varies(probe, mixed, found, REPEATS):
                return False
            raise InputError(
                "the model's output for one image depends on the others in its batch; look for "
                "batch norm without running statistics or a reduction over axis 0, or use a "
                "batch size of 1"
            )
    return True


def for_gradients(probe: Probe) -> Adapter:
    """Half precision loses small gradients, and autograd refuses weights from inference mode."""
    adapter = probe.adapter
    weights = [tensor for tensor in tensors_of(adapter.model) if tensor.is_floating_point()]
    if any(tensor.dtype != torch.float32 or tensor.is_inference() for tensor in weights):
        with suppress(*FAILURES):  # it cannot be copied, or it casts to a type of its own
            other = copy.deepcopy(adapter).float()
            other.dtype = torch.float32
            probe.forwards += 1
            with torch.no_grad():
                other(probe.pair[:1].clone())
            return other
    return adapter


def has_gradient(model: Model, probe: Probe) -> bool:
    image, probe.forwards = probe.pair[:1].clone(), probe.forwards + 1
    try:
        with torch.enable_grad():
            if not (total := model(image.requires_grad_()).sum()).requires_grad:
                return False
            probe.backwards += 1
            return torch.autograd.grad(total, image, allow_unused=True)[0] is not None
    except (RuntimeError, MemoryError) as error:
        if not re.search("grad|derivative|backward", str(error)):
            BatchSize(1).halve(error, 1)
        return False


@contextmanager
def checked(
    model: Model,
    source: Source,
    device: torch.device,
    normalisation: Normalisation | None,
    rows: int = 2,
) -> Iterator[CheckedModel]:
    """Borrows the model."""
    with adapted(model, source, device, normalisation, rows) as (probe, classes):
        is_random = not is_repeatable(probe, source.bounds)
        exact = for_gradients(probe)
        exact.detaches = not has_gradient(exact, probe)
        yield CheckedModel(
            given=model,
            normalisation=normalisation,
            judge=probe.adapter.as_given(),
            exact=exact.as_given(),
            classes=classes,
            has_gradient=not exact.detaches,
            is_random=is_random,
            passes=Passes(probe.forwards, probe.backwards),
        )

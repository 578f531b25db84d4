"""Tells one model, surrogate or margin from another by what it does, whatever its code."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256, shake_128
from typing import TypeAlias

import numpy as np
import torch
from msgspec import Struct, structs
from torch import Tensor, nn

from robfast.core.classification import Margin
from robfast.core.objective import lowest_margins
from robfast.core.randomness import generators_kept, seed_generators
from robfast.core.threat import Threat
from robfast.core.verdict import rounding
from robfast.model.borrowing import named_tensors
from robfast.model.judge import Judge
from robfast.model.probing import thinned

# In shares of the pixel range. Many defences leave a clean image as it is.
NOISE = 0, 0, 1 / 256, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 2
KEPT_CLASSES = 10
TOLERANCE = 1e-3  # of the usual lead of the first class; devices differ by a hundredth of this
DRAWS = 32  # of a random model, on each input
STANDARD_ERRORS = 8  # that chance may put between two means, of which about 80 are compared
DIRECTIONS = 8  # along which a gradient is kept
SLOPE_TOLERANCE = 0.02  # of its length
MENDED = 0.25  # of its length: a mended backward pass moves a model's own gradient further
SCALES = 1 / 4, 1, 4, 16  # of the logits that a margin is tried on
MOST_LOGITS = 2**22

Table: TypeAlias = list[list[float]]  # a row for each input


class Variation(Struct, frozen=True):
    """Of a random model's outputs, from draw to draw."""

    errors: Table  # the standard error of each mean output
    spread: float  # how far an output lies from its mean, on average
    spread_error: float


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """A model's highest outputs on a few inputs, or a random model's highest means."""

    classes: list[list[int]]
    outputs: Table
    variation: Variation | None = None
    eps: float | None = None  # the inputs kept to the threat's limits at this radius
    slopes: Table | None = None  # of a surrogate

    def __post_init__(self) -> None:
        classes = np.array(self.classes)
        has_one_shape = classes.shape == np.shape(self.outputs)
        if not has_one_shape or len(classes) != len(NOISE) or classes.min() < 0:
            raise ValueError("its fingerprint is malformed")


class Fingerprints(Struct, frozen=True, omit_defaults=True):
    """All that a folder keeps to recognise its job's code. Older folders have fewer."""

    model: Fingerprint | None = None
    slopes: Table | None = None  # of the model's own gradient
    attributes: dict[str, float] = {}  # of a random model
    margins: list[float] | None = None  # of the caller's margin function
    surrogate: Fingerprint | None = None
    transfers_from: list[Fingerprint] = []


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def changing_tensors(judge: Judge) -> set[str]:
    """The names of those that a call changes, such as a counter. They are no weights."""
    model = judge.probe.adapter.model  # the user's, or its copy on the device

    def digests() -> dict[str, str]:
        untrained = (pair for pair in named_tensors(model) if not pair[1].requires_grad)
        return {name: digest_of([tensor]) for name, tensor in untrained}

    before = digests()
    if not before:
        return set()
    threat = judge.probe.threat
    *_, noisiest = inputs(judge, threat, radius_kept_to(threat))  # unlike any image it has seen
    with separate_draws(judge):
        judge.outputs(noisiest)
    return {name for name, digest in digests().items() if before.get(name) != digest}


def weights_digest(judge: Judge) -> str | None:
    """None for a function. It misses tensors that are neither parameters nor buffers."""
    if not isinstance(judge.user_model, nn.Module):
        return None
    changing = changing_tensors(judge)
    tensors = named_tensors(judge.user_model)
    return digest_of(tensor for name, tensor in tensors if name not in changing)


def fixed_noise(key: int, *shape: int) -> Tensor:
    """From −1 to 1. No device or library version moves it."""
    draws = bytearray(shake_128(bytes([key])).digest(torch.Size(shape).numel()))
    return torch.frombuffer(draws, dtype=torch.uint8).float().view(shape) / 128 - 1


def as_tensor(table: Table) -> Tensor:
    return torch.tensor(table, dtype=torch.float64, device="cpu")


def radius_kept_to(threat: Threat) -> float | None:
    return threat.eps if threat.region and threat.region.is_by_element else None


def inputs(judge: Judge, threat: Threat, eps: float | None) -> Iterator[Tensor]:
    """Images from all over the data, one at a time. Without `eps` they keep to the pixel range."""
    source = judge.source
    limiting = replace(threat, eps=0, region=None) if eps is None else replace(threat, eps=eps)
    images = source.read(i * len(source) // len(NOISE) for i in range(len(NOISE)))
    for i, image in enumerate(images[:, None].to(judge.device)):
        noisy = image + NOISE[i] * source.bounds.span * fixed_noise(i, *image.shape).to(image)
        yield noisy.clamp(*limiting.limits(image))


@contextmanager
def separate_draws(judge: Judge) -> Iterator[None]:
    """A random model's draws here are always the same, and leave those of the job as they were."""
    if not judge.is_random:
        yield
        return
    with generators_kept(judge.device, *judge.probe.generators):
        seed_generators(judge.device, judge.probe.generators, "fingerprint")
        yield


def responses(judge: Judge, threat: Threat, eps: float | None) -> Tensor:
    """Of the shape (draws, inputs, outputs). A model that is not random has one draw."""
    with torch.no_grad(), separate_draws(judge):
        if judge.is_random:
            images = torch.cat(list(inputs(judge, threat, eps)))
            draws = [thinned(judge.outputs(images)).cpu() for _ in range(DRAWS)]
        else:
            rows = [thinned(judge.model(image)).cpu() for image in inputs(judge, threat, eps)]
            draws = [torch.cat(rows)]
    return torch.stack(draws).nan_to_num()


def variation_of(draws: Tensor, classes: Tensor) -> Variation:
    draws = draws.double()
    spreads = (draws - draws.mean(0)).abs().mean((1, 2))
    return Variation(
        errors=(draws.std(0).gather(1, classes) / math.sqrt(DRAWS)).tolist(),
        spread=float(spreads.mean()),
        spread_error=float(spreads.std()) / math.sqrt(DRAWS),
    )


def fingerprint_of(judge: Judge, threat: Threat) -> Fingerprint:
    eps = radius_kept_to(threat)
    draws = responses(judge, threat, eps)
    top = draws.double().mean(0).topk(min(KEPT_CLASSES, draws.shape[2]))
    variation = variation_of(draws, top.indices) if judge.is_random else None
    return Fingerprint(top.indices.tolist(), top.values.tolist(), variation, eps)


def rounding_slack(outputs: Tensor, dtype: torch.dtype) -> Tensor:
    """How far another device may move each of a fingerprint's outputs."""
    first = outputs[:, 0]
    second = outputs[:, min(1, outputs.shape[1] - 1)]
    rounded = 4 * rounding(dtype) * (outputs.abs() + first[:, None].abs())
    return rounded + TOLERANCE * (first - second).median()


def chance_slack(one: Variation, other: Variation) -> Tensor:
    """How far other draws may move each of a random model's means."""
    return STANDARD_ERRORS * torch.hypot(as_tensor(one.errors), as_tensor(other.errors))


def agree(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether two stored fingerprints have the same highest outputs."""
    first = as_tensor(one.outputs)
    second = as_tensor(other.outputs)
    if first.shape != second.shape:
        return False
    allowed = rounding_slack(first, torch.float32)
    if one.variation and other.variation:
        allowed += chance_slack(one.variation, other.variation)
    return bool(((first - second).abs() <= allowed).all())


def matches(draws: Tensor, stored: Fingerprint) -> bool:
    """Whether these responses are the stored ones, within what a device or chance changes."""
    classes = torch.tensor(stored.classes, device="cpu")
    is_random = len(draws) > 1
    if classes.max() >= draws.shape[2] or is_random != (stored.variation is not None):
        return False
    then = as_tensor(stored.outputs)
    means = draws.double().mean(0)
    slack = rounding_slack(then, draws.dtype)
    # The highest outputs of now show a class that has risen from below.
    for compared in (classes, means.topk(classes.shape[1]).indices):
        allowed = slack
        if stored.variation:
            allowed = slack + chance_slack(stored.variation, variation_of(draws, compared))
        if not ((means.gather(1, compared) - then).abs() <= allowed).all():
            return False
    if stored.variation is None:
        return True
    now = variation_of(draws, classes)
    chance = STANDARD_ERRORS * math.hypot(now.spread_error, stored.variation.spread_error)
    return abs(now.spread - stored.variation.spread) <= chance + float(slack.mean())


def has_same_outputs(judge: Judge, threat: Threat, stored: Fingerprint) -> bool:
    return matches(responses(judge, threat, stored.eps), stored)


def slopes(judge: Judge, threat: Threat, eps: float | None) -> Tensor:
    """For each input, the gradient of a mixture of the outputs, along a few directions."""
    table = torch.zeros(len(NOISE), DIRECTIONS, dtype=torch.float64, device="cpu")
    if not judge.gradient.exists:
        return table
    plain = judge.differentiable.with_bridges({})
    length = judge.source.shape.numel()
    directions = [fixed_noise(len(NOISE) + k, length) for k in range(DIRECTIONS)]
    for i, image in enumerate(inputs(judge, threat, eps)):
        with torch.enable_grad():
            outputs = plain(image.requires_grad_().clone())
            mixture = (outputs * fixed_noise(i, *outputs.shape).to(outputs)).sum()
            if not mixture.requires_grad:  # as when a detector gives a fixed answer
                continue
            (gradient,) = torch.autograd.grad(mixture, image, materialize_grads=True)
        gradient = gradient.flatten().cpu().nan_to_num(0, 0, 0)
        table[i] = torch.stack([direction @ gradient for direction in directions])
    return table


def have_same_slopes(now: Tensor, stored: Table, share: float) -> bool:
    if [len(row) for row in stored] != [len(row) for row in now]:
        return False
    then = as_tensor(stored)
    has_moved = (now - then).norm(dim=1) > share * then.norm(dim=1)
    # On another device, rounding may take an input or two across a ReLU's corner.
    return int(has_moved.sum()) <= 2


def has_same_gradient(judge: Judge, threat: Threat, stored: Table) -> bool:
    return have_same_slopes(slopes(judge, threat, radius_kept_to(threat)), stored, MENDED)


def surrogate_fingerprint(surrogate: Judge, threat: Threat) -> Fingerprint:
    fingerprint = fingerprint_of(surrogate, threat)
    if surrogate.is_random:
        return fingerprint
    return structs.replace(fingerprint, slopes=slopes(surrogate, threat, fingerprint.eps).tolist())


def is_same_surrogate(surrogate: Judge, threat: Threat, stored: Fingerprint) -> bool:
    draws = responses(surrogate, threat, stored.eps)
    if not matches(draws, stored):
        return False
    if stored.slopes is None:
        return True
    share = SLOPE_TOLERANCE + 4 * rounding(draws.dtype)
    return have_same_slopes(slopes(surrogate, threat, stored.eps), stored.slopes, share)


def margins(judge: Judge) -> Tensor:
    """Of the caller's function, on made-up logits with the data's labels, in units of their scale.
    Every other turn through the scales lifts the label's logit."""
    used_labels = torch.tensor(sorted(set(judge.source.labels.tolist())), device="cpu")
    rows_per_label = 2 * len(SCALES)
    wanted = rows_per_label * max(len(used_labels), 32)
    count = max(min(wanted, MOST_LOGITS // judge.classes), rows_per_label)
    rows = torch.arange(count, device="cpu")
    labels = used_labels[rows // rows_per_label % len(used_labels)]
    logits = fixed_noise(0, count, judge.classes)
    logits[rows, labels] += rows // len(SCALES) % 2
    scales = logits.new_tensor(SCALES)[rows % len(SCALES)]

    logits = (logits * scales[:, None]).to(judge.device)
    labels = labels.to(judge.device)
    with torch.no_grad():
        scores = judge.objective.scores(logits, labels, rows.to(judge.device))
    return (lowest_margins(scores, labels).cpu() / scales).nan_to_num().double()


def is_same_margin(judge: Judge, stored: list[float]) -> bool:
    now = margins(judge)
    return len(now) == len(stored) and torch.allclose(now, now.new_tensor(stored), 1e-4, 1e-5)


def float_attributes(model: object) -> dict[str, float]:
    """Of its modules. A random model keeps its noise levels there, and no digest sees them."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {
        f"{path}.{name}".lstrip("."): float(value)
        for path, module in modules
        for name, value in vars(module).items()
        if isinstance(value, float) and math.isfinite(value)
    }


def steady_attributes(judge: Judge) -> dict[str, float]:
    """What a call changes is no setting."""
    before = float_attributes(judge.user_model)
    with separate_draws(judge):
        judge.outputs(judge.source.read([0]))
    after = float_attributes(judge.user_model)
    return {name: value for name, value in before.items() if after.get(name) == value}


def changed_attributes(judge: Judge, stored: dict[str, float]) -> list[str]:
    now = float_attributes(judge.user_model)
    return [
        f"{name} was {value:g} and is {now[name]:g}"
        for name, value in stored.items()
        if name in now and now[name] != value
    ]


def fingerprints_of(judge: Judge, threat: Threat, known: Fingerprint | None) -> Fingerprints:
    """`known` is the model's fingerprint, if it has been taken."""
    attributes = steady_attributes(judge) if judge.is_random else {}
    gradient = None
    if judge.gradient.exists and not judge.is_random and not judge.surrogate:
        gradient = slopes(judge, threat, radius_kept_to(threat)).tolist()
    return Fingerprints(
        model=known or fingerprint_of(judge, threat),
        slopes=gradient,
        attributes=attributes,
        margins=margins(judge).tolist() if isinstance(judge.objective, Margin) else None,
        surrogate=surrogate_fingerprint(judge.surrogate, threat) if judge.surrogate else None,
        transfers_from=[surrogate_fingerprint(other, threat) for other in judge.transfers_from],
    )

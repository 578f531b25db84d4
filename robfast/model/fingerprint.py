"""Tells one model, surrogate or margin from another by what it does, whatever its code."""

import math
from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256, shake_128
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from robfast.core.classification import Margin
from robfast.core.objective import lowest_margins
from robfast.core.threat import Threat
from robfast.core.verdict import rounding
from robfast.model.borrowing import tensors_of
from robfast.model.judge import Judge
from robfast.model.probing import thinned

# In shares of the pixel range. Many defences leave a clean image as it is.
NOISE = 0, 0, 1 / 256, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 2
KEPT_CLASSES = 10
TOLERANCE = 1e-3  # of the usual lead of the first class; devices differ by a hundredth of this
DIRECTIONS = 8  # along which a gradient is kept
SLOPE_TOLERANCE = 0.02  # of its length
MENDED = 0.25  # of its length: a mended backward pass moves a model's own gradient further
SCALES = 1 / 4, 1, 4, 16  # of the logits that a margin is tried on
MOST_LOGITS = 2**22

# As JSON: for each input, its top `classes` and `outputs`, and a surrogate's `slopes`. With `eps`,
# the inputs kept to the threat's limits at that radius, and otherwise to the pixel range.
Fingerprint: TypeAlias = dict[str, Any]


def weights_digest(model: object) -> str | None:
    """None for a function. It misses tensors that are neither parameters nor buffers."""
    if not isinstance(model, nn.Module):
        return None
    digest = sha256()
    for tensor in tensors_of(model):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fixed_noise(key: int, *shape: int) -> Tensor:
    """From −1 to 1. No device or library version moves it."""
    draws = bytearray(shake_128(bytes([key])).digest(torch.Size(shape).numel()))
    return torch.frombuffer(draws, dtype=torch.uint8).float().view(shape) / 128 - 1


def radius_kept_to(threat: Threat) -> float | None:
    return threat.eps if threat.region and threat.region.is_by_element else None


def inputs(model: Judge, threat: Threat, eps: float | None) -> Iterator[Tensor]:
    """Images from all over the data, one at a time."""
    source, within = model.source, replace(threat, eps=eps or 0)
    within = replace(within, region=None) if eps is None else within
    images = source.read(i * len(source) // len(NOISE) for i in range(len(NOISE)))
    for i, (share, image) in enumerate(zip(NOISE, images[:, None].to(model.device), strict=True)):
        noisy = image + share * source.bounds.span * fixed_noise(i, *image.shape).to(image)
        yield noisy.clamp(*within.limits(image))


def responses(model: Judge, threat: Threat, eps: float | None) -> Tensor:
    with torch.no_grad():
        outputs = [thinned(model.model(x)).cpu() for x in inputs(model, threat, eps)]
    return torch.cat(outputs).nan_to_num()


def slopes(model: Judge, threat: Threat, eps: float | None) -> Tensor:
    """For each input, the gradient of a mixture of the outputs, along a few directions."""
    found = torch.zeros(len(NOISE), DIRECTIONS, dtype=torch.float64, device="cpu")
    plain, length = model.differentiable.with_bridges({}), model.source.shape.numel()
    directions = [fixed_noise(len(NOISE) + k, length) for k in range(DIRECTIONS)]
    for i, image in enumerate(inputs(model, threat, eps) if model.gradient.exists else ()):
        with torch.enable_grad():
            outputs = plain(image.requires_grad_().clone())
            mixture = (outputs * fixed_noise(i, *outputs.shape).to(outputs)).sum()
            if not mixture.requires_grad:  # as when a detector gives a fixed answer
                continue
            (gradient,) = torch.autograd.grad(mixture, image, materialize_grads=True)
        gradient = gradient.flatten().cpu().nan_to_num(0, 0, 0)
        found[i] = torch.stack([direction @ gradient for direction in directions])
    return found


def margins(model: Judge) -> Tensor:
    """Of the caller's function, on made-up logits with the data's labels, in units of their scale.
    Every other turn through the scales lifts the label's logit."""
    labels = torch.tensor(sorted(set(model.source.labels.tolist())), device="cpu")
    turn = 2 * len(SCALES)
    count = max(min(turn * max(len(labels), 32), MOST_LOGITS // model.classes), turn)
    rows = torch.arange(count, device="cpu")
    labels, logits = labels[rows // turn % len(labels)], fixed_noise(0, count, model.classes)
    logits[rows, labels] += rows // len(SCALES) % 2
    scales = logits.new_tensor(SCALES)[rows % len(SCALES)]
    given = [part.to(model.device) for part in (logits * scales[:, None], labels, rows)]
    with torch.no_grad():
        found = lowest_margins(model.objective.scores(*given), given[1])
    return (found.cpu() / scales).nan_to_num().double()


def fingerprint_of(model: Judge, threat: Threat) -> Fingerprint | None:
    """A random model has none."""
    if model.is_random:
        return None
    outputs = responses(model, threat, eps := radius_kept_to(threat))
    within = {} if eps is None else {"eps": eps}
    top = outputs.topk(min(KEPT_CLASSES, outputs.shape[1]))
    return {"classes": top.indices.tolist(), "outputs": top.values.tolist(), **within}


def float_attributes(model: object) -> dict[str, float]:
    """Of its modules. A random model keeps its noise levels there, and no digest sees them."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in modules
        for name, value in vars(module).items()
        if isinstance(value, float) and math.isfinite(value)
    }


def changed_attributes(model: Judge, stored: dict[str, float]) -> list[str]:
    now = float_attributes(model.user_model)
    return [f"{k} was {v:g} and is {now[k]:g}" for k, v in stored.items() if now.get(k, v) != v]


def further_fingerprints(model: Judge, threat: Threat) -> dict[str, Any]:
    """Of what the model's outputs do not show: its gradient or its noise, and the job's margin and
    surrogate."""
    found: dict[str, Any] = {}
    if model.is_random:
        before = float_attributes(model.user_model)
        responses(model, threat, radius_kept_to(threat))  # what a call changes is no setting
        found["attributes"] = dict(
            sorted(before.items() & float_attributes(model.user_model).items())
        )
    elif model.gradient.exists and not model.surrogate:
        found["slopes"] = slopes(model, threat, radius_kept_to(threat)).tolist()
    if isinstance(model.objective, Margin):
        found["margins"] = margins(model).tolist()
    if surrogate := model.surrogate:
        found["surrogate"] = own = fingerprint_of(surrogate, threat)
        if own:
            own["slopes"] = slopes(surrogate, threat, own.get("eps")).tolist()
    return found


def is_same_margin(model: Judge, stored: list[float]) -> bool:
    now = margins(model)
    return len(now) == len(stored) and torch.allclose(now, now.new_tensor(stored), 1e-4, 1e-5)


def is_same_surrogate(surrogate: Judge, threat: Threat, stored: Fingerprint | None) -> bool:
    if stored is None or surrogate.is_random:
        return stored is None and surrogate.is_random
    outputs = responses(surrogate, threat, stored.get("eps"))
    now = slopes(surrogate, threat, stored.get("eps"))
    share = SLOPE_TOLERANCE + 4 * rounding(outputs.dtype)
    return matches(outputs, stored) and have_same_slopes(now, stored["slopes"], share)


def has_same_gradient(model: Judge, threat: Threat, stored: list[list[float]]) -> bool:
    return have_same_slopes(slopes(model, threat, radius_kept_to(threat)), stored, MENDED)


def have_same_slopes(now: Tensor, stored: list[list[float]], share: float) -> bool:
    if [*map(len, stored)] != [*map(len, now)]:
        return False
    then = now.new_tensor(stored)
    # On another device, rounding may take an input or two across a ReLU's corner.
    return int(((now - then).norm(dim=1) > share * then.norm(dim=1)).sum()) <= 2


def slack(then: Tensor, dtype: torch.dtype) -> Tensor:
    """How far another device may move each of a fingerprint's outputs."""
    allowed = 4 * rounding(dtype) * (then.abs() + then[:, :1].abs())
    return allowed + TOLERANCE * (then[:, 0] - then[:, min(1, then.shape[1] - 1)]).median()


def agree(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether two stored fingerprints have the same highest outputs."""
    a, b = (torch.tensor(f["outputs"], dtype=torch.float64, device="cpu") for f in (one, other))
    return a.shape == b.shape and bool(((a - b).abs() <= slack(a, torch.float32)).all())


def matches(outputs: Tensor, stored: Fingerprint) -> bool:
    """Within what another device changes."""
    classes, then = (
        torch.tensor(stored["classes"], device="cpu"),
        torch.tensor(stored["outputs"], dtype=torch.float64, device="cpu"),
    )
    if classes.max() >= outputs.shape[1]:
        return False
    allowed = slack(then, outputs.dtype)
    ranked = outputs.topk(classes.shape[1]).values  # shows a class that has risen from below
    return all(
        ((now - then).abs() <= allowed).all() for now in (outputs.gather(1, classes), ranked)
    )

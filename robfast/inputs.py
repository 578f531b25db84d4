"""Checks of the user's data and settings, made once, before the engine starts."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from robfast.attacks.run import Attack
from robfast.errors import InputError, first_line


def parse_eps(eps: float | str) -> float:
    """A number, or text such as "8/255"."""
    value: Any = eps
    if isinstance(eps, str):
        top, slash, bottom = eps.partition("/")
        try:
            value = float(top) / (float(bottom) if slash else 1)
        except (ValueError, ZeroDivisionError):
            value = None
    elif isinstance(eps, Tensor) and eps.numel() == 1:
        value = eps.item()
    if not isinstance(value, Real):
        raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}")
    radius = float(value)
    if not 0 <= radius <= 1:
        hint = f"; did you mean {radius:g}/255?" if 1 < radius < 255 else ""
        raise InputError(f"eps must be from 0 to 1, as pixels are, not {radius:g}{hint}")
    return radius


def check_norm(norm: str) -> None:
    if str(norm).lower().replace("_", "").replace("-", "") not in ("linf", "inf", "l∞"):
        raise InputError(f"robfast evaluates only the Linf norm, not {norm!r}")


def check_whole(name: str, value: int, least: int, most: int) -> int:
    if not (isinstance(value, Integral) and least <= value <= most):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def check_seed(seed: int) -> int:
    return check_whole("seed", seed, 0, 2**63 - 1)


def parse_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device  # gives "cuda" its index
    except (RuntimeError, AssertionError) as error:
        reason = first_line(error)
        raise InputError(f"device {device!r} cannot be used: {reason}") from None


def as_tensor(name: str, values: Any) -> Tensor:
    try:
        return torch.as_tensor(values).detach()
    except (TypeError, ValueError, RuntimeError):
        kind = type(values).__name__
        raise InputError(f"{name} must be a tensor or an array of numbers, not {kind}") from None


def check_images(values: Any) -> Tensor:
    images = as_tensor("images", values)
    if images.ndim < 2 or images.numel() == 0:
        raise InputError(f"images must be a non-empty batch, not of shape {tuple(images.shape)}")
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    low, high = (end.item() for end in images.aminmax())
    if low != low:
        raise InputError("the images contain NaN; pixels must be in [0, 1]")
    if low < 0 or high > 1:
        raise InputError(
            f"pixels must be in [0, 1], but range from {low:.4g} to {high:.4g}; "
            "scale them, and move any normalisation into the model"
        )
    return images


def check_labels(values: Any, count: int) -> Tensor:
    labels = as_tensor("labels", values).cpu()
    if labels.shape != (count,):
        raise InputError(
            f"labels must have shape ({count},), one per image, not {tuple(labels.shape)}"
        )
    if labels.is_floating_point():
        raise InputError(f"labels must be class numbers of an integer type, not {labels.dtype}")
    return labels.long()


def check_logits(logits: object, rows: int) -> None:
    if not isinstance(logits, Tensor):
        raise InputError(f"the model must return a tensor of logits, not {type(logits).__name__}")
    if logits.ndim != 2 or len(logits) != rows or logits.shape[1] < 2:
        raise InputError(
            f"the model must return logits of shape ({rows}, classes) for {rows} images, "
            f"with at least two classes, not {tuple(logits.shape)}"
        )


def check_label_range(labels: Tensor, classes: int) -> None:
    lowest, highest = labels.aminmax()
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"labels must be from 0 to {classes - 1} for this model, "
            f"but range from {lowest} to {highest}"
        )


def check_classes(classes: int, attacks: Sequence[Attack]) -> None:
    classes_needed = max(attack.classes_needed for attack in attacks)
    if classes < classes_needed:
        raise InputError(
            f"this attack's DLR loss needs {classes_needed} classes and the model has {classes}; "
            "use the margin loss or another attack"
        )

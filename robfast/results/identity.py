"""What makes two evaluations the same job, and what merely describes one sitting of it."""

import math
import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from robfast.attacks.run import Attack
from robfast.checks.settings import Normalisation
from robfast.data.sources import Source
from robfast.errors import InputError
from robfast.verdict import UNIT, Bounds

PIXEL_KEYS = "mean", "std", "bounds"


def weights_digest(model: object) -> str:
    if not isinstance(model, nn.Module):
        raise InputError("stored results are tied to a model's weights, so wrap it in an nn.Module")
    digest = sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def pixel_settings(normalisation: Normalisation | None, bounds: Bounds) -> dict[str, Any]:
    values = *(normalisation or (None, None)), None if bounds == UNIT else bounds
    return {key: value and list(value) for key, value in zip(PIXEL_KEYS, values, strict=True)}


def stored_identity(
    model: object, source: Source, attacks: Iterable[Attack], keeps_images: bool
) -> dict[str, Any]:
    """The part of an identity that only a stored result needs."""
    return {
        "weights": weights_digest(model),
        "data": source.digest,
        "n": len(source),
        "shape": list(source.shape),
        "revision": math.prod(attack.revision for attack in attacks) % 2**53,
        "images": keeps_images,
    }


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Empty if there are none."""

    def shown(value: Any) -> str:
        return value[:12] if isinstance(value, str) else str(value)  # text is a digest

    changed = (key for key in keys if ours.get(key) != theirs.get(key))
    return "; ".join(
        f"{key} {shown(theirs.get(key))} there, {shown(ours.get(key))} here" for key in changed
    )


installed = cache(version)  # each look-up searches the disk


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "robfast": installed("robfast"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else platform.machine(),
    }

"""What makes two evaluations the same job, and what merely describes one sitting of it."""

import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from robfast.errors import InputError

# Raise it whenever an attack would give another result for the same settings.
ATTACK_REVISION = 1


def weights_digest(model: object) -> str:
    if not isinstance(model, nn.Module):
        raise InputError("stored results are tied to a model's weights, so wrap it in an nn.Module")
    digest = sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Empty if there are none."""

    def shown(value: Any) -> str:
        return value[:12] if isinstance(value, str) else str(value)  # text is a digest

    changed = (key for key in keys if ours.get(key) != theirs.get(key))
    return "; ".join(
        f"{key} {shown(theirs.get(key))} there, {shown(ours.get(key))} here" for key in changed
    )


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "robfast": version("robfast"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else platform.machine(),
    }

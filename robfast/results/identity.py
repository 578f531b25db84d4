"""What makes two evaluations the same job, and what merely describes one invocation of it."""

import math
import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from robfast.core.settings import Normalisation
from robfast.core.threat import UNIT
from robfast.data.sources import Source
from robfast.engine.job import Job

PIXEL_KEYS = "mean", "std", "bounds"


def settings_of(job: Job, normalisation: Normalisation | None) -> dict[str, Any]:
    threat, attacks = job.threat, list(map(repr, job.attacks))
    values = *(normalisation or (None, None)), None if threat.bounds == UNIT else threat.bounds
    pixels = {key: value and list(value) for key, value in zip(PIXEL_KEYS, values, strict=True)}
    settings = {"norm": threat.norm, "eps": threat.eps, "attacks": attacks, "seed": job.seed}
    settings |= {"goal": job.goal.stored(), "region": threat.region and threat.region.stored()}
    return settings | pixels | ({"curve": True} if job.is_curve else {})


def stored_identity(
    job: Job, weights: str | None, source: Source, keeps_images: bool
) -> dict[str, Any]:
    """The part of an identity that only a stored result needs."""
    return {
        "weights": weights,
        "data": source.digest(),
        "n": len(source),
        "shape": list(source.shape),
        "revision": math.prod(attack.revision for attack in job.attacks) % 2**53,
        "images": keeps_images,
    }


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Empty if there are none. A function has no weights to compare."""

    def shown(value: Any) -> str:
        return value[:12] if isinstance(value, str) else str(value)[:200]  # text is a digest

    known = (key for key in keys if key != "weights" or (ours[key] and theirs[key]))
    changed = (key for key in known if ours.get(key) != theirs.get(key))
    return "; ".join(
        f"{key} {shown(theirs.get(key))} there, {shown(ours.get(key))} here" for key in changed
    )


installed = cache(version)  # each look-up searches the disk


def environment(device: torch.device) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "robfast": installed("robfast"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(device) if is_cuda else platform.machine(),
    }

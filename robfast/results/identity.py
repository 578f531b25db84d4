"""What makes two evaluations the same job, and what merely describes one invocation of it."""

import math
import platform
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import torch

from robfast.core.errors import InputError
from robfast.core.norms import THREATS
from robfast.core.threat import UNIT
from robfast.engine.job import Job
from robfast.model.fingerprint import weights_digest
from robfast.model.judge import Judge
from robfast.results.work_done import THEN, in_words

PIXEL_KEYS = "mean", "std", "bounds"


def settings_of(job: Job, model: Judge) -> dict[str, Any]:
    threat, attacks, surrogate = job.threat, list(map(repr, job.attacks)), model.surrogate
    bounds = None if threat.bounds == UNIT else threat.bounds
    values = *(model.normalisation or (None, None)), bounds
    return {
        **{"norm": threat.norm, "eps": threat.eps, "attacks": attacks, "seed": job.seed},
        "goal": job.objective.stored() or str(job.objective),
        "region": threat.region and threat.region.stored(),
        **{key: value and list(value) for key, value in zip(PIXEL_KEYS, values, strict=True)},
        "surrogate": surrogate and (weights_digest(surrogate.user_model) or "a function"),
        **job.stop_rule.stored(),
    }


def joint_revision(revisions: Iterable[int]) -> int:
    return math.prod(revisions) % 2**53


def stored_identity(job: Job, model: Judge, keeps_images: bool) -> dict[str, Any]:
    """The part of an identity that only a stored result needs."""
    if type(job.threat) not in THREATS.values() or job.objective.stored() is None:
        raise InputError(
            "a results folder cannot hold the code of your own threat or objective; leave out "
            "`out` and `survivors_of`, and pickle the result"
        )
    if (weights := weights_digest(model.user_model)) is None and model.is_random:
        raise InputError("nothing identifies a random function; wrap it in an nn.Module")
    return {
        "weights": weights,
        "data": model.source.digest(),
        "n": len(model.source),
        "shape": list(model.source.shape),
        "revision": joint_revision(attack.revision for attack in job.attacks),
        "images": keeps_images,
    }


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Empty if there are none. A function has no weights to compare."""

    def shown(key: str, value: Any) -> str:
        if key == "attacks":
            return f"[{THEN.join(map(in_words, value))[:200]}]"
        if key == "region" and value:  # the lists may be as long as an image
            parts = ", ".join(name for name, part in value.items() if part is not None)
            return f"[{parts}: {sha256(repr(value).encode()).hexdigest()[:6]}]"
        return value[:12] if isinstance(value, str) else str(value)[:200]  # text is a digest

    known = (key for key in keys if key != "weights" or (ours[key] and theirs[key]))
    changed = (key for key in known if ours.get(key) != theirs.get(key))
    return "; ".join(
        f"{key} {shown(key, theirs.get(key))} there, {shown(key, ours.get(key))} here"
        for key in changed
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

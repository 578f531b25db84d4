"""Describes a job and its invocation for the store."""

import platform
from datetime import UTC, datetime

import torch
from msgspec import structs

from robfast import __version__
from robfast.attacks.description import described, joint_revision
from robfast.core.errors import InputError
from robfast.core.job_spec import JobSpec, StoredRegion
from robfast.core.norms import THREATS
from robfast.core.threat import UNIT
from robfast.engine.job import Job
from robfast.model.fingerprint import weights_digest
from robfast.model.judge import Judge


def spec_of(job: Job, judge: Judge, keeps_images: bool) -> JobSpec:
    """Without the digests, which only a folder needs."""
    threat = job.threat
    normalisation = judge.normalisation
    stop_rule = job.stop_rule.stored()
    surrogates = [weights_digest(surrogate) or "a function" for surrogate in judge.surrogates]
    return JobSpec(
        norm=threat.norm,
        eps=threat.eps,
        region=StoredRegion(**threat.region.stored()) if threat.region else None,
        bounds=None if threat.bounds == UNIT else tuple(threat.bounds),
        goal=job.objective.stored() or str(job.objective),
        is_curve=stop_rule.get("curve", False),
        attacks=tuple(described(attack) for attack in job.attacks),
        revision=joint_revision(job.attacks),
        seed=job.seed,
        draws=stop_rule["draws"],
        passes=job.budget.passes,
        final_draws=job.budget.draws,
        weights=None,
        surrogate=",".join(surrogates) or None,
        mean=tuple(normalisation.mean) if normalisation else None,
        std=tuple(normalisation.std) if normalisation else None,
        data="",
        n=len(judge.source),
        shape=tuple(judge.source.shape),
        channels_last=judge.source.channels_last,
        keeps_images=keeps_images,
        survivors_of=None,
    )


def with_digests(spec: JobSpec, job: Job, judge: Judge) -> JobSpec:
    """Refuses a job that no folder could recognise."""
    if type(job.threat) not in THREATS.values() or job.objective.stored() is None:
        raise InputError(
            "a results folder cannot hold the code of your own threat or objective; leave out "
            "`out` and `survivors_of`, and pickle the result"
        )
    weights = weights_digest(judge)
    if weights is None and judge.is_random:
        raise InputError("nothing identifies a random function; wrap it in an nn.Module")
    return structs.replace(spec, weights=weights, data=judge.source.digest())


def environment(device: torch.device) -> dict[str, str]:
    """Fields of `Facts`."""
    is_cuda = device.type == "cuda"
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "robfast": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "hardware": torch.cuda.get_device_name(device) if is_cuda else platform.machine(),
    }

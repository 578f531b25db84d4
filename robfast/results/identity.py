"""Says in words how two jobs differ."""

from collections.abc import Iterable
from hashlib import sha256

from msgspec import structs

from robfast.core.job_spec import JobSpec
from robfast.results.work_done import THEN, in_words

LONGEST_VALUE = 200
SHOWN_OF_A_DIGEST = 12


def differs(ours: JobSpec, theirs: JobSpec, field: str) -> bool:
    if field == "weights" and not (ours.weights and theirs.weights):
        return False  # a function has none to compare
    if field == "attacks":
        return [a.text for a in ours.attacks] != [a.text for a in theirs.attacks]
    return bool(getattr(ours, field) != getattr(theirs, field))


def shown(spec: JobSpec, field: str) -> str:
    if field == "attacks":
        return f"[{THEN.join(map(in_words, spec.attacks))[:LONGEST_VALUE]}]"
    if field == "region" and spec.region:  # its lists may be as long as an image
        parts = [name for name, part in structs.asdict(spec.region).items() if part is not None]
        return f"[{', '.join(parts)}: {sha256(repr(spec.region).encode()).hexdigest()[:6]}]"
    if field == "survivors_of" and spec.survivors_of:
        earlier = spec.survivors_of
        return f"{shown(earlier, 'attacks')} at eps {earlier.eps:g} with seed {earlier.seed}"
    value = getattr(spec, field)
    return value[:SHOWN_OF_A_DIGEST] if isinstance(value, str) else str(value)[:LONGEST_VALUE]


def differences(ours: JobSpec, theirs: JobSpec, fields: Iterable[str]) -> str:
    """In these fields. Empty if there are none."""
    stored_names = {field.name: field.encode_name for field in structs.fields(JobSpec)}
    return "; ".join(
        f"{stored_names[field]} {shown(theirs, field)} there, {shown(ours, field)} here"
        for field in fields
        if differs(ours, theirs, field)
    )

"""What an audit found, as its result's folder keeps it. docs/formats.md has the format."""

import json
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Literal, TypeAlias

from msgspec import Struct, convert

from robfast.core.job_spec import JobSpec
from robfast.core.record import Record
from robfast.store.formats import is_intact, reading

AUDIT_FOLDER = "audit"  # inside the result's
AUDIT_FILE = "audit.json"

RowVerdict: TypeAlias = Literal["passed", "failed", "does not apply"]


class AuditRow(Struct, frozen=True):
    """One check of an audit."""

    name: str
    verdict: RowVerdict
    figure: str
    """What was measured, or why the check does not apply."""
    sampled: int = 0
    """How many images it attacked."""
    broken: int = 0
    """How many of those it broke. At several radii, this is at the largest."""


class Bound(Struct, frozen=True):
    """What AutoAttack on a random sample of the survivors says of AutoAttack on all images."""

    attack: str
    sampled: int
    survivors: int
    broken: int
    lowest: float
    """With 95% confidence, it would report at least this robust accuracy."""


class StoredAudit(Struct, frozen=True, kw_only=True):
    subject: str  # as `subject_of` gives it
    seed: int
    width: float | None  # as it was asked for
    budget: float | None
    n: int
    robust_accuracy: float  # before any example was added
    is_random: bool
    bound: Bound | None  # if there is none, the first row says why
    rows: list[AuditRow]
    found: list[int]  # the survivors that it has examples of
    passes: int  # forward and backward, in all


def share_right(record: Record) -> float:
    """Under attack. Only a random model has shares between 0 and 1."""
    if record.hits:
        attacked = record.hits[1]
        return attacked.count("1") / len(attacked)
    return 1.0 if record.robust else 0.0


def survivors_of(records: Mapping[int, Record]) -> list[int]:
    """The samples that count towards robust accuracy."""
    return sorted(index for index, record in records.items() if share_right(record) > 0)


def subject_of(spec: JobSpec, survivors: Iterable[int]) -> str:
    """A digest of the claim that is audited."""
    claim = [spec.weights, spec.data, spec.norm, spec.eps, sorted(survivors)]
    return sha256(json.dumps(claim).encode()).hexdigest()


def read_audit(folder: Path, spec: JobSpec, records: Mapping[int, Record]) -> StoredAudit | None:
    """None unless it is of these records, with or without the examples that it found."""
    file = folder / AUDIT_FOLDER / AUDIT_FILE
    if not file.is_file():
        return None
    with reading(file, "remove it and run the audit again"):
        content = json.loads(file.read_bytes())
        if not is_intact(content):
            raise ValueError("it is not as it was written")
        audit = convert(content, StoredAudit)
    audited = {*survivors_of(records), *audit.found}
    return audit if audit.subject == subject_of(spec, audited) else None

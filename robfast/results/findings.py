"""Turns what attacks noted of single samples into the result's audit and warnings."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from robfast.attacks.run import Note
from robfast.engine.job import Record
from robfast.results.statistics import upper_bound

MASKING = {
    Note.NO_GRADIENT: "are zero",
    Note.NONFINITE_GRADIENT: "are not finite",
    Note.MISLEADING_GRADIENT: "do not predict the change in the margin",
}


class Audit(NamedTuple):
    audited: int  # samples that the race gave up on, and that got a larger search
    fell: int
    bound: float  # with 95% confidence, that search would break at most this share of all given up


def audit_of(records: Sequence[Record]) -> Audit:
    audited = [record for record in records if Note.AUDITED in record.notes]
    fell = sum(Note.AUDIT_SURVIVED not in r.notes or r.thin for r in audited)
    return Audit(len(audited), fell, upper_bound(fell, len(audited)))


def warnings_of(records: Sequence[Record], audit: Audit) -> list[str]:
    counts = Counter(note for record in records for note in record.notes)
    found = [
        f"Gradient masking on {counts[note]} of {len(records)} samples: the gradients {reason}. "
        "They went to the Square attack, which is weaker, so robust accuracy may be overstated."
        for note, reason in MASKING.items()
        if counts[note]
    ]
    blind = (r for r in records if r.backwards and not r.had_slope and not r.broken)
    if count := sum(record.notes.isdisjoint(MASKING) for record in blind):
        found.append(
            f"The gradients are zero or not finite on {count} of the samples left robust, so "
            "gradient attacks prove nothing of them. The default attack sends those to Square."
        )
    if audit.fell:
        found.append(
            f"The audit broke {audit.fell} of {audit.audited} samples that the race had given up "
            f"on, so up to {audit.bound:.0%} of the survivors may fall too. Use the effort "
            "'thorough', or add 'autoattack' to it."
        )
    return found

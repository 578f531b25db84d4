"""An audit in words. Whatever gives its verdict gives its bound too."""

import math
from typing import Any

from robfast.store.audits import StoredAudit

LOOSE_BOUND = 0.03  # of accuracy
NOT_APPLIED = "–"
TABLE_LEGEND = (
    "Each check gives the images that it broke, of those that it drew at random. At the larger "
    "radii an attack should break them; any other that does has found what the evaluation missed. "
    "With 95% confidence, AutoAttack on all images would report at least the bound, in per cent."
)
COLUMN_LEGEND = (
    "Under audit are its verdict, and the least that AutoAttack would report on all images, with "
    "95% confidence, from a random sample of the survivors."
)


def failed_rows(audit: StoredAudit) -> list[str]:
    return [row.name for row in audit.rows if row.verdict == "failed"]


def verdict_of(audit: StoredAudit) -> str:
    if failed_rows(audit):
        return "failed"
    return "passed" if audit.bound else "incomplete"


def percent_at_least(share: float) -> str:
    """Rounded down, so that it stays a bound."""
    return f"{math.floor(round(1000 * share, 6)) / 10:.1f}"


def is_loose(audit: StoredAudit) -> bool:
    bound = audit.bound
    if bound is None or bound.sampled == bound.survivors:
        return False
    return audit.robust_accuracy - bound.lowest > LOOSE_BOUND


def bound_text(audit: StoredAudit) -> str:
    bound = audit.bound
    if bound is None:
        return f"There is no bound, since {audit.rows[0].figure}."
    if not bound.survivors:
        return "No image survived, so no attack could lower the figure."
    claim = f"On all {audit.n:,} images it would report at least {percent_at_least(bound.lowest)}%"
    if bound.sampled == bound.survivors:
        certainty = ", on these draws" if audit.is_random else ""
        return (
            f"{bound.attack} broke {bound.broken:,} of all {bound.survivors:,} survivors. "
            f"{claim}{certainty}."
        )
    chance = "the sample and the draws" if audit.is_random else "the choice of the sample"
    text = (
        f"{bound.attack} broke {bound.broken:,} of {bound.sampled:,} survivors, drawn at random "
        f"from {bound.survivors:,}. {claim}, with 95% confidence over {chance}."
    )
    if is_loose(audit) and not bound.broken:
        text += f" So small a sample says little about the figure of {audit.robust_accuracy:.1%}."
    return text


def verdict_text(audit: StoredAudit) -> str:
    failed = failed_rows(audit)
    if failed:
        return f"The audit failed ({', '.join(failed)}). {bound_text(audit)}"
    opening = "The audit passed." if audit.bound else "The audit is incomplete."
    return f"{opening} {bound_text(audit)}"


def bound_cell(audit: StoredAudit) -> str:
    return percent_at_least(audit.bound.lowest) if audit.bound else "none"


def audit_cell(audit: StoredAudit | None) -> str:
    """For a leaderboard."""
    return f"{verdict_of(audit)} (bound {bound_cell(audit)})" if audit else ""


def audit_cells(audit: StoredAudit) -> dict[str, str]:
    """For a paper's table."""
    cells = {"verdict": verdict_of(audit), "bound": bound_cell(audit)}
    for row in audit.rows:
        count = f"{row.broken}/{row.sampled}" if row.sampled else NOT_APPLIED
        cells[row.name] = f"{count} (failed)" if row.verdict == "failed" else count
    return cells


def audit_fields(audit: StoredAudit | None) -> dict[str, Any]:
    """For CSV and JSON, in per cent."""
    if audit is None:
        return {}
    lowest = float(percent_at_least(audit.bound.lowest)) if audit.bound else None
    return {"audit": verdict_of(audit), "audit_bound": lowest}

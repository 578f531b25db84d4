"""An audit in words. Whatever gives its verdict gives its bound too."""

import math
from collections.abc import Sequence
from typing import Any

from robfast.store.audits import StoredAudit

LOOSE_BOUND = 0.03  # of accuracy
NOT_APPLIED = "–"
BOUND_LEGEND = (
    "With 95% confidence, AutoAttack on all images would report at least the bound, in per cent. "
    "The smaller its random sample of the survivors, the less the bound says."
)
CHECKS_LEGEND = (
    "Each check gives the images that it broke, of those that it drew at random. At a larger "
    "radius it should break them; any other break is an example that the evaluation missed."
)


def has_run(audit: StoredAudit) -> bool:
    return audit.bound is not None or any(row.sampled for row in audit.rows)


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


def joint_bound_text(audits: Sequence[StoredAudit]) -> str:
    bounded = [(audit.robust_accuracy, audit.bound) for audit in audits if audit.bound]
    if len(audits) == 1 or not bounded:
        return bound_text(audits[0])
    sampled = sum(bound.sampled for _, bound in bounded)
    broken = sum(bound.broken for _, bound in bounded)
    widest = max(accuracy - bound.lowest for accuracy, bound in bounded)
    points = math.ceil(round(1000 * widest, 6)) / 10
    text = (
        f"AutoAttack broke {broken:,} of {sampled:,} sampled survivors. On all images it would "
        f"lower an audited figure by at most {points} points, with 95% confidence in each run."
    )
    if any(map(is_loose, audits)) and not broken:
        text += " So small a sample says little."
    if len(bounded) < len(audits):
        text += f" It does not apply to {len(audits) - len(bounded)} of them, which have no bound."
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
        cells[row.name] = f"{count} failed" if row.verdict == "failed" else count
    return cells


def audit_fields(audit: StoredAudit | None) -> dict[str, Any]:
    """For CSV and JSON, in per cent."""
    if audit is None:
        return {}
    lowest = float(percent_at_least(audit.bound.lowest)) if audit.bound else None
    return {"audit": verdict_of(audit), "audit_bound": lowest}

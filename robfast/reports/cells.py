"""A table's figures as text, the same in every format."""

from typing import Any

from robfast.core.text import duration
from robfast.reports.rows import Report, Row, Table


def legend(report: Report) -> str:
    """Of the columns and marks that are there."""
    has_published = any(table.has_published for table in report.tables)
    sentences = {
        "Accuracies are in per cent, with 95% Wilson intervals for the choice of images.": True,
        "After a published figure, in brackets, is ours minus it.": has_published,
        "Change is the places gained against the order of best-known figures.": has_published,
        "Passes are forward + backward, per image.": True,
        "A * marks a model with a warning.": any(map(remarks, report.tables)),
    }
    return " ".join(text for text, applies in sentences.items() if applies and report.tables)


def with_interval(figures: dict[str, Any], kind: str) -> str:
    low, high = figures[f"{kind}_low"], figures[f"{kind}_high"]
    return f"{figures[kind]:.2f} [{low:.1f}, {high:.1f}]"


def with_difference(figures: dict[str, Any], kind: str) -> str:
    if figures[kind] is None:
        return ""
    return f"{figures[kind]:.2f} ({figures[f'minus_{kind}']:+.2f})"


def cells_of(row: Row, has_published: bool) -> dict[str, str]:
    figures = row.figures()
    cells = {
        "rank": str(row.rank),
        "model": row.name + (" *" if figures["warnings"] else ""),
        "clean": with_interval(figures, "clean"),
        "robust": with_interval(figures, "robust"),
    }
    if has_published:
        cells["AutoAttack"] = with_difference(figures, "autoattack")
        cells["best known"] = with_difference(figures, "best_known")
        cells["change"] = {None: "", 0: "0"}.get(row.rank_change, f"{row.rank_change or 0:+d}")
    cells["passes"] = f"{figures['forwards_per_image']:.1f} + {figures['backwards_per_image']:.1f}"
    return cells | {"time": duration(figures["seconds"])}


def grid(table: Table) -> list[dict[str, str]]:
    return [cells_of(row, table.has_published) for row in table.rows]


def attacks_line(table: Table) -> str:
    """The commonest attack, and the models that had another."""
    attacks = [row.attack for row in table.rows]
    usual = max(attacks, key=attacks.count)
    others = [f"; for {row.name}, {row.attack}" for row in table.rows if row.attack != usual]
    return f"Attack: {usual}{''.join(others)}."


def remarks(table: Table) -> list[tuple[str, str]]:
    return [(row.name, warning) for row in table.rows for warning in row.warnings]

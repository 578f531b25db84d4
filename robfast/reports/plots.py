"""Figures of several results."""

from collections.abc import Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from robfast.core.text import printable
from robfast.core.threat import NORMS
from robfast.reports.rows import Table
from robfast.results.result import Result

PUBLISHED = {"autoattack": ("AutoAttack", "x", "C1"), "best_known": ("best known", "+", "C2")}


def ranking(table: Table) -> Figure:
    rows = [row.figures() for row in table.rows]
    places = range(len(rows))
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(rows)), layout="constrained")
    widths = [2, 1] if table.has_published else [1]
    ax, *beside = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[
        0
    ]
    for kind, colour in (("clean", "0.55"), ("robust", "C0")):
        values = [row[kind] for row in rows]
        spans = [[abs(row[f"{kind}_{end}"] - row[kind]) for row in rows] for end in ("low", "high")]
        ax.errorbar(values, places, xerr=spans, fmt="o", ms=4, color=colour, label=kind)
    for kind, (label, marker, colour) in PUBLISHED.items():
        if known := [i for i in places if rows[i][kind] is not None]:
            style = {"marker": marker, "color": colour, "linestyle": ""}
            ax.plot([rows[i][kind] for i in known], known, label=label, **style)
            beside[0].plot([rows[i][f"minus_{kind}"] for i in known], known, **style)
    names = [printable(row["name"]) for row in rows]
    ax.set_yticks(places, [n if len(n) < 50 else f"{n[:48]}…" for n in names], parse_math=False)
    ax.set(xlabel="accuracy, %, with 95% intervals", ylim=(len(rows) - 0.5, -0.5))
    for other in beside:
        other.axvline(0, color="black", linewidth=0.8)
        other.set_xlabel("ours minus published, points")
    for panel in (ax, *beside):
        panel.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def radius_curve(results: Sequence[Result]) -> Figure:
    points = {0.0: results[0].clean_accuracy} | {r.eps: r.robust_accuracy for r in results}
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax, threat = figure.subplots(), results[0]._threat
    ax.plot(list(points), [100 * accuracy for accuracy in points.values()], "o-", clip_on=False)
    ax.set(xlabel=f"{NORMS[threat.norm]} radius ε", ylabel="accuracy, %", ylim=(0, 100))
    ax.set_xticks(list(points), [replace(threat, eps=eps).radius for eps in points])
    ax.set_title(f"{len(results[0].clean):,} images")
    ax.grid(alpha=0.3)
    return figure

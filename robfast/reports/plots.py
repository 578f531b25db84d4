"""Figures of several results."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from matplotlib.figure import Figure

from robfast.core.norms import NORMS, THREATS, axis_label
from robfast.core.text import printable
from robfast.reports.rows import Table
from robfast.results.curve import Curve
from robfast.results.picture import accuracy_steps
from robfast.results.result import Result

PUBLISHED = {"autoattack": ("AutoAttack", "x", "C1"), "best_known": ("best known", "+", "C2")}
PANEL_HEIGHT = 2.7  # inches


@contextmanager
def missing_glyphs_allowed() -> Iterator[None]:
    """A font may lack a name's letters. The table has it in full."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def short(name: str, most: int = 48) -> str:
    """Keeps both ends, since checkpoints' names often differ only in the last."""
    return printable(name if len(name) <= most + 1 else f"{name[: most // 2]}…{name[-most // 2 :]}")


def ranking(table: Table) -> Figure:
    rows = [row.figures() for row in table.rows]
    places, is_graded = range(len(rows)), table.rows[0].folder.is_graded
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(rows)), layout="constrained")
    widths = [2, 1] if table.has_published else [1]
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
    ax, *beside = panels[0]
    for kind, colour in (("clean", "0.55"), ("robust", "C0")):
        values = [row[kind] for row in rows]
        ends = [] if is_graded else [f"{kind}_low", f"{kind}_high"]
        spans = [[abs(row[end] - row[kind]) for row in rows] for end in ends] or None
        ax.errorbar(values, places, xerr=spans, fmt="o", ms=4, color=colour, label=kind)
    for kind, (label, marker, colour) in PUBLISHED.items():
        if known := [i for i in places if rows[i][kind] is not None]:
            style = {"marker": marker, "color": colour, "linestyle": ""}
            ax.plot([rows[i][kind] for i in known], known, label=label, **style)
            beside[0].plot([rows[i][f"minus_{kind}"] for i in known], known, **style)
    ax.set_yticks(places, [short(row["name"]) for row in rows], parse_math=False)
    caption = table.rows[0].result._headline.caption
    ax.set(
        xlabel=caption if is_graded else "accuracy, %, with 95% intervals",
        ylim=(len(rows) - 0.5, -0.5),
    )
    for other in beside:
        other.axvline(0, color="black", linewidth=0.8)
        other.set_xlabel("ours minus published, points")
    for panel in (ax, *beside):
        panel.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def radius_curve(results: Sequence[Result]) -> Figure:
    first = results[0]._headline
    points = {0.0: first.clean} | {r.eps: r._headline.attacked for r in results}
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = figure.subplots()
    threat = results[0]._threat
    ax.plot(list(points), list(points.values()), "o-", clip_on=False)
    ax.set(xlabel=axis_label(threat.norm), ylabel=first.title + ", %" * first.is_share)
    if first.is_share:
        ax.set_ylim(0, 100)
    ax.set_xticks(list(points), [replace(threat, eps=eps).radius for eps in points])
    ax.set_title(f"{len(results[0].margin):,} images")
    ax.grid(alpha=0.3)
    return figure


def overlaid(
    curves: Mapping[str, Mapping[str, Curve]],
    points: Mapping[str, Sequence[tuple[str, float, float]]],
) -> Figure:
    """A panel for each norm. By model, `curves` has one for each norm, and `points` has the norm,
    radius and accuracy of each cell of the table."""
    norms = [norm for norm in NORMS if any(norm in own for own in curves.values())]
    figure = Figure(figsize=(max(3.4 * len(norms), 4.5), PANEL_HEIGHT), layout="constrained")
    spacing = {"wspace": 0.08}
    panels = figure.subplots(1, len(norms), sharey=True, squeeze=False, gridspec_kw=spacing)
    axes = dict(zip(norms, panels[0], strict=True))
    lines = {}
    for number, (name, own) in enumerate(curves.items()):
        colour, dashes = f"C{number % 10}", ("-", "--", ":", "-.")[number // 10 % 4]
        for norm, curve in own.items():
            end = min(curve.max_eps, curve._result.eps)
            steps = accuracy_steps(curve.distances, end)
            (lines[name],) = axes[norm].step(
                *steps, dashes, where="post", color=colour, clip_on=False
            )
        for norm, radius, accuracy in points[name]:
            if norm in axes:
                axes[norm].plot(radius, accuracy, "o", color=colour, ms=4, clip_on=False)
    for norm, ax in axes.items():
        ax.margins(x=0)
        ax.set(xlabel=axis_label(norm), ylim=(0, 100))
        ax.locator_params("x", nbins=5, integer=THREATS[norm].is_discrete)
        ax.grid(alpha=0.3)
    axes[norms[0]].set_ylabel("robust accuracy, %")
    names = [short(name, 90) for name in lines]
    columns = max(min(int(10 * figure.get_figwidth()) // (max(map(len, names)) + 8), 3), 1)
    legend = figure.legend(
        lines.values(), names, loc="outside upper center", ncols=columns, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    with missing_glyphs_allowed():
        width, height = (dots / figure.dpi for dots in legend.get_window_extent().size)
    figure.set_size_inches(max(figure.get_figwidth(), width + 0.2), PANEL_HEIGHT + height)
    return figure

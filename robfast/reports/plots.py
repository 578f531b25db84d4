"""Figures of several results."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from robfast.core.norms import NORMS, THREATS, axis_label
from robfast.core.text import printable
from robfast.reports.tables import Table
from robfast.results.curve import Curve
from robfast.results.picture import accuracy_steps
from robfast.results.result import Result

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
    rows = table.rows
    places = range(len(rows))
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(rows)), layout="constrained")
    widths = [2, 1] if table.has_published else [1]
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    ax = panels[0]
    first = rows[0].summary
    for heading, column in first.columns.items():
        if column.quantity != first.headline.quantity:
            continue
        figures = [row.summary.columns[heading] for row in rows]
        spans = [[abs(100 * end - f.number) for end in f.interval] for f in figures if f.interval]
        ax.errorbar(
            [one.number for one in figures],
            places,
            xerr=np.transpose(spans) if spans else None,
            fmt="o",
            ms=4,
            color="C0" if heading == first.ranked_by else "0.55",
            label=heading,
        )
    for number, (name, heading) in enumerate(table.published_columns().items()):
        known = {i: row.published[name] for i, row in enumerate(rows) if name in row.published}
        if any(theirs.column != first.ranked_by for theirs in known.values()):
            continue
        style = {"marker": "x+"[number % 2], "color": f"C{number + 1}", "linestyle": ""}
        ax.plot([theirs.number for theirs in known.values()], list(known), label=heading, **style)
        panels[1].plot([rows[i].difference(name) for i in known], list(known), **style)
    ax.set_yticks(places, [short(row.name) for row in rows], parse_math=False)
    label = first.headline.quantity.caption
    if first.headline.interval:
        label += ", with 95% intervals"
    ax.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    for differences in panels[1:]:
        differences.axvline(0, color="black", linewidth=0.8)
        differences.set_xlabel("ours minus published, points")
    for panel in panels:
        panel.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def radius_curve(results: Sequence[Result]) -> Figure:
    first = results[0]._summary
    points = {0.0: first.columns["clean"].number}
    points |= {result.eps: result._summary.headline.number for result in results}
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = figure.subplots()
    threat = results[0]._threat
    quantity = first.headline.quantity
    ax.plot(list(points), list(points.values()), "o-", clip_on=False)
    ax.set(xlabel=axis_label(threat.norm), ylabel=quantity.title)
    if quantity.is_share:
        ax.set(ylabel=f"{quantity.title}, %", ylim=(0, 100))
    ax.set_xticks(list(points), [replace(threat, eps=eps).radius for eps in points])
    ax.set_title(f"{first.n:,} images")
    ax.grid(alpha=0.3)
    return figure


def overlaid(
    curves: Mapping[str, Mapping[str, Curve]],
    points: Mapping[str, Sequence[tuple[str, float, float]]],
) -> Figure:
    """A panel for each norm. By model, `curves` has one for each norm, and `points` has the norm,
    radius and accuracy of each cell of the table."""
    norms = [norm for norm in NORMS if any(norm in by_norm for by_norm in curves.values())]
    figure = Figure(figsize=(max(3.4 * len(norms), 4.5), PANEL_HEIGHT), layout="constrained")
    spacing = {"wspace": 0.08}
    panels = figure.subplots(1, len(norms), sharey=True, squeeze=False, gridspec_kw=spacing)
    axes = dict(zip(norms, panels[0], strict=True))
    lines = {}
    for number, (name, by_norm) in enumerate(curves.items()):
        colour = f"C{number % 10}"
        dashes = ("-", "--", ":", "-.")[number // 10 % 4]
        for norm, curve in by_norm.items():
            end = min(curve.max_eps, curve._result.eps)
            radii, accuracies = accuracy_steps(curve.distances, end)
            (lines[name],) = axes[norm].step(
                radii, accuracies, dashes, where="post", color=colour, clip_on=False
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

"""What a study returns, and the kinds of panel that it draws."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

Rows: TypeAlias = list[dict[str, Any]]
StepSeries: TypeAlias = Mapping[str, NDArray[Any]]  # by attack, a value for each step

TITLES = {
    "success": "success rate, %",
    "accuracy": "robust accuracy, %",
    "passes": "passes per image",
    "seconds": "wall time, s",
    "diversity": "Diversity Index",
    "best_loss": "best loss",
    "moved": "distance moved (L2)",
    "cut_share": "cut off by projection ÷ moved",
    "clamped": "steps clamped, %",
}


class StudyResult(NamedTuple):
    table: Rows
    figure: Figure
    steps: Rows | None = None  # the figure's curves


def panels(count: int, lines: int = 8, width: float = 4) -> tuple[Figure, list[Axes]]:
    """Side by side, and high enough for so many lines of a table."""
    figure = Figure(figsize=(1.5 + width * count, 1.5 + 0.3 * lines), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def draw_column(ax: Axes, table: Rows, column: str, label: str = "attack") -> None:
    """Rates differ by little, so they are dots on a zoomed axis. The rest are bars from 0."""
    known = {i: row[column] for i, row in enumerate(table) if row.get(column) is not None}
    places, values = list(known), list(known.values())
    if column in ("success", "accuracy"):
        ax.plot(values, places, "o")
    else:
        ax.barh(places, values, height=0.6)
    for place, value in known.items():
        ax.annotate(
            cell_text(value), (value, place), (6, 0), textcoords="offset points", va="center"
        )
    ax.margins(x=0.25)
    ax.set(xlabel=TITLES.get(column, column.replace("_", " ")), ylim=(len(table) - 0.5, -0.5))
    ax.set_yticks(range(len(table)), [row[label] for row in table])
    ax.grid(axis="x", alpha=0.25)


def table_figure(table: Rows, *columns: str) -> Figure:
    figure, axes = panels(len(columns), len(table))
    for ax, column in zip(axes, columns, strict=True):
        draw_column(ax, table, column)
        ax.label_outer()
    return figure


def draw_curves(ax: Axes, curves: StepSeries, column: str, colours: Sequence[Any] = ()) -> None:
    for i, (name, values) in enumerate(curves.items()):
        ax.plot(values, label=name, color=colours[i] if colours else None)
    ax.set(xlabel="step", ylabel=TITLES[column])
    ax.grid(alpha=0.25)


def step_rows(curves: Mapping[str, StepSeries]) -> Rows:
    """From curves by attack and then by column."""
    return [
        {"attack": attack, "step": step}
        | {name: None if np.isnan(v) else float(v) for name, v in zip(columns, values, strict=True)}
        for attack, columns in curves.items()
        for step, values in enumerate(zip(*columns.values(), strict=True))
    ]


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)

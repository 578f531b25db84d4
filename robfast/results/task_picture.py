"""A task's result as a figure: a few samples at their worst points, and how far each one moved."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor

from robfast.core.record import Record
from robfast.core.sketches import SKETCHED, shrunk, unpacked
from robfast.core.tasks import Segmentation, Task
from robfast.data.sources import Source
from robfast.results.picture import EXAMPLES, Names, chosen_samples, class_name, show

PALETTE = np.concatenate([colormaps[f"tab20{kind}"](range(20)) for kind in ("", "b", "c")])
PALETTE[:20] = np.concatenate([PALETTE[:20:2], PALETTE[1:20:2]])  # the strong colours first
IN_LEGEND = 12  # classes, the commonest first


def maps_of(task: Segmentation, record: Record, source: Source) -> list[NDArray[Any] | None]:
    """The labels, with −1 where they are ignored, and the two predictions if they were kept."""
    predicted = [unpacked(v["sketch"]) if "sketch" in v else None for v in record.measured or ()]
    if source.annotations is None or not source.annotations.numel():
        return [predicted[0], *predicted]
    given = source.annotations[record.id]
    labels = shrunk(given.reshape(given.shape[-2:]).long()).cpu().numpy()
    return [np.where(labels == task.ignore, -1, labels), *predicted]


def show_map(ax: Axes, classes: NDArray[Any] | None) -> None:
    if classes is None:
        ax.text(0.5, 0.5, f"kept for the\nfirst {SKETCHED} only", ha="center", va="center")
    else:
        colours = np.where(classes[..., None] < 0, 1, PALETTE[classes % len(PALETTE)])
        ax.imshow(colours, interpolation="nearest")
    ax.set(xticks=[], yticks=[])


def draw_legend(figure: SubFigure, maps: list[NDArray[Any]], names: Names, columns: int) -> None:
    numbers, counts = np.unique(np.concatenate([m[m >= 0] for m in maps]), return_counts=True)
    common = sorted(numbers[np.argsort(-counts)[:IN_LEGEND]].tolist())
    patches = [Patch(color=PALETTE[k % len(PALETTE)], label=class_name(names, k)) for k in common]
    legend = figure.legend(handles=patches, loc="outside lower center", ncols=columns, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)


def draw_samples(
    figure: SubFigure,
    task: Task,
    samples: list[tuple[Record, Tensor | None]],
    source: Source,
    names: Names,
) -> None:
    rows = ["clean", "change, stretched", "under attack"]
    if isinstance(task, Segmentation):
        rows = ["image", "labels", "clean prediction", "under attack"]
    axes, (low, high) = figure.subplots(len(rows), len(samples), squeeze=False), source.bounds
    drawn: list[NDArray[Any]] = []
    for column, (record, found) in zip(axes.T, samples, strict=True):
        clean = source.read([record.id])[0].cpu()
        show(column[0], (clean - low) / (high - low))
        if isinstance(task, Segmentation):
            for ax, classes in zip(column[1:], maps_of(task, record, source), strict=True):
                show_map(ax, classes)
                drawn += [] if classes is None else [classes]
        else:
            point = clean if found is None else found
            show(column[1], 0.5 + (point - clean) / (2 * (point - clean).abs().max() or 1))
            show(column[2], (point - low) / (high - low))
        before, after = map(task.value, record.measured or ())
        column[0].set_title(f"sample {record.id}", fontsize=10)
        column[-1].set_xlabel(f"{task.value_title}\n{before:.3g} → {after:.3g}", fontsize=9)
    for ax, name in zip(axes[:, 0], rows, strict=True):
        ax.set_ylabel(name, fontsize=9)
    if drawn:
        draw_legend(figure, drawn, names, len(samples))


def draw_values(ax: Axes, task: Task, records: list[Record]) -> None:
    values = np.sort([[*map(task.value, record.measured or ())] for record in records], 0)
    for side, name, colour in zip(values.T, ("clean", "under attack"), ("0.55", "C0"), strict=True):
        ax.stairs(side, baseline=None, label=name, color=colour, linewidth=1.5)
    if task.is_graded and task.limit is not None:
        ax.axhline(task.limit, color="C3", linestyle=":", label="threshold")
    ax.set(xlabel="samples, each line in rising order", ylabel=task.value_title)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not task.is_graded:  # the values are counts
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.25)
    ax.legend(frameon=False)


def task_picture(
    task: Task,
    records: list[Record],
    found: Mapping[int, Tensor],
    source: Callable[[], Source],
    names: Names = None,
    samples: Iterable[int] | None = None,
) -> Figure:
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    first = sorted(sorted(found), key=lambda index: not (task.is_graded or records[index].broken))
    examples, clean = chosen_samples(records, found, source, first[:EXAMPLES], samples)
    if clean is None:
        draw_values(figure.subplots(), task, records)
        return figure
    widths = 0.4 + 1.4 * len(examples), 4.5
    figure.set_size_inches(sum(widths), 6.2 if isinstance(task, Segmentation) else 4.8)
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=widths)[0]
    draw_samples(left, task, examples, clean, names)
    draw_values(right.subplots(), task, records)
    return figure

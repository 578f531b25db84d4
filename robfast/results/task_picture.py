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
from robfast.core.tasks.segmentation import WHITE
from robfast.data.sources import Source
from robfast.results.picture import (
    EXAMPLES,
    Names,
    chosen_samples,
    class_name,
    show_change,
    show_image,
)

PALETTE = np.concatenate([colormaps[f"tab20{kind}"](range(20)) for kind in ("", "b", "c")])
PALETTE[:20] = np.concatenate([PALETTE[:20:2], PALETTE[1:20:2]])  # the strong colours first
Samples = list[tuple[Record, Tensor | None]]  # with their worst points
IN_LEGEND = 12  # classes, the commonest first


def maps_of(task: Segmentation, record: Record, source: Source) -> list[NDArray[Any] | None]:
    """The labels, with −1 where they are ignored, and the two predictions if they were kept."""
    predicted = [unpacked(v["sketch"]) if "sketch" in v else None for v in record.measured or ()]
    if source.annotations is None or not source.annotations.numel():
        return [predicted[0], *predicted]
    label_map = source.annotations[record.id]
    labels = shrunk(label_map.reshape(label_map.shape[-2:]).long()).cpu().numpy()
    counted = {number for number, *_ in record.measured[0]["counts"]} if record.measured else set()
    if task.ignore != WHITE and WHITE not in counted:  # a black and white mask
        labels = np.where(labels == WHITE, 1, labels)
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
    if isinstance(names, Mapping):  # a class may be predicted only where pixels are ignored
        names = {k: f"class {k}" for k in common} | dict(names)
    patches = [Patch(color=PALETTE[k % len(PALETTE)], label=class_name(names, k)) for k in common]
    legend = figure.legend(handles=patches, loc="outside lower center", ncols=columns, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)


def sample_axes(
    figure: SubFigure, task: Task, samples: Samples, source: Source, row_titles: list[str]
) -> list[list[Axes]]:
    """A labelled column for each sample, with its clean image. Returns the axes below those."""
    axes = figure.subplots(len(row_titles), len(samples), squeeze=False)
    for column, (record, _) in zip(axes.T, samples, strict=True):
        show_image(column[0], source.read([record.id])[0].cpu(), source.bounds)
        before, after = map(task.value, record.measured or ())
        column[0].set_title(f"sample {record.id}", fontsize=10)
        column[-1].set_xlabel(f"{task.value_title}\n{before:.3g} → {after:.3g}", fontsize=9)
    for ax, title in zip(axes[:, 0], row_titles, strict=True):
        ax.set_ylabel(title, fontsize=9)
    return [list(column[1:]) for column in axes.T]


def draw_points(figure: SubFigure, task: Task, samples: Samples, source: Source) -> None:
    titles = ["clean", "change, stretched", "under attack"]
    columns = sample_axes(figure, task, samples, source, titles)
    for (middle, bottom), (record, worst) in zip(columns, samples, strict=True):
        clean = source.read([record.id])[0].cpu()
        point = clean if worst is None else worst
        show_change(middle, point - clean)
        show_image(bottom, point, source.bounds)


def draw_maps(
    figure: SubFigure, task: Segmentation, samples: Samples, source: Source, names: Names
) -> None:
    titles = ["image", "labels", "clean prediction", "under attack"]
    columns = sample_axes(figure, task, samples, source, titles)
    drawn = []
    for column, (record, _) in zip(columns, samples, strict=True):
        for ax, classes in zip(column, maps_of(task, record, source), strict=True):
            show_map(ax, classes)
            if classes is not None:
                drawn.append(classes)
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
    examples: Mapping[int, Tensor],
    source: Callable[[], Source],
    names: Names = None,
    samples: Iterable[int] | None = None,
) -> Figure:
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    usual = sorted(examples)
    if not task.is_graded:
        usual.sort(key=lambda index: not records[index].broken)  # the broken first
    chosen, clean = chosen_samples(records, examples, source, usual[:EXAMPLES], samples)
    if clean is None:
        draw_values(figure.subplots(), task, records)
        return figure
    widths = 0.4 + 1.4 * len(chosen), 4.5
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=widths)[0]
    if isinstance(task, Segmentation):
        figure.set_size_inches(sum(widths), 6.2)
        draw_maps(left, task, chosen, clean, names)
    else:
        figure.set_size_inches(sum(widths), 4.8)
        draw_points(left, task, chosen, clean)
    draw_values(right.subplots(), task, records)
    return figure

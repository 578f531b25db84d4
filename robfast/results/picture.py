"""A result as a figure: a few examples, and whether the attack had converged."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.record import Record
from robfast.core.threat import NORMS
from robfast.data.sources import Source

EXAMPLES = 5


def show(ax: Axes, image: Tensor) -> None:
    """Values from 0 to 1. What is not a colour picture is drawn in grey, plane below plane."""
    is_colour = image.ndim == 3 and len(image) == 3
    pixels = image.permute(1, 2, 0) if is_colour else image.reshape(-1, (1, *image.shape)[-1])
    ax.imshow(pixels.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1)
    if max(pixels.shape[:2]) > 4 * min(pixels.shape[:2]):
        ax.set_aspect("auto")
    ax.set(xticks=[], yticks=[])


def draw_examples(figure: SubFigure, examples: list[tuple[Record, Tensor]], source: Source) -> None:
    axes, (low, high) = figure.subplots(3, len(examples), squeeze=False), source.bounds
    for (top, middle, bottom), (record, example) in zip(axes.T, examples, strict=True):
        clean = source.read([record.id])[0].cpu()
        show(top, (clean - low) / (high - low))
        show(middle, 0.5 + (example - clean) / (2 * (example - clean).abs().max()))
        show(bottom, (example - low) / (high - low))
        top.set_title(f"sample {record.id}\nclass {int(source.labels[record.id])}", fontsize=10)
        bottom.set_xlabel(f"class {record.target}")
    for ax, name in zip(axes[:, 0], ("clean", "change, stretched", "adversarial"), strict=True):
        ax.set_ylabel(name)


def convergence(records: list[Record]) -> tuple[np.typing.NDArray[np.float64], ...]:
    """Mean passes per image, and accuracy, had no image been allowed more than each count."""
    passes = np.array([record.forwards + record.backwards for record in records])
    caps, ended = np.unique(passes, return_counts=True)
    spent = np.cumsum(caps * ended) + caps * (len(records) - np.cumsum(ended))
    falls = np.sort(passes[[not record.robust for record in records]])
    return spent / len(records), 1 - np.searchsorted(falls, caps, "right") / len(records)


def draw_convergence(ax: Axes, records: list[Record]) -> None:
    spent, accuracy = convergence(records)
    ax.step(spent, 100 * accuracy, where="post", marker="o", markevery=[-1])
    ax.set(xscale="log", xlabel="forward + backward passes per image", ylabel="robust accuracy, %")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spent[-1] < 300 else (1,)))
    ax.xaxis.set_minor_formatter("")
    ax.grid(alpha=0.25)
    idle = 1 - spent[np.argmax(accuracy == accuracy[-1])] / spent[-1]
    tail = f"nothing fell in the last {idle:.0%} of the passes"
    if idle < 0.01:
        tail = "images fell up to the last passes"
    ax.set_title(f"{accuracy[-1]:.2%} robust\n{tail}", fontsize=10)


def picture(
    records: list[Record], found: Mapping[int, Tensor], source: Callable[[], Source]
) -> Figure:
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    broken = (index for index in sorted(found) if records[index].broken)
    with suppress(InputError):  # a folder may lack its examples, or its clean images
        if examples := [(records[index], found[index]) for index in islice(broken, EXAMPLES)]:
            clean, widths = source(), (0.4 + 1.25 * len(examples), 5)
            figure.set_figwidth(sum(widths))
            left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=widths)[0]
            draw_examples(left, examples, clean)
            draw_convergence(right.subplots(), records)
            return figure
    draw_convergence(figure.subplots(), records)
    return figure


def curve_picture(distances: Tensor, norm: str, max_eps: float) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax, found = figure.subplots(), distances[distances.isfinite()].sort().values.numpy()
    radii = np.unique(np.append(found, 0))
    end = max_eps if max_eps < np.inf else 1.05 * radii[-1]
    radii = np.append(radii, end)
    accuracy = 100 - 100 * np.searchsorted(found, radii, "right") / len(distances)
    ax.step(radii, accuracy, where="post", clip_on=False)
    ax.set(xlabel=f"{NORMS[norm]} radius ε", ylabel="robust accuracy, %")
    ax.set(xlim=(0, end or 1), ylim=(0, 100))
    median = float(distances.median())
    shown = f"{median:.3g}" if median < np.inf else "beyond the plot"
    ax.set_title(f"{len(distances):,} images, median distance {shown}")
    ax.grid(alpha=0.3)
    return figure

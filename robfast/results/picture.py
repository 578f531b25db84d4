"""A result as a figure: a few examples, and whether the attack had converged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from textwrap import fill
from typing import TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.limits import check_limit
from robfast.core.norms import THREATS, axis_label
from robfast.core.record import Record
from robfast.core.settings import check_whole
from robfast.core.text import printable
from robfast.core.threat import Bounds
from robfast.data.sources import Source

EXAMPLES, MOST_EXAMPLES = 5, 20
Names: TypeAlias = Sequence[str] | Mapping[int, str] | None


def show(ax: Axes, image: Tensor) -> None:
    """Values from 0 to 1. What is not a colour picture is drawn in grey, plane below plane."""
    is_colour = image.ndim == 3 and len(image) == 3
    pixels = image.permute(1, 2, 0) if is_colour else image.reshape(-1, (1, *image.shape)[-1])
    ax.imshow(pixels.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1)
    if max(pixels.shape[:2]) > 4 * min(pixels.shape[:2]):
        ax.set_aspect("auto")
    ax.set(xticks=[], yticks=[])


def show_image(ax: Axes, image: Tensor, bounds: Bounds) -> None:
    show(ax, (image - bounds.low) / bounds.span)


def show_change(ax: Axes, change: Tensor) -> None:
    """Stretched to the whole range, with grey for none."""
    largest = float(change.abs().max())
    show(ax, 0.5 + change / (2 * largest or 1))


def class_name(names: Names, number: int | None) -> str:
    if names is None or number is None:
        return f"class {number}"
    try:
        return fill(printable(str(names[number])), 14, max_lines=3, placeholder="…")
    except LookupError:
        raise InputError(f"class_names has no name for class {number}; give all") from None


def draw_examples(
    figure: SubFigure, examples: list[tuple[Record, Tensor | None]], source: Source, names: Names
) -> None:
    named = partial(class_name, names)
    axes = figure.subplots(3, len(examples), squeeze=False)
    for (top, middle, bottom), (record, point) in zip(axes.T, examples, strict=True):
        clean = source.read([record.id])[0].cpu()
        label = int(source.labels[record.id])
        example = clean if point is None else point
        show_image(top, clean, source.bounds)
        show_change(middle, example - clean)
        show_image(bottom, example, source.bounds)
        top.set_title(f"sample {record.id}\n{named(label)}", fontsize=10, parse_math=False)
        outcome = "not broken" if record.robust else named(record.target)
        if not record.correct:
            outcome += "\n(when clean)"
        bottom.set_xlabel(outcome, parse_math=False)
    for ax, name in zip(axes[:, 0], ("clean", "change,\nstretched", "adversarial"), strict=True):
        ax.set_ylabel(name)


def convergence(records: list[Record]) -> tuple[np.typing.NDArray[np.float64], ...]:
    """Mean passes per image, and accuracy, had no image been allowed more than each count. The
    first point is the clean pass."""
    passes = np.array([record.forwards + record.backwards for record in records])
    caps, ended = np.unique(np.append(passes, 1), return_counts=True)
    ended[caps == 1] -= 1
    spent = np.cumsum(caps * ended) + caps * (len(records) - np.cumsum(ended))
    broken_at = np.sort(
        [n if r.correct else 1 for n, r in zip(passes, records, strict=True) if not r.robust]
    )
    return spent / len(records), 1 - np.searchsorted(broken_at, caps, "right") / len(records)


def draw_queries(ax: Axes, records: list[Record]) -> None:
    """Robust accuracy against the most queries that any one image may get."""
    most = max(record.forwards for record in records)
    needed = np.sort([r.forwards if r.correct else 1 for r in records if not r.robust])
    budgets = np.unique([1, *needed, most])
    accuracy = 1 - np.searchsorted(needed, budgets, "right") / len(records)
    ax.step(budgets, 100 * accuracy, where="post", marker="o", markevery=[0, -1])
    ax.set(xscale="log", xlabel="queries allowed for each image", ylabel="robust accuracy, %")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_minor_formatter("")
    ax.grid(alpha=0.25)
    ax.set_title(f"{accuracy[-1]:.2%} robust after {most:,} queries", fontsize=10)


def draw_shares(ax: Axes, records: list[Record]) -> None:
    """A random model's search ends at no first success, so its passes tell nothing."""
    titles = []
    for index, name in enumerate(("clean", "robust")):
        rows = [record.hits[index] for record in records if record.hits]
        shares = np.sort([100 * row.count("1") / len(row) for row in rows])[::-1]
        ax.stairs(shares, baseline=None, label=name, clip_on=False)
        titles.append(f"{shares.mean():.2f}% {name}")
    ax.set(xlabel="images, in order of that share", ylabel="draws that are right, %", ylim=(0, 100))
    ax.locator_params("x", integer=True)
    ax.legend()
    ax.grid(alpha=0.25)
    ax.set_title(", ".join(titles), fontsize=10)


def draw_convergence(ax: Axes, records: list[Record]) -> None:
    spent, accuracy = convergence(records)
    ax.step(spent, 100 * accuracy, where="post", marker="o", markevery=[0, -1])
    ax.set(xscale="log", xlabel="passes per image, without the set-up", ylabel="robust accuracy, %")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spent[-1] < 300 else (1,)))
    ax.xaxis.set_minor_formatter("")
    ax.grid(alpha=0.25)
    last_fall = spent[np.argmax(accuracy == accuracy[-1])]
    if accuracy[-1] == 0:
        tail = "no image is left to break"
    elif len(spent) == 1:
        tail = "no image was attacked"
    elif accuracy[-1] == accuracy[0]:
        tail = "no image was broken"
    else:
        tail = f"last image broken after {last_fall:,.0f} of {spent[-1]:,.0f} passes"
    ax.set_title(f"{accuracy[-1]:.2%} robust\n{tail}", fontsize=10)


def chosen_samples(
    records: list[Record],
    examples: Mapping[int, Tensor],
    source: Callable[[], Source],
    usual: list[int],
    asked: Iterable[int] | None,
) -> tuple[list[tuple[Record, Tensor | None]], Source | None]:
    """With their examples, and the clean images if there is anything to show."""
    chosen = usual
    if asked is not None:
        chosen = [check_whole("a sample", i, 0, len(records) - 1) for i in asked]
        check_limit(len(chosen), MOST_EXAMPLES, "samples in a plot", "make several")
    if not chosen:
        return [], None
    try:
        return [(records[i], examples.get(i)) for i in chosen], source()
    except InputError:  # a folder may lack its examples, or its clean images
        if asked is not None:
            raise
        return [], None


def picture(
    records: list[Record],
    examples: Mapping[int, Tensor],
    source: Callable[[], Source],
    names: Names = None,
    samples: Iterable[int] | None = None,
    by_queries: bool = False,
) -> Figure:
    draw_cost = draw_queries if by_queries else draw_convergence
    if all(record.hits for record in records):
        draw_cost = draw_shares
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    broken = [*islice((index for index in sorted(examples) if records[index].broken), EXAMPLES)]
    chosen, clean = chosen_samples(records, examples, source, broken, samples)
    if clean is None:
        draw_cost(figure.subplots(), records)
        return figure
    widths = 0.4 + 1.25 * len(chosen), 5
    figure.set_figwidth(sum(widths))
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=widths)[0]
    draw_examples(left, chosen, clean, names)
    draw_cost(right.subplots(), records)
    return figure


def accuracy_steps(distances: Tensor, end: float) -> tuple[np.typing.NDArray[np.float64], ...]:
    """Radii up to the end, and the robust accuracy in per cent from each."""
    finite = distances[distances.isfinite()].sort().values.numpy()
    radii = np.unique([0, *finite[finite < end], end])
    return radii, 100 - 100 * np.searchsorted(finite, radii, "right") / len(distances)


def curve_picture(distances: Tensor, norm: str, max_eps: float) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    ax = figure.subplots()
    furthest = float(distances.nan_to_num(posinf=0).max())
    end = max_eps if max_eps < np.inf else 1.05 * furthest
    radii, accuracies = accuracy_steps(distances, end)
    ax.step(radii, accuracies, where="post", clip_on=False)
    ax.set(xlabel=axis_label(norm), ylabel="robust accuracy, %")
    ax.set(xlim=(0, end or 1), ylim=(0, 100))
    ax.locator_params("x", integer=norm in THREATS and THREATS[norm].is_discrete)
    median = float(distances.median())
    shown = f"{median:.3g}" if median < np.inf else "beyond the plot"
    ax.set_title(f"{len(distances):,} images, median distance {shown}")
    ax.grid(alpha=0.3)
    return figure

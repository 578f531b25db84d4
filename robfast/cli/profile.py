"""`robfast profile`."""

import json
import os
import re
import sys
from contextlib import redirect_stdout
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Annotated

import torch
from rich.console import Console
from rich.table import Table
from typer import Option

from robfast import profiling
from robfast.cli import options
from robfast.core.errors import InputError


def whole_numbers(option: str, text: str) -> list[int]:
    parts = re.split(r"\s*[,x×]\s*", text.strip())
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"{option} takes positive whole numbers with commas between, not {text!r}")
    return list(map(int, parts))


def profile(
    model: options.ModelName = None,
    shape: Annotated[
        str | None, Option(help="Of one image. Default: the model's if known, else 3,32,32.")
    ] = None,
    *,
    weights: options.WeightOptions,
    batch_sizes: Annotated[str, Option(help="With commas.")] = "1,16,64",
    tune: Annotated[
        list[str] | None, Option(help="A tuning to time. Default: all that suit the device.")
    ] = None,
    compiled: Annotated[bool, Option("--compile", help="Add compiled forms. Slow.")] = False,
    n: Annotated[int, Option("-n", min=1, help="Images to predict the time for.")] = 10_000,
    device: options.Device = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Time a model's forward and gradient passes, and predict an evaluation's time."""
    options.check_plot(plot)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's memory profiler chatters otherwise
    recipe, place = weights.recipe(model), options.use_device(device)
    if shape is None:
        side = recipe.sizing().crop or recipe.sizing().resize or 32
        shape = f"3,{side},{side}" if model else "1,28,28"
    sides = whole_numbers("--shape", shape)
    with redirect_stdout(sys.stderr), Console(stderr=True).status("timing"):
        found = profiling.profile(
            recipe.load(),
            torch.rand(8, *sides, generator=torch.Generator().manual_seed(0)),
            batch_sizes=whole_numbers("--batch-sizes", batch_sizes),
            tunings=tune,
            compiled=compiled,
            device=place,
        )
    for line in found.skipped:
        print(f"note: skipped {line}", file=sys.stderr)
    if as_json:
        costs = [cost._asdict() for cost in found.costs]
        extra = {"costs": costs, "n": n, "predicted_seconds": found.predict(n)}
        print(json.dumps({"version": 1, **vars(found), **extra}, indent=2))
    else:
        show(found, n)
    if plot:
        draw(found, plot)


def show(found: profiling.Profile, n: int) -> None:
    table = Table("tuning", box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in ("batch", "forward µs", "gradient µs", "step", "peak MB"):
        table.add_column(name, justify="right", no_wrap=True)
    table.columns[0].overflow = "fold"
    for cost in found.costs:
        table.add_row(
            cost.tuning,
            str(cost.batch_size),
            f"{cost.forward * 1e6:,.0f} ±{cost.forward_spread / 2:3.0%}",
            f"{cost.gradient * 1e6:,.0f} ±{cost.gradient_spread / 2:3.0%}",
            f"{cost.step_share:.1%}",
            f"{cost.peak_bytes / 1e6:,.1f}",
        )
    console = Console(highlight=False)
    console.print(table)
    console.print(
        f"\nPer image on {found.device} with {found.threads} threads: median ± half the "
        f"interquartile range.\nPredicted for {n:,} images, if about half are robust:"
    )
    for name, seconds in found.predict(n).items():
        console.print(f"  {name:<11}{timedelta(seconds=round(seconds))}")


def draw(found: profiling.Profile, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panels = {"forward": "forward", "gradient": "forward + input gradient"}
    sizes = sorted({cost.batch_size for cost in found.costs})
    for ax, (kind, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for tuning, group in groupby(found.costs, lambda cost: cost.tuning):
            points = sorted(
                (c.batch_size, getattr(c, kind) * 1e6, getattr(c, f"{kind}_spread")) for c in group
            )
            x, y, _ = zip(*points, strict=True)
            ax.errorbar(
                x, y, [time * spread / 2 for _, time, spread in points], marker="o", label=tuning
            )
        ax.set(title=title, xscale="log", yscale="log", xlabel="batch size", ylabel="µs per image")
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.label_outer()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path)

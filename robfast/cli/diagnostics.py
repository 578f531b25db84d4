"""`robfast profile` and `selftest`: how a model and the kernels run on this machine."""

import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
from rich.console import Console
from rich.table import Column
from rich.text import Text

from robfast import bundled, profiling
from robfast._core import Norm
from robfast.attacks.pgd import PGD
from robfast.cli import options
from robfast.cli.summaries import print_json
from robfast.core.errors import InputError, RobfastError, first_line
from robfast.core.timing import timings
from robfast.evaluation import evaluate
from robfast.kernels import available_backends, dispatch
from robfast.kernels.activation import choice
from robfast.kernels.activation.eager_activation import Activation
from robfast.kernels.steps.comparison import compare, hs_workload
from robfast.reports.terminal import TIGHT, plain_console, print_table, right_aligned
from robfast.tuning.options import Tuning, reduced_precisions

SHAPES = ((64, 3072), (16, 150528))
NORM_NAMES = {Norm.LINF: "L∞", Norm.L2: "L2", Norm.L1: "L1"}
ACTIVATIONS = (Activation("ramp", low=0.0), Activation("silu"), Activation("gelu"))
GRAPHED_IMAGES = 8
GRAPHED_STEPS = 100
MARGIN_TOLERANCE = 0.05  # in the bundled model's logits


def step_seconds(name: str, device: torch.device, rows: int, length: int) -> dict[Norm, float]:
    works = {
        norm: hs_workload(dispatch.load(name), device, rows, length, norm) for norm in NORM_NAMES
    }
    repeats = {"cpp": 9, "eager": 3, "triton": 9 if device.type == "cuda" else 1}[name]
    return {norm: median(timings(work, device, repeats)) for norm, work in works.items()}


def verdict(has_passed: bool) -> Text:
    return Text("ok", "green") if has_passed else Text("WRONG", "red")


def check_steps() -> list[str]:
    """Prints a table, and returns the faults."""
    lines: list[list[Text | str]] = []
    failed = set()
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        for rows, length in SHAPES:
            seconds = {}
            for name in reversed(available_backends(device)):  # eager first
                backend = dispatch.load(name)
                plain, searched = (
                    compare(backend, device, length, thresholds=t) for t in (False, True)
                )
                seconds[name] = step_seconds(name, device, rows, length)
                for norm, taken in seconds[name].items():
                    mismatch = plain if norm == Norm.LINF else searched
                    case = [device.type, name, f"{rows} × {length}", NORM_NAMES[norm]]
                    errors = [f"{mismatch.state:.1g}", f"{mismatch.stats:.1g}"]
                    speed = [f"{taken * 1e3:.2f} ms", f"{seconds['eager'][norm] / taken:.1f}×"]
                    lines.append([*case, *errors, *speed, verdict(mismatch.passed)])
                    if not mismatch.passed:
                        failed.add(name)
    figures = right_aligned("point\nerror", "β\nerror", "HS step", "speed-up", "")
    print_table(["device", "back end", "rows × length", "norm", *figures], lines)
    return [f"the {name} step is wrong, so use --backend eager" for name in sorted(failed)]


def activation_agrees(activation: Activation, dtype: torch.dtype) -> bool:
    """With every operand, so that all of the kernel's code runs."""
    variant = choice.Variant(activation, dtype, torch.channels_last, given=(True,) * 5)
    return choice.agrees(choice.load(), torch.device("cuda"), variant)


def search_agrees(tuning: Tuning) -> bool:
    """A search must end where one on the model itself does. It would not on a stale graph."""
    model = bundled.model().to("cuda")
    images, labels = (part[:GRAPHED_IMAGES] for part in bundled.data())
    job = model, images, labels, bundled.EPS / 2, PGD(steps=GRAPHED_STEPS)
    plain = evaluate(*job, tune="off", batch_size=GRAPHED_IMAGES)
    tuned = evaluate(*job, tune=str(tuning), batch_size=GRAPHED_IMAGES)
    gaps = (tuned.margin - plain.margin)[plain.robust].abs()
    return tuned.tuning == str(tuning) and bool(gaps.max() <= MARGIN_TOLERANCE)


def check_gpu() -> list[str]:
    """Prints a line for each check as it ends, and returns the faults."""
    precisions = [Tuning.OFF, *reduced_precisions(torch.device("cuda"))]
    checks = {}
    for precision in precisions:
        dtype = precision.dtype or torch.float32
        for activation in ACTIVATIONS:
            name = f"{activation.kind} kernel in {str(dtype).removeprefix('torch.')}"
            checks[name] = partial(activation_agrees, activation, dtype)
    for precision in precisions[:2]:
        tuning = Tuning.FROZEN | precision | Tuning.GRAPHS
        checks[f"search with {tuning}"] = partial(search_agrees, tuning)
    faults = []
    for name, check in checks.items():
        try:
            fault = None if check() else "is wrong"
        except Exception as error:  # a compiler or a driver can fail in any way
            fault = f"failed ({first_line(error)})"
        plain_console().print(f"{name}:", verdict(fault is None))
        if fault:
            faults.append(f"the {name} {fault}, so use --tune off")
    return faults


def selftest() -> None:
    """A step kernel moves the images along their gradients and projects them back onto the threat's
    ball. Each is compared with plain PyTorch on the CPU. On a GPU, the activation kernels and CUDA
    graphs are checked too."""
    faults = check_steps()
    if torch.cuda.is_available():
        faults += check_gpu()
    else:
        Console().print("There is no CUDA device, so Triton's kernels and graphs were not checked.")
    if faults:
        raise RobfastError("; ".join(faults))


def whole_numbers(option: str, text: str) -> list[int]:
    parts = re.split(r"\s*[,x×]\s*", text.strip())
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"{option} takes positive whole numbers with commas between, not {text!r}")
    return list(map(int, parts))


def profile(
    model: options.ModelName = None,
    shape: Annotated[
        str | None,
        options.data_option(
            metavar="C,H,W",
            help="The shape of one image. Default: the model's if it is known, or else 3,32,32.",
        ),
    ] = None,
    *,
    weights: options.WeightOptions,
    batch_sizes: Annotated[
        str, options.speed_option(help="The batch sizes to time, with commas between.")
    ] = "1,16,64",
    tune: Annotated[
        list[str] | None,
        options.speed_option(
            metavar="TUNING",
            help="A tuning to time, such as off or frozen+channels-last. Repeat the option for "
            "several. Default: all that suit the device.",
        ),
    ] = None,
    compiled: Annotated[
        bool,
        options.speed_option(
            "--compile", help="Also time the model under torch.compile, which is slow to start."
        ),
    ] = False,
    n: Annotated[
        int, options.data_option("-n", min=1, help="The number of images to predict the time for.")
    ] = 10_000,
    device: options.Device = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """It times forward and gradient passes on random images, for each batch size and tuning. A
    tuning is a way to run the model faster, such as another memory layout."""
    options.check_plot(plot)
    # A normalisation that the checkpoint stores makes no difference to the time.
    recipe = replace(weights.recipe(model), mean=(0.0,), std=(1.0,))
    place = options.use_device(device)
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
        print_json(vars(found) | extra)
    else:
        print_profile(found, n)
    if plot:
        plot_profile(found, plot)


def print_profile(found: profiling.Profile, n: int) -> None:
    rows = [
        (
            cost.tuning,
            str(cost.batch_size),
            f"{cost.forward * 1e6:,.0f} ±{cost.forward_spread / 2:3.0%}",
            f"{cost.gradient * 1e6:,.0f} ±{cost.gradient_spread / 2:3.0%}",
            f"{cost.step_share:.1%}",
            f"{cost.peak_bytes / 1e6:,.1f}",
        )
        for cost in found.costs
    ]
    figures = right_aligned("batch", "forward µs", "gradient µs", "step", "peak MB", no_wrap=True)
    print_table([Column("tuning", overflow="fold"), *figures], rows, padding=TIGHT)
    console = plain_console()
    premise = "of this random model" if found.is_random else "if about half are robust"
    threads = "1 thread" if found.threads == 1 else f"{found.threads} threads"
    console.print(
        f"\nPer image on {found.device} with {threads}: median ± half the interquartile range.\n"
        "The step is the attack's own share of the time.\n"
        f"Predicted for {n:,} images, {premise}:"
    )
    for name, seconds in found.predict(n).items():
        console.print(f"  {name:<11}{timedelta(seconds=round(seconds))}")


def plot_profile(found: profiling.Profile, path: Path) -> None:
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

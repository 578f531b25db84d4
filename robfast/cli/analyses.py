"""`robfast study`: analyses of how attacks behave."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from robfast.cli import options
from robfast.core.errors import InputError, writing
from robfast.core.settings import choose
from robfast.core.text import as_csv, printable, radius_text
from robfast.core.workers import Workers
from robfast.data.sources import TensorSource
from robfast.reports.terminal import print_table, right_aligned, say

if TYPE_CHECKING:
    from robfast.studies.figures import StudyResult

STUDY_NAMES = (
    "On ACG: diversity, targets, beta, switch, restarts or toy. "
    "On CR: relaxation, overlap or components."
)


def study(
    name: Annotated[str, Argument(help=STUDY_NAMES)],
    model: options.ModelName = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for NAME.csv and NAME.png.")
    ] = Path("studies"),
    *,
    weights: options.WeightOptions,
    eps: options.Radius = None,
    seed: Annotated[
        int, options.attack_option(metavar="N", help="The seed of the attacks' random choices.")
    ] = 0,
    tune: Annotated[
        str | None,
        options.speed_option(
            metavar="MODE",
            help="As for `robfast evaluate`. Default: one float32 tuning for all attacks.",
        ),
    ] = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """ACG is Auto Conjugate Gradient, and CR is Constraint Relaxation. Without -n, a study takes 80
    to 1,000 images."""
    from robfast.studies import STUDIES  # matplotlib is slow to import
    from robfast.studies.acg import toy
    from robfast.studies.lab import Lab, float32_tuning

    name = choose("study", name, {key: key for key in (*STUDIES, "toy")})
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    if name == "toy":
        if any((model, weights.weights, eps, data.data, data.dataset, n)):
            raise InputError("the toy study has its own function and box; give it only --out")
        return print_and_save(toy(), out / name)
    entry = data.entry(model, weights, n).at(eps, norm="Linf")
    place = options.use_device(device)
    if entry.eps == 0:
        raise InputError("there is no search to study at a radius of 0; give a larger --eps")
    analysis, default_count = STUDIES[name]
    with redirect_stdout(sys.stderr):  # the user's model may print
        network, source = entry.load(place, Workers())
        if n is None and len(source) > default_count:
            source = TensorSource(
                source.read(range(default_count)), source.labels[:default_count], source.bounds
            )
        pixels = {"eps": entry.eps, "mean": entry.model.mean, "std": entry.model.std}
        how = {"tune": tune or float32_tuning(place), "batch_size": batch_size, "device": place}
        result = analysis(Lab(network, source, seed, {**pixels, **how, "progress": True}, print))
    title = f"{name}: {printable(entry.name)}, {len(source):,} images, ε = {radius_text(entry.eps)}"
    if "success" in result.table[0]:  # the axis is zoomed in, so one image can look like a lot
        title += f"; one image is {100 / len(source):.2g} points"
    result.figure.suptitle(title, parse_math=False)
    print(title)
    return print_and_save(result, out / name)


def print_and_save(result: "StudyResult", stem: Path) -> None:
    from robfast.studies.figures import cell_text

    first, *others = columns = list({key: None for row in result.table for key in row})
    headings = right_aligned(*(key.replace("_", " ") for key in others))
    cells = ([cell_text(row.get(key)) for key in columns] for row in result.table)
    print_table([first.replace("_", " "), *headings], cells)
    tables = {Path(f"{stem}.csv"): result.table, Path(f"{stem}-steps.csv"): result.steps}
    written = {path: rows for path, rows in tables.items() if rows}
    with writing(stem.parent):
        for path, rows in written.items():
            path.write_text(as_csv(rows), "utf-8", newline="")
        result.figure.savefig(f"{stem}.png", dpi=130)
    say(f"wrote {stem}.png, {', '.join(path.name for path in written)}")

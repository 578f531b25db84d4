"""`robfast study`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Column, Table
from typer import Argument, Option

from robfast.cli import options
from robfast.core.errors import InputError, writing
from robfast.core.settings import choose
from robfast.core.text import as_csv, printable, radius_text
from robfast.core.workers import Workers
from robfast.data.sources import TensorSource

if TYPE_CHECKING:
    from robfast.studies.findings import Findings

NAMES = "diversity, targets, beta, switch, restarts, toy, relaxation, overlap or components."


def study(
    name: Annotated[str, Argument(help=NAMES)],
    model: options.ModelName = None,
    out: Annotated[Path, Option(help="For NAME.csv and NAME.png.")] = Path("studies"),
    *,
    weights: options.WeightOptions,
    eps: options.Radius = None,
    seed: Annotated[int, Option(help="Of the attacks.")] = 0,
    tune: Annotated[str | None, Option(help="Default: a float32 copy for all attacks.")] = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """Repeat an analysis from the ACG or CR paper. Without -n, on 80 to 1,000 images."""
    from robfast.studies.catalogue import STUDIES  # matplotlib is slow to import
    from robfast.studies.lab import Lab, float32_tuning
    from robfast.studies.toy import toy

    name = choose("study", name, {key: key for key in (*STUDIES, "toy")})
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    if name == "toy":
        if any((model, weights.weights, eps, data.data, data.dataset, n)):
            raise InputError("the toy study has its own function and box; give it only --out")
        return present(toy(), out / name)
    entry, place = data.entry(model, weights, n).at(eps, norm="Linf"), options.use_device(device)
    if entry.eps == 0:
        raise InputError("there is no search to study at a radius of 0; give a larger --eps")
    analysis, usual = STUDIES[name]
    with redirect_stdout(sys.stderr):  # the user's model may print
        network, source = entry.load(place, Workers())
        if n is None and len(source) > usual:
            source = TensorSource(source.read(range(usual)), source.labels[:usual], source.bounds)
        pixels = {"eps": entry.eps, "mean": entry.model.mean, "std": entry.model.std}
        how = {"tune": tune or float32_tuning(place), "batch_size": batch_size, "device": place}
        findings = analysis(Lab(network, source, seed, {**pixels, **how, "progress": True}, print))
    title = f"{name}: {printable(entry.name)}, {len(source):,} images, ε = {radius_text(entry.eps)}"
    if "success" in findings.table[0]:  # on a close scale, a single image looks like a large gap
        title += f"; one image is {100 / len(source):.2g} points"
    findings.figure.suptitle(title, parse_math=False)
    print(title)
    return present(findings, out / name)


def present(findings: "Findings", stem: Path) -> None:
    from robfast.studies.findings import cell

    first, *others = columns = list({key: None for row in findings.table for key in row})
    headers = (Column(key.replace("_", " "), justify="right") for key in others)
    table = Table(first.replace("_", " "), *headers, box=None, pad_edge=False)
    for row in findings.table:
        table.add_row(*(cell(row.get(key)) for key in columns))
    Console().print(table)
    tables = {Path(f"{stem}.csv"): findings.table, Path(f"{stem}-steps.csv"): findings.steps}
    written = {path: rows for path, rows in tables.items() if rows}
    with writing(stem.parent):
        for path, rows in written.items():
            path.write_text(as_csv(rows), "utf-8", newline="")
        findings.figure.savefig(f"{stem}.png", dpi=130)
    print(f"wrote {stem}.png, {', '.join(path.name for path in written)}")

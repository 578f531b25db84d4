"""`robfast corruptions`, and what `models` does with `--norm corruptions`."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

from rich.table import Column
from typer import Argument, Context, Option

from robfast.catalog import published
from robfast.catalog.published import CORRUPTIONS, CORRUPTIONS_3D, Member
from robfast.cli import options
from robfast.cli.summaries import print_json, print_rows
from robfast.core.config import HELP, HELP_NORMS
from robfast.core.errors import InputError
from robfast.core.text import printable
from robfast.data.corrupted import Choice
from robfast.reports.board_jobs import CorruptionJob
from robfast.reports.corruptions import CorruptionRow, corruption_row
from robfast.reports.terminal import TIGHT, print_table, right_aligned


def parse_board(context: Context, norm: str) -> str | None:
    name = norm.strip().lower()
    return name if name in (CORRUPTIONS, CORRUPTIONS_3D) else options.given_norm(context, norm)


NormOrCorruptions = Annotated[
    str | None,
    options.threat_option(
        callback=parse_board,
        show_default=False,
        help=f"{HELP_NORMS} Or corruptions or corruptions_3d, to rank by accuracy on corrupted "
        "images. Default: a RobustBench model's own, or else Linf.",
    ),
]
Kinds = Annotated[
    str | None,
    options.data_option(metavar="NAMES", help="Only these kinds of corruption, such as fog,snow."),
]
Severities = Annotated[
    str | None,
    options.data_option(
        metavar="NUMBERS", help="Only these severities of corruption, such as 3,5."
    ),
]


def print_row(row: CorruptionRow) -> None:
    def cells(name: str, shares: list[float]) -> list[str]:
        return [printable(name), *(f"{100 * share:.2f}" for share in [*shares, fmean(shares)])]

    accuracies = row.result.accuracies
    grid = [cells(kind, list(shares.values())) for kind, shares in accuracies.items()]
    severities = row.result.severities
    means = [fmean(shares[severity] for shares in accuracies.values()) for severity in severities]
    grid.append(cells("mean", means))
    print_table(["accuracy, % by severity", *right_aligned(*map(str, severities), "mean")], grid)
    print()
    figures = {heading: figure.text for heading, figure in row.summary.columns.items()}
    for heading, number in row.published.values():
        figures[heading] += f"  (published: {number:.2f}%)"
    lines = {
        "model": row.name,
        "data": f"{row.data}, {row.summary.n:,} images of each kind and severity",
        "mean accuracy": figures.pop("accuracy"),
    }
    print_rows(lines | figures)


def corruptions(
    model: Annotated[str, Argument(help="Named as for `robfast evaluate`.")],
    *,
    weights: options.WeightOptions,
    dataset: options.Dataset = None,
    data_dir: Annotated[
        Path,
        options.data_option(
            help="The folder that holds CIFAR-10-C, CIFAR-100-C, ImageNet-C or ImageNet-3DCC."
        ),
    ] = Path("data"),
    three_d: Annotated[
        bool, options.data_option("--3d", help="Use ImageNet-3DCC instead of ImageNet-C.")
    ] = False,
    own_set: Annotated[
        Path | None,
        options.data_option(
            "--data", metavar="DIR", help="A set of your own, laid out as CIFAR-10-C or ImageNet-C."
        ),
    ] = None,
    kinds: Kinds = None,
    severities: Severities = None,
    logits: options.Logits = None,
    class_names: options.ClassNames = None,
    mean: Annotated[str | None, options.data_option(help=HELP["mean"])] = None,
    std: Annotated[str | None, options.data_option(help=HELP["std"])] = None,
    model_layout: options.ModelLayout = None,
    resize: Annotated[
        int | None,
        options.data_option(
            min=1,
            metavar="N",
            help="Scale the images to this shorter side, inside an hf: or timm: model.",
        ),
    ] = None,
    n: options.Count = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Save the results in this folder. Run the same command again to resume.",
        ),
    ] = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """It reads the corrupted copies of a standard test set, as RobustBench does, and runs no
    attack."""
    if not (dataset or own_set or weights.recipe(model, norm=CORRUPTIONS).member):
        raise InputError(
            "name the model's data set with --dataset: cifar10, cifar100 or imagenet; or give a "
            "set of your own with --data"
        )
    data = options.DataOptions(
        data=own_set,
        dataset=dataset,
        data_dir=data_dir,
        logits=logits,
        class_names=class_names,
        model_layout=model_layout,
        mean=mean,
        std=std,
    )
    entry = data.entry(model, weights, n, CORRUPTIONS)
    if resize:
        if not entry.model.is_from_hub:
            raise InputError("--resize is for hf: and timm: models; leave it out")
        entry = replace(entry, model=entry.model.for_arrays(resize))
    job = CorruptionJob(three_d, options.use_device(device), batch_size, Choice(kinds, severities))
    with redirect_stdout(sys.stderr):  # the user's model may print
        result = job.measure(entry, out)
    if out:
        entry.save(out)
    row = corruption_row(result, entry, out or Path())
    if as_json:
        print_json(row.shares())
    else:
        print_row(row)


def list_members(members: list[Member], three_d: bool, as_json: bool) -> None:
    table = published.corruption_table()
    known = [m for m in members if m in table and table[m].of(three_d)[0] is not None]
    if not known:
        raise InputError("no such model has a published figure there; leave out --norm")
    if as_json:
        fields = "dataset", "name", "architecture", "clean", "norm"
        listed = [{key: getattr(m, key) for key in fields} | table[m]._asdict() for m in known]
        print_json({"models": listed})
        return
    rows = []
    for member in known:
        numbers = member.clean, *table[member].of(three_d)
        rows.append([member.full_name, *("" if x is None else f"{x:.2f}" for x in numbers)])
    columns = right_aligned("clean", "corrupted", "mCE", no_wrap=True)
    print_table([Column("model", overflow="fold"), *columns], rows, padding=TIGHT)

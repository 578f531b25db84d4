"""`robfast corruptions`, and what `models` and `leaderboard` do with `--norm corruptions`."""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
from rich.table import Column
from typer import Argument, Context

from robfast.catalog import published
from robfast.catalog.entry import Entry
from robfast.catalog.published import CORRUPTIONS, CORRUPTIONS_3D, Member
from robfast.cli import options
from robfast.cli.summaries import print_json, print_rows
from robfast.core.config import HELP, HELP_NORMS
from robfast.core.errors import InputError, RobfastError
from robfast.core.text import printable
from robfast.data.corrupted import SEVERITIES
from robfast.reports.corruptions import FILE, CorruptionBoard
from robfast.reports.terminal import TIGHT, print_table, right_aligned, say


def given_board(context: Context, norm: str) -> str | None:
    name = norm.strip().lower()
    return name if name in (CORRUPTIONS, CORRUPTIONS_3D) else options.given_norm(context, norm)


NormOrCorruptions = Annotated[
    str | None,
    options.threat_option(
        callback=given_board,
        show_default=False,
        help=f"{HELP_NORMS} Or corruptions or corruptions_3d, to rank by accuracy on corrupted "
        "images. Default: a RobustBench model's own, or else Linf.",
    ),
]


def per_cent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.2f}"


def beside_published(summary: dict[str, Any], key: str) -> str:
    theirs = summary[f"published_{key}"]
    return f"{summary[key]:.2%}" + ("" if theirs is None else f"  (published: {theirs:.2%})")


def print_summary(summary: dict[str, Any]) -> None:
    def cells(name: str, shares: Iterable[float]) -> list[str]:
        return [name, *map(per_cent, [*(row := list(shares)), fmean(row)])]

    grid = summary["accuracies"]
    rows = [cells(kind, shares) for kind, shares in grid.items()]
    rows.append(cells("mean", map(fmean, zip(*grid.values(), strict=True))))
    print_table(["accuracy, % by severity", *right_aligned(*map(str, SEVERITIES), "mean")], rows)
    print()
    data = f"{summary['data']}, {summary['n']:,} images of each kind and severity"
    lines = {"model": summary["model"], "data": data}
    lines["mean accuracy"] = beside_published(summary, "accuracy")
    print_rows(
        lines | ({} if summary["mce"] is None else {"mCE": beside_published(summary, "mce")})
    )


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
    mean: Annotated[str | None, options.data_option(help=HELP["mean"])] = None,
    std: Annotated[str | None, options.data_option(help=HELP["std"])] = None,
    n: options.Count = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """It reads the corrupted copies of a standard test set, as RobustBench does, and runs no
    attack."""
    if not (dataset or weights.recipe(model, norm=CORRUPTIONS).member):
        raise InputError("name the model's data set with --dataset: cifar10, cifar100 or imagenet")
    given = options.DataOptions(dataset=dataset, data_dir=data_dir, mean=mean, std=std)
    entry = given.entry(model, weights, n, CORRUPTIONS)
    board = CorruptionBoard(three_d, options.use_device(device), batch_size)
    with redirect_stdout(sys.stderr):  # the user's model may print
        data = board.data_of(entry)
        summary = board.summary(entry, entry.model.load(), data)
    (print_json if as_json else print_summary)(summary)


def list_members(members: list[Member], three_d: bool, as_json: bool) -> None:
    figures = published.corruption_figures()
    known = {m: figures[m.full_name] for m in members if m.norm == CORRUPTIONS}
    known = {m: found for m, found in known.items() if found.of(three_d)[0] is not None}
    if not known:
        raise InputError("no such model has a published figure there; leave out --norm")
    if as_json:
        fields = "dataset", "name", "architecture", "clean", "norm"
        listed = [{key: getattr(m, key) for key in fields} | f._asdict() for m, f in known.items()]
        print_json({"models": listed})
        return
    rows = (
        [m.full_name, *("" if x is None else f"{x:.2f}" for x in (m.clean, *found.of(three_d)))]
        for m, found in known.items()
    )
    columns = right_aligned("clean", "corrupted", "mCE", no_wrap=True)
    print_table([Column("model", overflow="fold"), *columns], rows, padding=TIGHT)


def rank(entries: list[Entry], out: Path, board: CorruptionBoard) -> None:
    if torch.distributed.is_torchelastic_launched():
        raise InputError("corruptions run in one process; leave out torchrun")
    with redirect_stdout(sys.stderr):
        rows, failures = board.run(entries, out)
    headings = {"accuracy": "accuracy", "published_accuracy": "published"}
    headings |= {"mce": "mCE", "published_mce": "published"}
    for (data, n), group in groupby(rows, lambda row: (row["data"], row["n"])):
        table = list(group)
        keys = [key for key in headings if any(row[key] is not None for row in table)]
        print(f"{data}, {n:,} images of each kind and severity, in per cent")
        print_table(
            ["#", Column("model", overflow="fold"), *right_aligned(*(headings[k] for k in keys))],
            (
                [str(r["rank"]), printable(r["model"]), *(per_cent(r[k]) for k in keys)]
                for r in table
            ),
        )
        print()
    say(f"wrote {out / FILE}, .csv")
    if failures:
        raise RobfastError(
            f"{len(failures)} of {len(entries)} models failed; the lines above say why"
        )

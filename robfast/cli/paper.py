"""`robfast paper`."""

import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from robfast.catalog.entry import Entry
from robfast.cli import options
from robfast.core.errors import RobfastError
from robfast.core.text import printable
from robfast.core.threat import parse_norm
from robfast.core.workers import Workers, launched_workers
from robfast.leaderboard.board import Board, CurveBoard, folder_name
from robfast.reports.rows import read_row
from robfast.results.curve import Curve
from robfast.results.stored import load

if TYPE_CHECKING:
    from robfast.reports.paper import Paper

CURVE_REACH = 1.5  # times a norm's largest radius


def parse_threats(given: list[str]) -> list[tuple[str, str]]:
    """Norms and radii. A norm holds until the next, within one option."""
    threats = []
    for text in given:
        norm = "Linf"
        for part in options.split_radii(text):
            named, _, radius = part.replace("=", ":").rpartition(":")
            norm = parse_norm(named) if named else norm
            threats.append((norm, radius.strip()))
    return threats


def by_threat(entries: list[Entry], threats: list[tuple[str, str]]) -> dict[str, dict[str, Entry]]:
    """Each threat's entries, by their names in the table."""
    has_one_data = len({entry.data.title for entry in entries}) == 1
    columns: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        name = entry.name if has_one_data else f"{entry.name} ({entry.data.title})"
        name += f" ({entry.norm})" * any(name in column for column in columns.values())
        for placed in [entry.at(radius, norm=norm) for norm, radius in threats] or [entry]:
            columns[str(placed.threat)][name] = placed
    return columns


def finished(board: Board, entries: dict[str, Entry], workers: Workers) -> dict[str, Path]:
    """The folders of those that did not fail."""
    print(f"{board.root.name}:", file=sys.stderr)
    named = [replace(entry, name=name) for name, entry in entries.items()]
    outcomes = board.run(named, workers)
    return {
        entry.name: board.root / folder_name(entry)
        for entry, outcome in zip(named, outcomes, strict=True)
        if not outcome.error
    }


def show(found: "Paper") -> None:
    console, rows = Console(highlight=False, markup=False, emoji=False), found.grid()
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in rows[0]:
        table.add_column(name, justify="left" if name == "model" else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row.values()))
    console.print(table)
    console.print(found.caption(), style="dim")
    for remark in found.remarks():
        console.print(printable(f"* {remark}"), style="yellow", soft_wrap=True)


def paper(
    models: options.ModelNames,
    threats: Annotated[
        list[str] | None,
        Option(help="Norms and radii, such as Linf:4/255,8/255,L2:0.5. Default: each model's own."),
    ] = None,
    seeds: Annotated[
        int, Option(min=1, max=100, help="How many seeds of the attack, from --seed on.")
    ] = 3,
    curves: Annotated[bool, Option(help="Also find the accuracy at every radius.")] = True,
    out: Annotated[
        Path, Option(help="For the tables, figures and runs. The same command resumes it.")
    ] = Path("paper"),
    *,
    weights: options.BoardOptions,
    search: options.SearchOptions,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """Evaluate models under several threats and seeds, and write a paper's evaluation section."""
    from robfast.reports.paper import Cell, Paper, write_paper  # matplotlib is slow to import

    own = data.entries(models, weights, None, None, n)
    columns, place = by_threat(own, parse_threats(threats or [])), options.use_device(device)
    entries = [(name, entry) for column in columns.values() for name, entry in column.items()]
    found, failures = Paper({name: {} for name, _ in entries}, threats=list(columns)), 0
    rest = place, not search.no_images, search.clean_tolerance
    each_seed = [replace(search, seed=search.seed + number) for number in range(seeds)]
    settings = [one.settings_for([entry for _, entry in entries]) for one in each_seed]
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        progress = {"progress": workers.count == 1}
        for title, column in columns.items():
            threat, runs = next(iter(column.values())).threat, []
            stem = f"{threat.norm}-{threat.radius.replace('/', '_')}"
            for one, its in zip(each_seed, settings, strict=True):
                root = out / "runs" / f"{stem}-seed-{one.seed}"
                runs.append(
                    finished(Board(root, its | progress, one.arguments(), *rest), column, workers)
                )
            for name, entry in column.items():
                if all(name in run for run in runs):
                    found.cells[name][title] = Cell(
                        [read_row(run[name], entry, {}) for run in runs]
                    )
                else:
                    failures += 1
        for norm in dict.fromkeys(entry.norm for _, entry in entries) if curves else ():
            reach = CURVE_REACH * max(entry.eps for _, entry in entries if entry.norm == norm)
            column = {
                name: entry.at(min(reach, entry.threat.bounds.span if norm == "Linf" else reach))
                for name, entry in entries
                if entry.norm == norm and found.cells[name] and reach > 0
            }
            root = out / "runs" / f"{norm}-curve-to-{reach:.4g}-seed-{search.seed}"
            arguments = options.EffortOptions.arguments(search)
            board = CurveBoard(root, search.settings() | progress, arguments, *rest)
            folders = finished(board, column, workers)
            failures += len(column) - len(folders)
            for name, folder in folders.items():
                found.curves.setdefault(name, {})[norm] = cast(Curve, load(folder))
    if workers.rank > 0:
        return
    if found.all_cells:
        show(found)
        first, *others = write_paper(found, out)
        print(f"wrote {first}, {', '.join(path.name for path in others)}")
    if failures:
        raise RobfastError(f"{failures} of the cells and curves failed; the lines above say why")

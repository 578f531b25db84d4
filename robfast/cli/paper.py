"""`robfast paper`."""

import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from rich import box
from rich.table import Column
from typer import Option

from robfast.catalog.entry import Entry
from robfast.cli import options
from robfast.core.errors import RobfastError
from robfast.core.norms import parse_norm
from robfast.core.text import printable
from robfast.core.workers import Workers, launched_workers
from robfast.reports.leaderboard import CurveLeaderboard, Leaderboard, folder_name
from robfast.reports.rows import read_row
from robfast.reports.terminal import plain_console, print_table, right_aligned
from robfast.results.curve import Curve
from robfast.results.stored import load

if TYPE_CHECKING:
    from robfast.reports.paper import Paper

CURVE_EXTENT = 1.5  # a curve ends at this multiple of its norm's largest radius


def parse_threats(given: list[str]) -> list[tuple[str, str]]:
    """`4/255,8/255,L2:0.5,1` means L∞ at 4/255 and 8/255, and L2 at 0.5 and 1."""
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


def run_board(board: Leaderboard, entries: dict[str, Entry], workers: Workers) -> dict[str, Path]:
    """Evaluates the entries, and returns the folders of those that did not fail."""
    print(f"{board.root.name}:", file=sys.stderr)
    named = [replace(entry, name=name) for name, entry in entries.items()]
    outcomes = board.run(named, workers)
    return {
        entry.name: board.root / folder_name(entry)
        for entry, outcome in zip(named, outcomes, strict=True)
        if not outcome.error
    }


def print_paper(found: "Paper") -> None:
    grid = found.grid()
    model, *figures = grid[0]
    columns = [Column(model, overflow="fold"), *right_aligned(*figures, overflow="fold")]
    print_table(columns, (map(printable, row.values()) for row in grid), box=box.SIMPLE_HEAD)
    console = plain_console()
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
    columns = by_threat(own, parse_threats(threats or []))
    place = options.use_device(device)
    entries = [(name, entry) for column in columns.values() for name, entry in column.items()]
    found = Paper({name: {} for name, _ in entries}, threats=list(columns))
    failures = 0
    board_options = place, not search.no_images, search.clean_tolerance
    each_seed = [replace(search, seed=search.seed + number) for number in range(seeds)]
    settings = [one.settings_for([entry for _, entry in entries]) for one in each_seed]
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        progress = {"progress": workers.count == 1}
        for title, column in columns.items():
            threat = next(iter(column.values())).threat
            runs = []
            stem = f"{threat.norm}-{threat.radius.replace('/', '_')}"
            for one, seed_settings in zip(each_seed, settings, strict=True):
                root = out / "runs" / f"{stem}-seed-{one.seed}"
                board = Leaderboard(root, seed_settings | progress, one.arguments(), *board_options)
                runs.append(run_board(board, column, workers))
            for name, entry in column.items():
                if all(name in run for run in runs):
                    found.cells[name][title] = Cell(
                        [read_row(run[name], entry, {}) for run in runs]
                    )
                else:
                    failures += 1
        for norm in dict.fromkeys(entry.norm for _, entry in entries) if curves else ():
            end = CURVE_EXTENT * max(entry.eps for _, entry in entries if entry.norm == norm)
            column = {
                name: entry.at(min(end, entry.threat.bounds.span if norm == "Linf" else end))
                for name, entry in entries
                if entry.norm == norm and found.cells[name] and end > 0
            }
            root = out / "runs" / f"{norm}-curve-to-{end:.4g}-seed-{search.seed}"
            arguments = options.EffortOptions.arguments(search)
            board = CurveLeaderboard(root, search.settings() | progress, arguments, *board_options)
            folders = run_board(board, column, workers)
            failures += len(column) - len(folders)
            for name, folder in folders.items():
                found.curves.setdefault(name, {})[norm] = cast(Curve, load(folder))
    if workers.rank > 0:
        return
    if found.all_cells:
        print_paper(found)
        first, *others = write_paper(found, out)
        print(f"wrote {first}, {', '.join(path.name for path in others)}")
    if failures:
        raise RobfastError(f"{failures} of the cells and curves failed; the lines above say why")

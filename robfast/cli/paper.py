"""`robfast paper`."""

import math
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.table import Column
from typer import Option

from robfast.catalog.entry import Entry
from robfast.cli import options
from robfast.cli.radii import parse_threats
from robfast.core.errors import InputError, RobfastError
from robfast.core.norms import THREATS
from robfast.core.tasks import name_of
from robfast.core.text import printable
from robfast.core.workers import Workers, launched_workers
from robfast.reports.leaderboard import CurveLeaderboard, Leaderboard, stored_name
from robfast.reports.terminal import plain_console, print_table, right_aligned, say

if TYPE_CHECKING:
    from robfast.reports.paper import Paper

CURVE_EXTENT = 1.5  # a curve ends at this multiple of its norm's largest radius


def by_threat(
    entries: list[Entry], threats: list[tuple[str, str]], stored: list[Entry]
) -> dict[str, dict[str, Entry]]:
    """Each threat's entries, by their names in the table."""
    has_one_data = len({entry.data.title for entry in [*entries, *stored]}) == 1
    columns: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        name = entry.name if has_one_data else f"{entry.name} ({entry.data.title})"
        name = stored_name(entry, entries, stored) or name
        name += f" ({entry.norm})" * any(name in column for column in columns.values())
        for placed in [entry.at(radius, norm=norm) for norm, radius in threats] or [entry]:
            columns[str(placed.threat)][name] = placed
    return columns


def run_board(board: Leaderboard, entries: dict[str, Entry], workers: Workers) -> set[str]:
    """Evaluates the entries, and returns the names of those that failed."""
    print(f"{board.root.name}:", file=sys.stderr)
    outcomes = board.run([replace(entry, name=name) for name, entry in entries.items()], workers)
    return {name for name, outcome in zip(entries, outcomes, strict=True) if outcome.error}


def print_paper(found: "Paper") -> None:
    grid = found.grid()
    model, *figures = grid[0]
    columns = [Column(model, overflow="fold"), *right_aligned(*figures, overflow="fold")]
    print_table(columns, (map(printable, row.values()) for row in grid), box=box.SIMPLE_HEAD)
    console = plain_console()
    console.print(found.caption(), style="dim")
    for remark in found.remarks():
        console.print(printable(f"* {remark}"), style="yellow", soft_wrap=True)
    for name, error in found.failures:
        console.print(printable(f"Left out a run of {name}: {error}"), style="red", soft_wrap=True)


def paper(
    models: options.ModelNames,
    threats: Annotated[
        list[str] | None,
        options.threat_option(
            metavar="LIST",
            help="Norms with their radii, such as Linf:4/255,8/255,L2:0.5. The norms are Linf, L2, "
            "L1, L0 and patch. Default: each model's own threat.",
        ),
    ] = None,
    seeds: Annotated[
        int,
        options.attack_option(
            min=1,
            max=100,
            metavar="N",
            help="Repeat each attack with so many seeds, from 1 to 100, counting up from --seed.",
        ),
    ] = 3,
    curves: Annotated[
        bool, Option(help="Whether to measure the accuracy at every radius too.")
    ] = True,
    out: Annotated[
        Path,
        Option(
            metavar="DIR",
            help="The folder for the tables, figures and runs. Run the same command again to "
            "resume.",
        ),
    ] = Path("paper"),
    *,
    weights: options.BoardOptions,
    search: options.SearchOptions,
    task_options: options.TaskOptions,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """It evaluates each model under each threat, with several seeds."""
    from robfast.reports.paper import write_paper  # matplotlib is slow to import
    from robfast.reports.paper_runs import read_paper, stored_entries

    own = data.entries(models, weights, None, None, n, task := task_options.parsed())
    columns = by_threat(own, parse_threats(threats or []), stored := stored_entries(out))
    if any(entry.model.task != name_of(task) for entry in stored):
        raise InputError(f"{out} holds the table of another task; choose another --out")
    curves = curves and (task is None or task.limit is not None)
    is_by_queries = search.query_settings().get("access", "gradients") != "gradients"
    if curves and (is_by_queries or any(entry.model.is_onnx for entry in own)):
        curves = False
        print("note: no curves are drawn, since their search needs gradients", file=sys.stderr)
    place = options.use_device(device)
    entries = [(name, entry) for column in columns.values() for name, entry in column.items()]
    working: set[str] = set()
    failures = 0
    board_options = place, not search.no_images, search.clean_tolerance
    each_seed = [replace(search, seed=search.seed + number) for number in range(seeds)]
    settings = [one.settings_for([entry for _, entry in entries]) for one in each_seed]
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        shared, goal = {"progress": workers.count == 1, "task": task}, task_options.arguments()
        for column in columns.values():
            threat = next(iter(column.values())).threat
            failed: set[str] = set()
            stem = f"{threat.norm}-{threat.radius.replace('/', '_')}"
            for one, seed_settings in zip(each_seed, settings, strict=True):
                root = out / "runs" / f"{stem}-seed-{one.seed}"
                arguments = one.arguments() + goal
                board = Leaderboard(root, seed_settings | shared, arguments, *board_options)
                # A cell that was refused gets no new seeds, which would mix two jobs in one mean.
                sound = {name: entry for name, entry in column.items() if name not in failed}
                failed |= run_board(board, sound, workers)
            failures += len(failed)
            working |= column.keys() - failed
        in_table = [*stored, *(entry for _, entry in entries)]
        for norm in dict.fromkeys(entry.norm for _, entry in entries) if curves else ():
            end = CURVE_EXTENT * max(entry.eps for entry in in_table if entry.norm == norm)
            end = math.ceil(end) if THREATS[norm].is_discrete else end
            column = {
                name: entry.at(min(end, entry.threat.bounds.span if norm == "Linf" else end))
                for name, entry in entries
                if entry.norm == norm and name in working and end > 0
            }
            root = out / "runs" / f"{norm}-curve-to-{end:.4g}-seed-{search.seed}"
            arguments = options.EffortOptions.arguments(search) + goal
            board = CurveLeaderboard(root, search.settings() | shared, arguments, *board_options)
            failures += len(run_board(board, column, workers))
    if workers.rank > 0:
        return
    found = read_paper(out, list(dict(entries)), list(columns))
    if found.all_cells:
        print_paper(found)
        first, *others = write_paper(found, out)
        say(f"wrote {first}, {', '.join(path.name for path in others)}")
    if failures:
        raise RobfastError(f"{failures} of the cells and curves failed; the lines above say why")

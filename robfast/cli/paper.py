"""`robfast paper`."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
from rich import box
from rich.table import Column
from typer import Option

from robfast.auditing import AuditSize
from robfast.catalog.entry import Entry
from robfast.catalog.recipe import ModelRecipe
from robfast.cli import options
from robfast.cli.audit import Budget, Width, audit_option, board_audit
from robfast.cli.radii import parse_threats
from robfast.core.errors import InputError, RobfastError
from robfast.core.norms import THREATS
from robfast.core.notes import note
from robfast.core.objective import Objective
from robfast.core.tasks import name_of
from robfast.core.text import printable
from robfast.core.workers import Workers, launched_workers
from robfast.reports.board_jobs import AttackJob, CurveJob
from robfast.reports.leaderboard import Leaderboard
from robfast.reports.names import stored_name
from robfast.reports.terminal import plain_console, print_table, right_aligned, say
from robfast.results.audit_text import BOUND_LEGEND

if TYPE_CHECKING:
    from robfast.reports.paper import Paper

AUDIT_COLUMNS = "model", "threat", "verdict", "bound", "AutoAttack"  # the files have all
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
        if any(name in column for column in columns.values()):
            name += f" ({entry.norm})"
        for placed in [entry.at(radius, norm=norm) for norm, radius in threats] or [entry]:
            columns[str(placed.threat)][name] = placed
    return columns


@dataclass(frozen=True)
class PaperRuns:
    """Each run is a leaderboard in the paper's folder. The methods return the names that failed."""

    out: Path
    search: options.SearchOptions
    task_options: options.TaskOptions
    task: Objective | None
    device: torch.device
    workers: Workers
    surrogates: Callable[[Entry], list[ModelRecipe]]
    audit_size: AuditSize | None

    def run_board(
        self,
        name: str,
        kind: type[AttackJob],
        settings: dict[str, Any],
        arguments: list[str],
        entries: dict[str, Entry],
        audit_size: AuditSize | None = None,
    ) -> set[str]:
        print(f"{name}:", file=sys.stderr)
        job = kind(
            settings=settings | {"progress": self.workers.count == 1, "task": self.task},
            arguments=arguments + self.task_options.arguments(),
            device=self.device,
            keeps_images=not self.search.no_images,
            clean_tolerance=self.search.clean_tolerance,
            surrogates=self.surrogates,
            audit_size=audit_size,
        )
        named = [replace(entry, name=name) for name, entry in entries.items()]
        outcomes = Leaderboard(self.out / "runs" / name, job).run(named, self.workers)
        return {entry.name for entry, outcome in zip(named, outcomes, strict=True) if outcome.error}

    def column(self, entries: dict[str, Entry], seeds: int) -> set[str]:
        threat = next(iter(entries.values())).threat
        failed: set[str] = set()
        for seed in range(self.search.seed, self.search.seed + seeds):
            search = replace(self.search, seed=seed)
            board = f"{threat.norm}-{threat.radius_in_paths}-seed-{seed}"
            settings = search.settings_for(list(entries.values()))
            # A cell that was refused gets no new seeds, which would mix two jobs in one mean.
            sound = {name: entry for name, entry in entries.items() if name not in failed}
            audit_size = self.audit_size if seed == self.search.seed else None
            failed |= self.run_board(
                board, AttackJob, settings, search.arguments(), sound, audit_size
            )
        return failed

    def curves(self, entries: dict[str, Entry], norm: str, largest_radius: float) -> set[str]:
        end = CURVE_EXTENT * largest_radius
        if THREATS[norm].is_discrete:
            end = math.ceil(end)
        placed = {
            name: entry.at(min(end, entry.threat.bounds.span) if norm == "Linf" else end)
            for name, entry in entries.items()
            if end > 0
        }
        board = f"{norm}-curve-to-{end:.4g}-seed-{self.search.seed}"
        arguments = options.EffortOptions.arguments(self.search)
        return self.run_board(board, CurveJob, self.search.settings(), arguments, placed)


def print_grid(grid: list[dict[str, str]]) -> None:
    model, *figures = grid[0]
    columns = [Column(model, overflow="fold"), *right_aligned(*figures, overflow="fold")]
    print_table(columns, (map(printable, row.values()) for row in grid), box=box.SIMPLE_HEAD)


def print_paper(table: "Paper") -> None:
    console = plain_console()
    print_grid(table.grid())
    console.print(table.caption(), style="dim")
    audits = table.audit_grid()
    if audits:
        console.print()
        print_grid([{key: row[key] for key in AUDIT_COLUMNS} for row in audits])
        console.print(f"The audit. {BOUND_LEGEND}", style="dim")
    for remark in table.remarks():
        console.print(printable(f"* {remark}"), style="yellow", soft_wrap=True)
    for name, error in table.failures:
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
    audit: Annotated[
        bool,
        audit_option(
            help="Whether to audit each cell's first seed, and add the examples found to it."
        ),
    ] = True,
    audit_width: Width = None,
    audit_budget: Budget = None,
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
    surrogate_options: options.SurrogateOptions,
    task_options: options.TaskOptions,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """It evaluates each model under each threat, with several seeds."""
    from robfast.reports.paper import write_paper  # matplotlib is slow to import
    from robfast.reports.paper_runs import random_models, read_paper, stored_entries, stored_specs

    audit_size = board_audit(audit, audit_width, audit_budget)
    task = task_options.parsed()
    named = data.entries(models, weights, None, None, n, task)
    stored = stored_entries(out)
    columns = by_threat(named, parse_threats(threats or []), stored)
    if any(entry.model.task != name_of(task) for entry in stored):
        raise InputError(f"{out} holds the table of another task; choose another --out")
    surrogate_options.check_for_board(search.access)
    is_transfer = bool(surrogate_options.surrogate)
    if any(spec.is_transfer != is_transfer for spec in stored_specs(out)):
        raise InputError(
            f"transferred examples and other attacks cannot share the table in {out}",
            "choose another --out",
        )
    curves = curves and (task is None or task.limit is not None)
    is_by_queries = search.query_settings().get("access", "gradients") != "gradients"
    if curves and (is_by_queries or any(entry.model.is_onnx for entry in named)):
        curves = False
        note("no curves are drawn, since their search needs gradients")
    place = options.use_device(device)
    cells = [(name, entry) for column in columns.values() for name, entry in column.items()]
    entries = [entry for _, entry in cells]
    for seed in (search.seed, search.seed + seeds - 1):  # a wrong option is refused before any run
        replace(search, seed=seed).settings_for(entries)
    working: set[str] = set()
    failures = 0
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        surrogates = partial(surrogate_options.recipes, trust=weights.trust)
        runs = PaperRuns(out, search, task_options, task, place, workers, surrogates, audit_size)
        for column in columns.values():
            failed = runs.column(column, seeds)
            failures += len(failed)
            working |= column.keys() - failed
        random_names = random_models(out) if curves else set()
        for norm in dict.fromkeys(entry.norm for entry in entries) if curves else ():
            largest_radius = max(entry.eps for entry in [*stored, *entries] if entry.norm == norm)
            sound = {name: entry for name, entry in cells if entry.norm == norm and name in working}
            for name in [name for name in sound if name in random_names]:
                note(f"no curve is drawn for {name}, since it is random")
                del sound[name]
            failures += len(runs.curves(sound, norm, largest_radius))
    if workers.rank > 0:
        return
    table = read_paper(out, list(dict(cells)), list(columns))
    if table.all_cells:
        print_paper(table)
        first, *others = write_paper(table, out)
        say(f"wrote {first}, {', '.join(path.name for path in others)}")
    if failures:
        raise RobfastError(f"{failures} of the cells and curves failed; the lines above say why")

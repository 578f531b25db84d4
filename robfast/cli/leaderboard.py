"""`robfast models`, `leaderboard` and `report`: list models, rank them, and show the ranking."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from rich.table import Column
from typer import Argument, Option

from robfast.catalog import published
from robfast.cli import options
from robfast.cli.audit import Budget, Width, audit_option, board_audit
from robfast.cli.corruptions import Kinds, NormOrCorruptions, Severities, list_members, parse_board
from robfast.cli.summaries import print_json
from robfast.core.errors import InputError, RobfastError
from robfast.core.settings import choose
from robfast.core.workers import launched_workers
from robfast.data.corrupted import Choice
from robfast.data.recipe import DATASETS
from robfast.reports.board_jobs import AttackJob, BoardJob, CorruptionJob
from robfast.reports.leaderboard import Leaderboard, entries_in
from robfast.reports.names import stored_name
from robfast.reports.tables import read_report
from robfast.reports.terminal import TIGHT, print_report, print_table, right_aligned, say


def models(
    pattern: Annotated[str, Argument(help="A name, or a pattern such as 'Wang*'.")] = "*",
    dataset: options.Dataset = None,
    norm: Annotated[
        str | None,
        options.threat_option(
            callback=parse_board,
            help="Which of RobustBench's lists: Linf, L2, corruptions or corruptions_3d.",
        ),
    ] = "Linf",
    as_json: options.Json = False,
) -> None:
    """Other commands accept these names as MODEL, and read the checkpoints from --model-dir."""
    three_d = norm == published.CORRUPTIONS_3D
    if three_d:
        norm = published.CORRUPTIONS
    members = published.matching(pattern, dataset and choose("dataset", dataset, DATASETS), norm)
    if published.CORRUPTIONS in (norm, members[0].norm):
        list_members(members, three_d, as_json)
        return
    if norm not in (None, members[0].norm):
        raise InputError(f"no such model is in an {norm} zoo; leave out --norm")
    if as_json:
        print_json({"models": [member._asdict() for member in members]})
        return
    figures = right_aligned("ε", "clean", "Auto-\nAttack", "best\nknown", no_wrap=True)
    rows = (
        [m.full_name, m.eps, *(f"{figure:.2f}" for figure in (m.clean, m.autoattack, m.best_known))]
        for m in members
    )
    print_table([Column("model", overflow="fold"), *figures], rows, padding=TIGHT)


def leaderboard(
    models: options.ModelNames,
    out: Annotated[
        Path,
        Option(
            metavar="DIR",
            help="The folder for the results and reports. Run the same command again to resume.",
        ),
    ] = Path("leaderboard"),
    eps: options.Radius = None,
    *,
    weights: options.BoardOptions,
    norm: NormOrCorruptions = "Linf",
    search: options.SearchOptions,
    surrogate_options: options.SurrogateOptions,
    task_options: options.TaskOptions,
    audit: Annotated[
        bool, audit_option("--audit", help="Audit each result, and add the examples found to it.")
    ] = False,
    audit_width: Width = None,
    audit_budget: Budget = None,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
    kinds: Kinds = None,
    severities: Severities = None,
) -> None:
    """It compares each model with its published figures, if it has any, and writes the same files
    as `robfast report`."""
    three_d = norm == published.CORRUPTIONS_3D
    if three_d:
        norm = published.CORRUPTIONS
    if (kinds or severities) and norm != published.CORRUPTIONS:
        raise InputError("--kinds and --severities are for --norm corruptions")
    surrogate_options.check_for_board(search.access)
    audit_size = board_audit(audit, audit_width, audit_budget)
    if audit_size and norm == published.CORRUPTIONS:
        raise InputError("corruptions have no attack to audit; leave out --audit")
    task = task_options.parsed()
    entries = data.entries(models, weights, eps, norm, n, task)
    stored = entries_in(out)
    entries = [replace(e, name=stored_name(e, entries, stored) or e.name) for e in entries]
    place = options.use_device(device)
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        job: BoardJob
        if norm == published.CORRUPTIONS:
            if search.attack or search.effort or data.resize or data.crop or task:
                raise InputError(
                    "corruptions take no --attack, --effort, --task, --resize or --crop"
                )
            if surrogate_options.surrogate:
                raise InputError("corruptions take no --surrogate")
            job = CorruptionJob(three_d, place, search.batch_size, Choice(kinds, severities))
            for entry in entries:  # a missing file is named before any model runs
                job.open(entry.data)
        else:
            job = AttackJob(
                settings=search.settings_for(entries)
                | {"task": task, "progress": workers.count == 1},
                arguments=search.arguments() + task_options.arguments(),
                device=place,
                keeps_images=not search.no_images,
                clean_tolerance=search.clean_tolerance,
                audit_size=audit_size,
                surrogates=partial(surrogate_options.recipes, trust=weights.trust),
            )
        outcomes = Leaderboard(out, job).run(entries, workers)
    if workers.rank > 0:
        return
    if any(outcome.is_saved for outcome in outcomes):
        report(out)
        for entry, outcome in zip(entries, outcomes, strict=True):
            if not outcome.is_saved:
                say(f"{entry.name} failed this time, so any row of it above is from an earlier run")
    failed = [outcome for outcome in outcomes if outcome.error]
    if failed:
        are_reported = all(outcome.is_saved for outcome in failed)
        why = "the report says why" if are_reported else "the lines above say why"
        raise RobfastError(f"{len(failed)} of {len(outcomes)} models failed; {why}")


def report(
    results: Annotated[
        Path, Argument(help="The --out folder of `robfast leaderboard` or `robfast evaluate`.")
    ],
) -> None:
    """It writes HTML, Markdown, LaTeX, CSV and JSON files into the same folder."""
    from robfast.reports.files import write_all  # matplotlib is slow to import

    ranking = read_report(results)
    print_report(ranking)
    first, *others = write_all(ranking, results)
    names = (path.suffix if path.stem == first.stem else path.name for path in others)
    say(f"wrote {first}, {', '.join(names)}")

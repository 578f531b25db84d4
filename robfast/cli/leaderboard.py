"""`robfast leaderboard`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from robfast.cli import options
from robfast.cli.report import report
from robfast.core.errors import RobfastError
from robfast.core.workers import launched_workers
from robfast.leaderboard.board import Board


def leaderboard(
    models: options.ModelNames,
    out: Annotated[
        Path, Option(help="For the results and reports. The same command resumes it.")
    ] = Path("leaderboard"),
    eps: options.Radius = None,
    *,
    weights: options.BoardOptions,
    norm: options.Norm = "Linf",
    search: options.SearchOptions,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """Evaluate many models, compare them with their published figures, and write the reports."""
    entries = data.entries(models, weights, eps, norm, n)
    settings, place = search.settings_for(entries), options.use_device(device)
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        settings["progress"] = workers.count == 1
        board = Board(
            out, settings, search.arguments(), place, not search.no_images, search.clean_tolerance
        )
        outcomes = board.run(entries, workers)
    if workers.rank > 0:
        return
    if any(outcome.is_saved for outcome in outcomes):
        report(out)
    if failed := [outcome for outcome in outcomes if outcome.error]:
        why = (
            "the report says why" if all(o.is_saved for o in failed) else "the lines above say why"
        )
        raise RobfastError(f"{len(failed)} of {len(outcomes)} models failed; {why}")

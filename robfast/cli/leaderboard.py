"""`robfast leaderboard`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast.cli import options
from robfast.cli.report import report
from robfast.core.errors import RobfastError
from robfast.core.workers import launched_workers
from robfast.leaderboard.board import Board


def leaderboard(
    models: Annotated[
        list[str],
        Argument(help="Names, patterns such as 'Wang*', folders of checkpoints, or TOML lists."),
    ],
    out: Annotated[
        Path, Option(help="For the results and reports. The same command resumes it.")
    ] = Path("leaderboard"),
    architecture: Annotated[
        str | None, Option(help="The model that a folder's checkpoints go into.")
    ] = None,
    weights_key: options.WeightsKey = None,
    model_dir: options.ModelDir = Path("models"),
    eps: options.Radius = None,
    *,
    norm: options.Norm = "Linf",
    search: options.SearchOptions,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """Evaluate many models, compare them with their published figures, and write the reports."""
    weights = options.WeightOptions(None, weights_key, model_dir)
    entries = data.entries(models, architecture, weights, eps, norm, n)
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

"""`robfast leaderboard`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from robfast.attacks import cascade
from robfast.checks.settings import check_seed
from robfast.cli import options
from robfast.cli.report import report
from robfast.errors import RobfastError
from robfast.leaderboard.board import Board, distinct
from robfast.leaderboard.guards import CLEAN_TOLERANCE
from robfast.leaderboard.lists import Defaults, entries_of
from robfast.models.recipe import absolute
from robfast.tuning.options import parse_tuning
from robfast.workers import launched_workers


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
    model_dir: options.ModelDir = Path("models"),
    eps: options.Radius = None,
    attack: options.Attacks = None,
    effort: options.Effort = None,
    seed: int = 0,
    no_images: options.NoImages = False,
    clean_tolerance: options.CleanTolerance = CLEAN_TOLERANCE,
    tune: options.Tune = "auto",
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    data: options.Data = None,
    dataset: options.Dataset = None,
    data_dir: options.DataDir = Path("data"),
    n: options.Count = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    grey: options.Grey = False,
    layout: options.Layout = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bounds: options.Bounds = None,
) -> None:
    """Evaluate many models, compare them with their published figures, and write the reports."""
    recipe = options.data_recipe(data, dataset, data_dir, None, resize, crop, grey, layout, bounds)
    shared = options.model_recipe(None, None, model_dir, None, mean, std)
    defaults = Defaults(shared, recipe, absolute(data_dir), architecture)
    entries = distinct(e.at(eps, n) for word in models for e in entries_of(word, defaults))
    parse_tuning(tune)
    settings: dict[str, Any] = {
        "attack": cascade(options.attack_names(attack), effort),
        "tune": tune,
    }
    settings |= {"seed": check_seed(seed), "batch_size": batch_size}
    place = options.use_device(device)
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        settings["progress"] = workers.count == 1
        done = Board(out, settings, place, not no_images, clean_tolerance).run(entries, workers)
    if workers.rank == 0:
        report(out)
        if failed := sum(entry.error is not None for entry in done):
            raise RobfastError(f"{failed} of {len(done)} models failed; the report says why")

"""`robfast evaluate`."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated

import torch.distributed as dist
from typer import Option

from robfast.attacks import cascade
from robfast.checks.settings import check_norm, parse_eps
from robfast.cli import options, summaries
from robfast.errors import InputError
from robfast.leaderboard import guards
from robfast.leaderboard.entry import new_entry
from robfast.models.recipe import absolute
from robfast.results.folder import writing
from robfast.text import radius_text
from robfast.verdict import Bounds
from robfast.workers import launched_workers


def parse_radii(text: str, bounds: Bounds) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) == 2 and parts[0] == "0" and parts[1].isdecimal():
        raise InputError(f"a comma separates radii; for one, write 0.{parts[1]}")
    return sorted({parse_eps(part, bounds) for part in parts})


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It stays if the job is cut short."""
    path = Path(mkdtemp(prefix="robfast-"))
    try:
        yield path
    except BaseException:
        if any(path.glob("*/records-*")):
            print(f"note: finished samples are kept; to go on, add --no-images --out {path}")
            raise
        shutil.rmtree(path)
        raise
    shutil.rmtree(path)


def evaluate(
    model: options.ModelName = None,
    weights: options.Weights = None,
    model_dir: options.ModelDir = Path("models"),
    eps: Annotated[
        str | None,
        Option(help="The radius, or several with commas. Default: the model's own, or else 8/255."),
    ] = None,
    attack: options.Attacks = None,
    effort: options.Effort = None,
    seed: int = 0,
    out: Annotated[
        Path | None, Option(help="A results folder. The same command resumes it.")
    ] = None,
    no_images: options.NoImages = False,
    earlier: Annotated[
        Path | None, Option("--from", help="Attack only the survivors in this results folder.")
    ] = None,
    plot: options.Plot = None,
    clean_tolerance: options.CleanTolerance = guards.CLEAN_TOLERANCE,
    norm: Annotated[str, Option(help="Only Linf is supported.")] = "Linf",
    tune: options.Tune = "auto",
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    backend: Annotated[str | None, Option(help="triton, cpp or eager.")] = None,
    as_json: options.Json = False,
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
    """Measure a model's clean and robust accuracy."""
    recipe = options.data_recipe(data, dataset, data_dir, n, resize, crop, grey, layout, bounds)
    named = options.model_recipe(model, weights, model_dir, recipe.dataset, mean, std)
    first = new_entry(named, recipe, absolute(data_dir))
    entries = [first] if eps is None else list(map(first.at, parse_radii(eps, recipe.pixel_range)))
    names, is_curve = options.attack_names(attack), len(entries) > 1
    attacks, distributed = cascade(names, effort), dist.is_torchelastic_launched()
    if distributed and not out:
        raise InputError("the workers of a torchrun share a results folder; name one with --out")
    check_norm(norm)
    options.check_plot(plot)
    place, results = options.use_device(device), []
    # The user's model may print.
    with redirect_stdout(sys.stderr), launched_workers() as workers, ExitStack() as stack:
        network, source = first.load(place, workers)
        guards.check_clean(first, network, source, place, workers, clean_tolerance)
        folders = [out]
        if is_curve:  # each radius takes its survivors from the folder of the one before
            root = out or stack.enter_context(scratch_folder())
            folders = [root / f"eps-{radius_text(e.eps).replace('/', '_')}" for e in entries]
        for entry, folder, before in zip(entries, folders, [earlier, *folders], strict=False):
            evaluator = entry.evaluator(
                source,
                attack=attacks,
                seed=seed,
                tune=tune,
                batch_size=batch_size,
                device=place,
                backend=backend,
                progress=True,
                distributed=distributed,
            )
            keeps = not no_images and (out is not None or not is_curve)
            stored = {"out": folder, "survivors_of": before, "keep_images": keeps}
            result = evaluator(network, provenance=entry.provenance(), **stored)  # type: ignore[arg-type]
            results.append(result)
            if workers.rank == 0:
                if folder:
                    entry.save(folder)
                for warning in guards.weakness(entry, result, out and folder, keeps):
                    result.warnings.append(warning)
                    print(f"warning: {warning}")
    if workers.rank > 0:
        return
    if plot := plot or (out / "curve.png" if out and is_curve else None):
        from robfast.reports.plots import radius_curve  # matplotlib is slow to import

        with writing(plot):
            (radius_curve(results) if is_curve else results[0].plot()).savefig(plot)
    if as_json:
        curve = {"curve": [result.summary() for result in results]} if is_curve else {}
        print(json.dumps(results[-1].summary() | curve, indent=2))
        return
    rows = {"model": model or "bundled Fashion-MNIST ResNet", "attack": " → ".join(names)}
    if is_curve:
        rows |= summaries.curve_rows(results)
    else:
        rows["attack"] += f" at L∞ ε = {radius_text(entries[0].eps)}"
        rows |= summaries.summary_rows(results[0]) | summaries.published_rows(entries[0])
    summaries.print_rows(
        rows | {name: str(path) for name, path in (("results", out), ("plot", plot)) if path}
    )

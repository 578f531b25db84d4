"""`robfast evaluate`."""

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from robfast.attacks.access import USUAL_QUERIES
from robfast.catalog import guards
from robfast.catalog.entry import Entry, Published
from robfast.catalog.recipe import surrogate_arguments
from robfast.cli import options, summaries
from robfast.cli.radii import parse_radii
from robfast.core.config import HELP
from robfast.core.errors import writing
from robfast.core.text import printable
from robfast.core.workers import launched_workers
from robfast.model.onnx_model import implied_access, implied_levels
from robfast.results.result import Result
from robfast.store.writers import rescue_folder


def folder_name(entry: Entry) -> str:
    """Of one radius among several."""
    return f"eps-{entry.threat.radius_in_paths}"


def save_plot(path: Path, results: list[Result]) -> None:
    from robfast.reports.plots import radius_curve  # matplotlib is slow to import

    figure = radius_curve(results) if len(results) > 1 else results[0].plot()
    with writing(path):
        figure.savefig(path)


def print_json(results: list[Result]) -> None:
    content = results[-1].summary()
    if len(results) > 1:
        content["curve"] = [result.summary() for result in results]
    print(json.dumps(content, indent=2))


def evaluate(
    model: options.ModelName = None,
    *,
    weights: options.WeightOptions,
    eps: Annotated[
        str | None,
        options.threat_option(
            help="The radius, such as 8/255 or 0.5, or several with commas between. Default: the "
            "model's own, or else 8/255 in Linf."
        ),
    ] = None,
    search: options.SearchOptions,
    goal: options.GoalOptions,
    task_options: options.TaskOptions,
    levels: Annotated[int | None, options.threat_option(metavar="N", help=HELP["levels"])] = None,
    surrogate_options: options.SurrogateOptions,
    out: options.Out = None,
    earlier: Annotated[
        Path | None,
        options.attack_option(
            "--from",
            metavar="DIR",
            help="Attack only the images that are still robust in this earlier results folder.",
        ),
    ] = None,
    plot: options.Plot = None,
    norm: options.Norm = "Linf",
    device: options.Device = None,
    backend: options.Backend = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """For a model that is not a classifier, give --task, and get that task's metrics."""
    task = task_options.parsed()
    first = data.entry(model, weights, n, norm, task)
    constraints = task_options.arguments() + goal.arguments()
    if levels is not None:
        constraints.append(f"--levels={levels}")
    is_transfer = search.query_settings().get("access") == "none"
    if constraints or is_transfer:  # no published robust accuracy was measured under them
        first = replace(first, published=Published(first.published.clean))
    radii: Sequence[float | None] = [None]
    if eps is not None:
        radii = parse_radii(eps, first.data.pixel_range, norm or first.norm)
    entries = [first.at(radius, norm=norm) for radius in radii]
    has_several_radii = len(radii) > 1
    settings = search.settings_for(entries) | {"backend": backend, "progress": True}
    settings["distributed"] = options.is_distributed(out)
    options.check_plot(plot)
    surrogate_options.check(search.access)
    recipes = surrogate_options.recipes(first, weights.trust)
    arguments = search.arguments() + surrogate_arguments(recipes) + constraints
    settings |= goal.settings(task) | {"levels": levels}
    place = options.use_device(device)
    results = []
    # The user's model may print.
    with redirect_stdout(sys.stderr), launched_workers() as workers, ExitStack() as stack:
        network, source = first.load(place, workers, task)
        settings.setdefault("access", implied_access(network))
        if levels is None and entries[0].norm == "Linf":
            settings["levels"] = implied_levels(network)
        surrogates = [recipe.load() for recipe in recipes]
        guards.check_clean(first, network, source, place, workers, search.clean_tolerance)
        keeps_images = not search.no_images
        root = out
        if has_several_radii and out is None:  # each radius needs the folder of the one before
            root = stack.enter_context(rescue_folder("give it as --out, with --no-images"))
            keeps_images = False
        for entry in entries:
            folder = root / folder_name(entry) if root and has_several_radii else root
            evaluator = entry.evaluator(source, device=place, **settings)
            result = evaluator(
                network,
                out=folder,
                keep_images=keeps_images,
                survivors_of=earlier,
                provenance=entry.provenance(arguments),
                surrogate=surrogates,
            )
            results.append(result)
            earlier = folder
            if workers.rank > 0:
                continue
            if folder:
                entry.save(folder)
            lasting_folder = folder if out else None
            for warning in guards.weakness_warnings(entry, result, lasting_folder, keeps_images):
                result.warnings.append(warning)
                print(f"warning: {printable(warning)}")
    if workers.rank > 0:
        return

    if out and has_several_radii:
        plot = plot or out / "curve.png"
    if plot:
        save_plot(plot, results)
    if as_json:
        print_json(results)
        return
    rows = {"model": model or summaries.BUNDLED, "attack": " → ".join(search.names)}
    if is_transfer:
        rows["attack"] = f"transfer from {', '.join(recipe.title for recipe in recipes)}"
    elif settings["access"] != "gradients":
        queries = settings.get("queries", USUAL_QUERIES)
        rows["attack"] = f"up to {queries:,} queries of {settings['access']} per image"
    if has_several_radii:
        rows |= summaries.radius_rows(results)
    else:
        rows["attack"] += f" at {entries[0].threat} {' '.join(constraints)}".rstrip()
        rows |= summaries.result_rows(results[0], verbose)
        rows |= summaries.published_rows(entries[0])
    if out:
        rows["results"] = str(out)
    if plot:
        rows["plot"] = str(plot)
    summaries.print_rows(rows)

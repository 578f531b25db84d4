"""`robfast evaluate`."""

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from robfast.catalog import guards
from robfast.catalog.entry import Published
from robfast.cli import options, summaries
from robfast.cli.radii import parse_radii
from robfast.core.config import HELP
from robfast.core.errors import writing
from robfast.core.text import printable
from robfast.core.workers import launched_workers
from robfast.model.onnx_model import implied_access
from robfast.store.writers import rescue_folder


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
    first = data.entry(model, weights, n, norm, task := task_options.parsed())
    constraints = task_options.arguments() + goal.arguments()
    if constraints := constraints + [f"--levels={levels}"] * (levels is not None):
        first = replace(first, published=Published(first.published.clean))
    threat = first.data.pixel_range, norm or first.norm
    radii: Sequence[float | None] = [None] if eps is None else parse_radii(eps, *threat)
    entries = [first.at(radius, norm=norm) for radius in radii]
    has_several_radii = len(radii) > 1
    settings = search.settings_for(entries) | {"backend": backend, "progress": True}
    settings["distributed"] = options.is_distributed(out)
    options.check_plot(plot)
    recipe = surrogate_options.recipe(first, weights.trust)
    arguments = search.arguments() + surrogate_options.arguments(first) + constraints
    settings |= goal.settings(task) | {"levels": levels}
    place = options.use_device(device)
    results = []
    # The user's model may print.
    with redirect_stdout(sys.stderr), launched_workers() as workers, ExitStack() as stack:
        network, source = first.load(place, workers, task)
        settings.setdefault("access", implied_access(network))
        surrogate = recipe.load() if recipe else None
        guards.check_clean(first, network, source, place, workers, search.clean_tolerance)
        folders = [out]
        keeps_images = not search.no_images and (out is not None or not has_several_radii)
        if has_several_radii:  # each radius attacks the survivors of the one before
            root = out or stack.enter_context(rescue_folder("give it as --out, with --no-images"))
            folders = [root / f"eps-{e.threat.radius.replace('/', '_')}" for e in entries]
        for entry, folder, before in zip(entries, folders, [earlier, *folders], strict=False):
            result = entry.evaluator(source, device=place, **settings)(
                network,
                out=folder,
                keep_images=keeps_images,
                survivors_of=before,
                provenance=entry.provenance(arguments),
                surrogate=surrogate,
            )
            results.append(result)
            if workers.rank == 0:
                if folder:
                    entry.save(folder)
                for warning in guards.weakness_warnings(
                    entry, result, out and folder, keeps_images
                ):
                    result.warnings.append(warning)
                    print(f"warning: {printable(warning)}")
    if workers.rank > 0:
        return
    if plot := plot or (out / "curve.png" if out and has_several_radii else None):
        from robfast.reports.plots import radius_curve  # matplotlib is slow to import

        with writing(plot):
            (radius_curve(results) if has_several_radii else results[0].plot()).savefig(plot)
    if as_json:
        curve = {"curve": [result.summary() for result in results]} if has_several_radii else {}
        print(json.dumps(results[-1].summary() | curve, indent=2))
        return
    rows = {"model": model or summaries.BUNDLED, "attack": " → ".join(search.names)}
    if settings["access"] != "gradients":
        rows["attack"] = f"queries of {settings['access']}"
    if has_several_radii:
        rows |= summaries.radius_rows(results)
    else:
        rows["attack"] += f" at {entries[0].threat} {' '.join(constraints)}".rstrip()
        rows |= summaries.result_rows(results[0], verbose)
        rows |= summaries.published_rows(entries[0])
    summaries.print_rows(
        rows | {name: str(path) for name, path in (("results", out), ("plot", plot)) if path}
    )

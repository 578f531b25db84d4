"""`robfast curve`."""

import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Annotated, Any

from robfast.attacks.closest import Closest
from robfast.catalog import guards
from robfast.catalog.recipe import surrogate_arguments
from robfast.cli import options, summaries
from robfast.cli.radii import parse_radii
from robfast.core.errors import InputError, writing
from robfast.core.norms import NORMS, parse_eps
from robfast.core.threat import Threat
from robfast.core.workers import launched_workers
from robfast.curves import CurveEvaluator
from robfast.results.curve import Curve


def distance_rows(result: Curve, threats: list[Threat]) -> dict[str, str]:
    n = len(result.clean)
    rows = {"clean accuracy": summaries.share(int(result.clean.sum()), n)}
    for threat in threats:
        rows[f"robust at {threat.radius}"] = str(result._robust_at(threat.eps))
    beyond = "none found" if math.isinf(result.max_eps) else f"beyond {result.max_eps:g}"
    median = f"{result.median:.4g}" if math.isfinite(result.median) else beyond
    rows["median distance"] = f"{median} in {NORMS[result.norm]}"
    unbroken = int(result.distances.isinf().sum())
    if unbroken:
        rows[beyond] = summaries.share(unbroken, n)
    return rows


def curve(
    model: options.ModelName = None,
    *,
    weights: options.WeightOptions,
    norm: options.Norm = "Linf",
    max_eps: Annotated[
        str | None,
        options.threat_option(
            help="Search no further than this radius, which saves time. Default: no limit."
        ),
    ] = None,
    eps: Annotated[
        str | None,
        options.threat_option(
            help="The radii at which to print the accuracy, such as 4/255,8/255. Default: the "
            "model's own."
        ),
    ] = None,
    search: options.EffortOptions,
    goal: options.GoalOptions,
    task_options: options.TaskOptions,
    surrogate_options: options.SurrogateOptions,
    out: options.Out = None,
    plot: options.Plot = None,
    device: options.Device = None,
    backend: options.Backend = None,
    as_json: options.Json = False,
    verbose: options.Verbose = False,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """It searches for each image's closest adversarial example. An image counts as robust at every
    radius below that distance."""
    task = task_options.parsed()
    if task and task.limit is None:
        raise InputError(f"a curve needs to know a success; give the {task.name} a --threshold")
    named = data.entry(model, weights, n, norm, task)
    entry = named.at(0, norm=norm)
    bounds = named.data.pixel_range
    limit = math.inf if max_eps is None else parse_eps(max_eps, bounds, entry.norm)
    usual = [named.eps] if named.norm == entry.norm and named.eps <= limit else []
    radii = parse_radii(eps, bounds, entry.norm) if eps else usual
    if max(radii, default=0) > limit:
        raise InputError(f"--eps {max(radii):g} is beyond --max-eps; raise that, or leave it out")
    Closest(effort=search.effort or "standard")  # refuses a wrong effort before the model loads
    settings: dict[str, Any] = {"backend": backend, "progress": True}
    settings |= search.settings() | entry.settings
    settings["distributed"] = options.is_distributed(out)
    options.check_plot(plot)
    arguments = ["--max-eps", max_eps] if max_eps else []
    arguments += search.arguments()
    surrogate_options.check("gradients")
    recipes = surrogate_options.recipes(entry, weights.trust)
    arguments += surrogate_arguments(recipes) + goal.arguments() + task_options.arguments()
    settings |= goal.settings(task)
    provenance = entry.curve_provenance(arguments)
    place = options.use_device(device)
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        network, source = entry.load(place, workers, task)
        guards.check_clean(entry, network, source, place, workers, search.clean_tolerance)
        result = CurveEvaluator(source, None, limit, device=place, **settings).curve(
            network,
            out=out,
            keep_images=not search.no_images,
            provenance=provenance,
            surrogate=[recipe.load() for recipe in recipes],
        )
    if workers.rank > 0:
        return
    if out and not plot:
        plot = out / "curve.png"
    if plot:
        with writing(plot):
            result.plot().savefig(plot)
    if as_json:
        points = [
            {"eps": radius, "robust_accuracy": result.robust_accuracy(radius)} for radius in radii
        ]
        print(json.dumps(result.summary() | {"curve": points}, indent=2))
        return
    rows = {"model": model or summaries.BUNDLED}
    rows |= distance_rows(result, [replace(entry.threat, eps=radius) for radius in radii])
    rows |= summaries.cost_rows(result.summary(), verbose)
    summaries.print_rows(
        rows | {name: str(path) for name, path in (("results", out), ("plot", plot)) if path}
    )

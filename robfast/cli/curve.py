"""`robfast curve`."""

import json
import math
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Annotated, Any

from robfast.attacks.closest import Closest
from robfast.catalog import guards
from robfast.cli import options, summaries
from robfast.cli.radii import parse_radii
from robfast.core.errors import InputError, writing
from robfast.core.norms import NORMS, parse_eps
from robfast.core.threat import Threat
from robfast.core.workers import launched_workers
from robfast.curves import CurveEvaluator
from robfast.results.curve import Curve


def distance_rows(found: Curve, threats: list[Threat]) -> dict[str, str]:
    n, beyond = len(found.clean), f"beyond {found.max_eps:g}"
    beyond = "none found" if math.isinf(found.max_eps) else beyond
    rows = {"clean accuracy": summaries.share(int(found.clean.sum()), n)}
    for threat in threats:
        robust = int((found.distances > threat.eps).sum())
        rows[f"robust at {threat.radius}"] = summaries.share(robust, n)
    median = f"{found.median:.4g}" if math.isfinite(found.median) else beyond
    rows["median distance"] = f"{median} in {NORMS[found.norm]}"
    if unbroken := int(found.distances.isinf().sum()):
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
    if (task := task_options.parsed()) and task.limit is None:
        raise InputError(f"a curve needs to know a success; give the {task.name} a --threshold")
    own = data.entry(model, weights, n, norm, task)
    entry, bounds = own.at(0, norm=norm), own.data.pixel_range
    limit = math.inf if max_eps is None else parse_eps(max_eps, bounds, entry.norm)
    usual = [own.eps] if own.norm == entry.norm and own.eps <= limit else []
    radii = parse_radii(eps, bounds, entry.norm) if eps else usual
    if max(radii, default=0) > limit:
        raise InputError(f"--eps {max(radii):g} is beyond --max-eps; raise that, or leave it out")
    Closest(effort=search.effort or "standard")  # refuses a wrong effort before the model loads
    settings: dict[str, Any] = {"backend": backend, "progress": True}
    settings |= search.settings() | entry.settings
    settings["distributed"] = options.is_distributed(out)
    options.check_plot(plot)
    arguments = [*(["--max-eps", max_eps] if max_eps else []), *search.arguments()]
    recipe = surrogate_options.recipe(entry, weights.trust)
    arguments += surrogate_options.arguments(entry) + goal.arguments() + task_options.arguments()
    settings |= goal.settings(task)
    provenance = entry.curve_provenance(arguments)
    place = options.use_device(device)
    with redirect_stdout(sys.stderr), launched_workers() as workers:  # a model may print
        network, source = entry.load(place, workers, task)
        guards.check_clean(entry, network, source, place, workers, search.clean_tolerance)
        found = CurveEvaluator(source, None, limit, device=place, **settings).curve(
            network,
            out=out,
            keep_images=not search.no_images,
            provenance=provenance,
            surrogate=recipe.load() if recipe else None,
        )
    if workers.rank > 0:
        return
    if plot := plot or (out and out / "curve.png"):
        with writing(plot):
            found.plot().savefig(plot)
    if as_json:
        read = [
            {"eps": radius, "robust_accuracy": found.robust_accuracy(radius)} for radius in radii
        ]
        print(json.dumps(found.summary() | {"curve": read}, indent=2))
        return
    rows = {"model": model or summaries.BUNDLED}
    rows |= distance_rows(found, [replace(entry.threat, eps=radius) for radius in radii])
    rows |= summaries.cost_rows(found.summary(), verbose)
    summaries.print_rows(
        rows | {name: str(path) for name, path in (("results", out), ("plot", plot)) if path}
    )

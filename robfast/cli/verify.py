"""`robfast verify`."""

import json
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from torch import Tensor
from typer import Argument

from robfast.cli import options, summaries
from robfast.cli.stored import model_of
from robfast.core.classification import parse_objective
from robfast.core.errors import InputError, RobfastError
from robfast.core.norms import NORMS
from robfast.core.randomness import seed_generators
from robfast.core.threat import Threat
from robfast.core.workers import Workers
from robfast.data.files import read_examples
from robfast.model.batching import BatchSize
from robfast.model.opening import Purpose, open_model
from robfast.results import verification
from robfast.results.expected import expected_of
from robfast.results.metrics import shown_metrics
from robfast.results.stored import source_of
from robfast.results.summary import drawn_accuracy
from robfast.results.verification import Verification
from robfast.store.folder import Folder, finished_folder

BATCH = 32


def compare_draws(folder: Folder, found: Verification, as_json: bool) -> None:
    """A random model's stored accuracies must agree with new draws."""
    stored, names = expected_of([*folder.records.values()]), ("clean accuracy", "robust accuracy")
    pairs = dict(zip(names, zip(found.expected or (), stored or (), strict=True), strict=True))
    if as_json:
        figures = {name.replace(" ", "_"): new.accuracy for name, (new, _) in pairs.items()}
        print(
            json.dumps(
                {"version": 1, "eps": folder.threat.eps, **figures, **asdict(found)}, indent=2
            )
        )
    else:
        shown = {
            n: f"{drawn_accuracy(new, found.n)}; stored {old.accuracy:.2%}"
            for n, (new, old) in pairs.items()
        }
        summaries.print_rows(shown)
    if found.failures:
        raise RobfastError(f"{len(found.failures)} of the points are outside the ball")
    for name, (new, old) in pairs.items():
        # Two whole intervals apart is about five standard errors.
        if abs(new.accuracy - old.accuracy) > new.high - new.low + old.high - old.low:
            raise RobfastError(f"the {name} on new draws is not the stored one")


def show(found: Verification, folder: Folder | None, threat: Threat, as_json: bool) -> None:
    figures, where = {"clean accuracy": found.correct}, folder.title if folder else str(threat)
    if is_curve := folder and folder.is_curve:
        where = f"their {NORMS[threat.norm]} distances"
    else:
        figures["robust accuracy"] = found.correct - found.broken
    counts, metrics = asdict(found), found.metrics or {}
    counts["metrics"] = {name: metric._asdict() for name, metric in metrics.items()} or None
    if folder and not folder.has_verdicts:
        figures, counts = {}, counts | {"correct": None, "broken": None}
    if as_json:
        shares = {name.replace(" ", "_"): count / found.n for name, count in figures.items()}
        heading = {"version": 1, "norm": threat.norm, "eps": None if is_curve else threat.eps}
        print(json.dumps(heading | shares | counts, indent=2))
        return
    rows = {"verified examples": f"{found.broken} at {where}"}
    if folder and folder.is_graded:
        rows = {"verified points": f"{found.n - len(found.failures)} of {found.n} at {where}"}
    rows |= summaries.metric_rows(shown_metrics(folder.task if folder else None, metrics))
    rows |= {name: summaries.share(count, found.n) for name, count in figures.items()}
    listed = {"thin successes": found.thin, "flipped by rounding": found.flipped}
    rows |= {name: f"samples {', '.join(map(str, ids))}" for name, ids in listed.items() if ids}
    summaries.print_rows(rows | {f"sample {i}": why for i, why in [*found.failures.items()][:10]})


def verify(
    results: Annotated[
        Path, Argument(help="A results folder, or a .pt file of another tool's adversarial images.")
    ],
    model: Annotated[
        str | None,
        Argument(help="Named as for `robfast evaluate`. Default: the model that the folder names."),
    ] = None,
    *,
    weights: options.WeightOptions,
    eps: Annotated[
        str | None, options.threat_option(help="The radius, such as 8/255. Only for a .pt file.")
    ] = None,
    norm: options.Norm = "Linf",
    goal: options.GoalOptions,
    tolerance: Annotated[
        float,
        options.threat_option(
            min=0,
            metavar="NUMBER",
            help="Allow so much distance beyond the radius, such as 1e-7, for another tool's "
            "float32 rounding.",
        ),
    ] = 0,
    device: options.Device = None,
    as_json: options.Json = False,
    data: options.DataOptions,
) -> None:
    """It measures each example's distance from its clean image, runs the model on both, and fails
    if a verdict does not hold."""
    recipe, place, folder = data.recipe(), options.use_device(device), None
    examples: Mapping[int, Tensor]
    with redirect_stdout(sys.stderr):
        if results.is_file():
            if eps is None:
                raise InputError("a file of images needs its model, its clean data and --eps")
            tensor = read_examples(results, recipe.pixel_range)
            entry = data.entry(model, weights, len(tensor), norm).at(eps, norm=norm)
            examples = dict(enumerate(tensor))
            network, source = entry.load(place, Workers())
            threat, normalisation = entry.threat, entry.model.normalisation
            if tensor.shape[1:] != source.shape:
                raise InputError(
                    f"{results} has images of {tensor.shape[1:]}, the data {source.shape}"
                )
        else:
            narrowing = replace(goal, margin=None).arguments()
            if any((eps, norm, narrowing, data.mean, data.std, data.bounds)):
                raise InputError(
                    "a results folder has its own eps, norm, goal, mean, std and bounds; "
                    "leave them out"
                )
            folder = finished_folder(results)
            if folder.task and not folder.spec.keeps_images:
                raise InputError(f"{results} has no images to measure again; leave out --no-images")
            folder.examples.are_checked = False  # a bad one is listed among the failures
            network = model_of(folder, model, weights, recipe.dataset)
            source, examples = source_of(folder, recipe), folder.examples
            threat, normalisation = folder.threat, folder.normalisation
        if tolerance > (most := 10 * threat.overshoot) * 1.001:
            raise InputError(f"--tolerance is for rounding: in {threat.norm}, {most:.0e} at most")
        batch = BatchSize(min(BATCH, folder.latest.batch_size) if folder else BATCH)
        objective = goal.of(folder) if folder else parse_objective(len(source), **goal.settings())
        given = network, source, place, normalisation
        access = folder.latest.access if folder else None
        with open_model(
            *given,
            threat=threat,
            objective=objective,
            batch=batch,
            access=access,
            purpose=Purpose.MEASURE,
        ) as judge:
            objective.classes_left(judge.classes)
            if folder:
                verification.check_fingerprints(folder, judge)
            seed_generators(place, judge.probe.generators, "verify")  # not the search's draws
            ids, records = range(len(source)), folder.records if folder else {}
            found = verification.verify(judge, ids, threat.widened(tolerance), examples, records)
    if folder and found.expected:
        compare_draws(folder, found, as_json)
        return
    show(found, folder, threat, as_json)
    if found.failures:
        hint = (
            f"; --tolerance {threat.overshoot:.0e} allows for float32 rounding".replace("e-0", "e-")
            if results.is_file() and not tolerance
            else ""
        )
        raise RobfastError(f"{len(found.failures)} of the samples failed{hint}")

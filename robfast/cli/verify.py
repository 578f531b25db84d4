"""`robfast verify`."""

import json
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor
from typer import Argument

from robfast.cli import options, summaries
from robfast.cli.stored import check_weights, model_of
from robfast.core.classification import parse_objective
from robfast.core.errors import InputError, RobfastError
from robfast.core.norms import NORMS
from robfast.core.objective import Objective
from robfast.core.settings import Normalisation
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.files import read_examples
from robfast.data.sources import Source
from robfast.model.batching import BatchSize
from robfast.model.independence import FoundRandom
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.results import verification
from robfast.results.expected import expected_of
from robfast.results.metrics import shown_metrics
from robfast.results.stored import source_of
from robfast.results.summary import drawn_accuracy
from robfast.results.verification import Verification, are_apart
from robfast.store.folder import Folder, finished_folder

BATCH = 32
SHOWN_FAILURES = 10


@dataclass(frozen=True, kw_only=True)
class Claim:
    """That these examples are allowed, and fool this model."""

    model: Model
    source: Source
    normalisation: Normalisation | None
    threat: Threat
    objective: Objective
    examples: Mapping[int, Tensor]
    folder: Folder | None = None  # None for another tool's images


def claim_of_folder(
    path: Path,
    model: str | None,
    weights: options.WeightOptions,
    goal: options.GoalOptions,
    data: options.DataOptions,
) -> Claim:
    recipe = data.recipe()
    folder = finished_folder(path)
    if folder.task and not folder.spec.keeps_images:
        raise InputError(f"{path} has no images to measure again; leave out --no-images")
    folder.examples.are_checked = False  # a bad one is listed among the failures
    return Claim(
        model=model_of(folder, model, weights, recipe.dataset),
        source=source_of(folder, recipe),
        normalisation=folder.normalisation,
        threat=folder.threat,
        objective=goal.of(folder),
        examples=folder.examples,
        folder=folder,
    )


def claim_of_file(
    path: Path,
    model: str | None,
    weights: options.WeightOptions,
    goal: options.GoalOptions,
    data: options.DataOptions,
    eps: str,
    norm: str | None,
    device: torch.device,
) -> Claim:
    images = read_examples(path, data.recipe().pixel_range)
    entry = data.entry(model, weights, len(images), norm).at(eps, norm=norm)
    network, source = entry.load(device, Workers())
    if images.shape[1:] != source.model_shape:
        raise InputError(f"{path} has images of {images.shape[1:]}, the data {source.model_shape}")
    if source.channels_last:
        images = images.movedim(-1, 1)
    return Claim(
        model=network,
        source=source,
        normalisation=entry.model.normalisation,
        threat=entry.threat,
        objective=parse_objective(len(source), **goal.settings()),
        examples=dict(enumerate(images)),
    )


def checked_on_clean_images(judge: Judge) -> Judge:
    """The checks that `evaluate` makes in its clean pass."""
    judge.objective.classes_left(judge.classes)
    try:
        judge.check_places(judge.clean_pass(range(len(judge.source))).witnesses)
    except FoundRandom:
        return judge.as_random()
    return judge


def check(claim: Claim, device: torch.device, tolerance: float) -> Verification:
    folder = claim.folder
    with open_model(
        claim.model,
        claim.source,
        device,
        claim.normalisation,
        purpose=Purpose.MEASURE,
        threat=claim.threat,
        objective=claim.objective,
        batch=BatchSize(min(BATCH, folder.latest.batch_size) if folder else BATCH),
        access=folder.latest.access if folder else None,
    ) as opened:
        if folder:
            check_weights(folder, opened)
        judge = checked_on_clean_images(opened)
        if folder:
            if folder.is_random:  # it may be so too seldom for the checks to have seen it
                judge = judge.as_random()
            verification.check_fingerprints(folder, judge)
        judge.seed_draws("verify")  # not the search's draws
        return verification.verify(
            judge,
            range(len(claim.source)),
            claim.threat.widened(tolerance),
            claim.examples,
            folder.records if folder else {},
        )


def compare_draws(folder: Folder, report: Verification, as_json: bool) -> None:
    """A random model's stored accuracies must agree with new draws."""
    names = "clean accuracy", "robust accuracy"
    drawn = dict(zip(names, report.expected or (), strict=True))
    stored = dict(zip(names, expected_of(list(folder.records.values())) or (), strict=True))
    if as_json:
        figures = {name.replace(" ", "_"): drawn[name].accuracy for name in names}
        content = {"version": 1, "eps": folder.threat.eps} | figures | asdict(report)
        print(json.dumps(content, indent=2))
    else:
        rows = {
            name: f"{drawn_accuracy(drawn[name], report.n)}; stored {stored[name].accuracy:.2%}"
            for name in names
        }
        summaries.print_rows(rows)
    if report.failures:
        raise RobfastError(f"{len(report.failures)} of the points are outside the ball")
    for name in names:
        if are_apart(drawn[name], stored[name]):
            raise RobfastError(f"the {name} on new draws is not the stored one")


def accuracy_counts(report: Verification, folder: Folder | None) -> dict[str, int]:
    if folder and not folder.has_verdicts:
        return {}
    if folder and folder.is_curve:
        return {"clean accuracy": report.correct}
    return {"clean accuracy": report.correct, "robust accuracy": report.correct - report.broken}


def as_json_content(report: Verification, claim: Claim) -> dict[str, Any]:
    folder = claim.folder
    eps = None if folder and folder.is_curve else claim.threat.eps
    content: dict[str, Any] = {"version": 1, "norm": claim.threat.norm, "eps": eps}
    for name, count in accuracy_counts(report, folder).items():
        content[name.replace(" ", "_")] = count / report.n
    content |= asdict(report)
    if report.metrics:
        content["metrics"] = {name: metric._asdict() for name, metric in report.metrics.items()}
    if folder and not folder.has_verdicts:
        content |= {"correct": None, "broken": None}
    return content


def as_rows(report: Verification, claim: Claim) -> dict[str, str]:
    folder = claim.folder
    where = folder.title if folder else str(claim.threat)
    if folder and folder.is_curve:
        where = f"their {NORMS[claim.threat.norm]} distances"
    if folder and folder.is_graded:
        rows = {"verified points": f"{report.n - len(report.failures)} of {report.n} at {where}"}
    else:
        rows = {"verified examples": f"{report.broken} at {where}"}
    task = folder.task if folder else None
    rows |= summaries.metric_rows(shown_metrics(task, report.metrics or {}))
    for name, count in accuracy_counts(report, folder).items():
        rows[name] = summaries.share(count, report.n)
    for name, ids in (("thin successes", report.thin), ("flipped by rounding", report.flipped)):
        if ids:
            rows[name] = f"samples {', '.join(map(str, ids))}"
    for index, why in list(report.failures.items())[:SHOWN_FAILURES]:
        rows[f"sample {index}"] = why
    return rows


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
    place = options.use_device(device)
    with redirect_stdout(sys.stderr):  # the user's model may print
        if results.is_file():
            if eps is None:
                raise InputError("a file of images needs its model, its clean data and --eps")
            claim = claim_of_file(results, model, weights, goal, data, eps, norm, place)
        else:
            other_goal = replace(goal, margin=None).arguments()
            if any((eps, norm, other_goal, data.mean, data.std, data.bounds)):
                raise InputError(
                    "a results folder has its own eps, norm, goal, mean, std and bounds; "
                    "leave them out"
                )
            claim = claim_of_folder(results, model, weights, goal, data)
        threat = claim.threat
        most = 10 * threat.overshoot
        if tolerance > most * 1.001:
            raise InputError(f"--tolerance is for rounding: in {threat.norm}, {most:.0e} at most")
        report = check(claim, place, tolerance)

    if claim.folder and report.expected:
        compare_draws(claim.folder, report, as_json)
        return
    if as_json:
        print(json.dumps(as_json_content(report, claim), indent=2))
    else:
        summaries.print_rows(as_rows(report, claim))
    if report.failures:
        message = f"{len(report.failures)} of the samples failed"
        if claim.folder is None and not tolerance:
            enough = f"{threat.overshoot:.0e}".replace("e-0", "e-")
            message += f"; --tolerance {enough} allows for float32 rounding"
        raise RobfastError(message)

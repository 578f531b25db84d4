"""Checks results again in plain PyTorch, with no kernel, scheduler or tuned copy."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robfast.core.classification import Margin
from robfast.core.errors import InputError
from robfast.core.objective import lowest_margins
from robfast.core.record import Record
from robfast.core.tasks import Task
from robfast.core.threat import Threat
from robfast.core.verdict import FOOLED, Verdict, is_near_tie, rounding
from robfast.model.draws import accuracy_draws
from robfast.model.fingerprint import TOLERANCE, has_same_outputs, is_same_margin, separate_draws
from robfast.model.judge import Judge, Measured
from robfast.results.expected import Estimate, estimate
from robfast.results.metrics import Metric, paired_metrics
from robfast.store.folder import Folder

TASK_TOLERANCE = 0.01  # of a margin: on another device, a few pixels flip
NOT_ALLOWED = "is outside the ball or the pixel range"


@dataclass
class Verification:
    n: int = 0
    correct: int = 0  # clean images
    broken: int = 0  # of those, by an example that passed
    thin: list[int] = field(default_factory=list)
    flipped: list[int] = field(default_factory=list)  # not as stored, but only by rounding
    failures: dict[int, str] = field(default_factory=dict)
    expected: tuple[Estimate, Estimate] | None = None  # for a random model, in place of the counts
    metrics: dict[str, Metric] | None = None  # for a task


class Judgement(NamedTuple):
    verdict: int
    is_near_tie: bool  # so rounding could change it


def judgements(judge: Judge, images: Tensor, ids: list[int]) -> dict[int, Judgement]:
    verdicts, scores = judge.judged(judge.outputs(images), *judge.columns_and_ids(ids))
    rows = zip(ids, verdicts.tolist(), is_near_tie(scores).tolist(), strict=True)
    return {index: Judgement(verdict, is_tie) for index, verdict, is_tie in rows}


def examples_or_clean(examples: Mapping[int, Tensor], ids: list[int], clean: Tensor) -> Tensor:
    return torch.stack([examples.get(i, image) for i, image in zip(ids, clean, strict=True)])


def verify(
    judge: Judge,
    ids: Iterable[int],
    threat: Threat,
    examples: Mapping[int, Tensor],
    records: Mapping[int, Record],
) -> Verification:
    """Every example must be allowed, and the model must bear out every record."""
    if any(record.hits for record in records.values()):
        return draw_again(judge, ids, threat, examples)
    if isinstance(judge.objective, Task) and any(record.measured for record in records.values()):
        return measure_again(judge, judge.objective, ids, threat, examples, records)
    return judge_again(judge, ids, threat, examples, records)


def why_not_allowed(
    point: Tensor, clean: Tensor, threat: Threat, record: Record | None
) -> str | None:
    """A point must also be no further away than its record says."""
    ball = threat
    if record and record.distance is not None:  # the factor allows for a sum on another device
        ball = replace(threat, eps=min(record.distance * (1 + 1e-12), threat.eps))
    if ball.allows(point[None], clean[None]):
        return None
    excess = ball.distances(point[None], clean[None]).item() - ball.eps
    if excess > 0:
        return f"is {excess:.3g} outside the ball"
    return f"is not within {threat if threat.region else threat.bounds}"


def judge_again(
    judge: Judge,
    ids: Iterable[int],
    threat: Threat,
    examples: Mapping[int, Tensor],
    records: Mapping[int, Record],
) -> Verification:
    report = Verification()
    for batch, images in judge.source.batches(ids, judge.batch.rows):
        points = {index: examples[index] for index in batch if index in examples}
        on_clean = judgements(judge, images, batch)
        on_points = {}
        if points:
            on_points = judgements(judge, torch.stack(list(points.values())), list(points))
        for index, clean in zip(batch, images.cpu(), strict=True):
            record = records.get(index)
            is_correct = on_clean[index].verdict <= Verdict.TIED
            report.n += 1
            if is_correct:
                report.correct += 1
            if record and record.correct != is_correct:
                if on_clean[index].is_near_tie:
                    report.flipped.append(index)
                else:
                    was = "correct" if record.correct else "wrong"
                    report.failures[index] = f"was {was} when clean, and is not now"
            if index not in points:
                continue

            verdict, is_tie = on_points[index]
            if fault := why_not_allowed(points[index], clean, threat, record):
                report.failures[index] = fault
            elif verdict in FOOLED:
                if is_correct:
                    report.broken += 1
                if is_correct and verdict == Verdict.THIN:
                    report.thin.append(index)
            elif record and record.verdict == "thin" and is_tie:
                report.flipped.append(index)
            elif record:
                report.failures[index] = "does not fool the model"
    return report


def draw_again(
    judge: Judge, ids: Iterable[int], threat: Threat, examples: Mapping[int, Tensor]
) -> Verification:
    """No one draw of a random model proves a record, so only the ball is held to each."""
    report = Verification()
    clean_hits: list[str] = []
    attacked_hits: list[str] = []
    for batch, images in judge.source.batches(ids, judge.batch.rows):
        clean = images.cpu()
        points = examples_or_clean(examples, batch, clean)
        for index, is_allowed in zip(batch, threat.allows(points, clean).tolist(), strict=True):
            if not is_allowed:
                report.failures[index] = NOT_ALLOWED
        clean_hits += accuracy_draws(judge, clean, batch).hits
        attacked_hits += accuracy_draws(judge, points, batch).hits
        report.n += len(batch)
    if report.n:
        report.expected = estimate(clean_hits), estimate(attacked_hits)
    return report


def are_apart(one: Estimate, other: Estimate) -> bool:
    """By two whole intervals, which is about five standard errors."""
    widths = (one.high - one.low) + (other.high - other.low)
    return abs(one.accuracy - other.accuracy) > widths


def why_not_as_recorded(
    task: Task, record: Record, on_clean: Measured, on_point: Measured
) -> str | None:
    scale = max(abs(record.margin), abs(on_clean.margin), abs(task.limit or 0))
    if not abs(on_point.margin - record.margin) <= TASK_TOLERANCE * scale:
        return f"has the margin {on_point.margin:.4g}, not {record.margin:.4g}"
    if task.is_graded and record.measured:  # the others count, and a count may flip by rounding
        stored = [task.value(measurement) for measurement in record.measured]
        slack = TASK_TOLERANCE * max(abs(value) for value in stored)
        for then, measured in zip(stored, (on_clean, on_point), strict=True):
            now = task.value(measured.value)
            if not math.isclose(now, then, abs_tol=slack):
                return f"measures {now:.4g}, not {then:.4g}"
    return None


def measure_again(
    judge: Judge,
    task: Task,
    ids: Iterable[int],
    threat: Threat,
    examples: Mapping[int, Tensor],
    records: Mapping[int, Record],
) -> Verification:
    """Each worst point must be allowed, and as bad as recorded."""
    report = Verification()
    clean_values: list[Any] = []
    attacked_values: list[Any] = []
    for batch, images in judge.source.batches(ids, judge.batch.rows):
        clean = images.cpu()
        points = examples_or_clean(examples, batch, clean)
        allowed = threat.allows(points, clean).tolist()
        on_cleans = judge.measured(task, clean, batch)
        on_points = judge.measured(task, points, batch)
        for row, index in enumerate(batch):
            record = records[index]
            on_clean = on_cleans[row]
            on_point = on_points[row]
            clean_values.append(on_clean.value)
            attacked_values.append(on_point.value)
            report.n += 1
            if on_clean.verdict not in FOOLED:
                report.correct += 1
                if on_point.verdict in FOOLED:
                    report.broken += 1

            if not allowed[row]:
                report.failures[index] = NOT_ALLOWED
            elif index not in examples:
                continue
            elif fault := why_not_as_recorded(task, record, on_clean, on_point):
                report.failures[index] = fault
            elif not record.robust and on_point.verdict not in FOOLED:
                report.flipped.append(index)
    if report.n == len(judge.source):
        report.metrics = paired_metrics(task, clean_values, attacked_values)
    return report


def kept_examples(folder: Folder) -> Mapping[int, Tensor]:
    return folder.examples if folder.spec.keeps_images else {}


def has_recorded_margins(folder: Folder, judge: Judge) -> bool:
    """How a folder without a fingerprint of its margin function knows it."""
    examples = kept_examples(folder)
    for batch, images in judge.source.batches(sorted(folder.records), judge.batch.rows):
        folder.check_examples(judge.source, batch)
        outputs = judge.outputs(examples_or_clean(examples, batch, images.cpu()))
        labels, ids = judge.columns_and_ids(batch)
        _, scores = judge.judged(outputs, labels, ids)
        now = lowest_margins(scores, labels)
        allowed = (TOLERANCE + 4 * rounding(outputs.dtype)) * (outputs.abs().amax(1) + now.abs())
        for index, margin, slack in zip(batch, now.tolist(), allowed.tolist(), strict=True):
            record = folder.records[index]
            # Otherwise the record has the lowest margin of a search that began here.
            is_its_point = not record.correct or (record.broken and index in examples)
            if margin < record.margin - slack or (is_its_point and margin > record.margin + slack):
                return False
    return True


def has_recorded_accuracy(folder: Folder, judge: Judge) -> bool:
    """How a folder without a fingerprint of its random model knows it."""
    stored = {index: record.hits[0] for index, record in folder.records.items() if record.hits}
    if not stored:
        return True
    hits: list[str] = []
    with separate_draws(judge):
        for batch, images in judge.source.batches(sorted(stored), judge.batch.rows):
            hits += accuracy_draws(judge, images, batch).hits
    return not are_apart(estimate(hits), estimate(list(stored.values())))


def check_fingerprints(folder: Folder, judge: Judge) -> None:
    """Refuses a model, or a margin function, that is not the folder's."""
    stored = folder.fingerprints
    if folder.facts and folder.is_random != judge.is_random:
        raise another_model(folder, "only one of the two is random")
    if stored.model:
        if not has_same_outputs(judge, folder.threat, stored.model):
            raise another_model(folder, "its outputs on the same images differ")
    elif judge.is_random and not has_recorded_accuracy(folder, judge):
        raise another_model(folder, "its accuracy on the clean images differs")

    if not isinstance(judge.objective, Margin):
        return
    if stored.margins:
        is_same = is_same_margin(judge, stored.margins)
    else:
        is_same = judge.is_random or has_recorded_margins(folder, judge)
    if not is_same:
        raise InputError(
            f"{folder.path} was made with another margin function: its values on the same logits "
            "differ. Give that function, or evaluate afresh in another folder"
        )


def check_records(folder: Folder, ids: Iterable[int], judge: Judge) -> set[int]:
    """Refuses a model that is not the folder's, or that does not bear out these records. Returns
    the ids whose verdicts rounding has flipped."""
    ids = list(ids)
    check_fingerprints(folder, judge)
    folder.examples.check_ends()
    folder.check_examples(judge.source, ids)
    if judge.is_random:
        return set()
    report = verify(judge, ids, folder.threat, kept_examples(folder), folder.records)
    if report.failures:
        index, why = min(report.failures.items())
        raise another_model(folder, f"sample {index} {why}")
    return set(report.flipped)


def another_model(folder: Folder, sign: str) -> InputError:
    return InputError(
        f"{folder.path} was made with another model: {sign}. If its code or preprocessing has "
        "changed, evaluate it afresh in another folder"
    )

"""Checks results again in plain PyTorch, with no kernel, scheduler or tuned copy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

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
from robfast.model.fingerprint import TOLERANCE, is_same_margin, matches, responses
from robfast.model.judge import Judge
from robfast.results.expected import Estimate, estimate
from robfast.results.folder import Folder
from robfast.results.metrics import Metric, paired_metrics

TASK_TOLERANCE = 0.01  # of a margin: on another device, a few pixels flip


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


def verdicts(model: Judge, images: Tensor, ids: list[int]) -> dict[int, tuple[int, bool]]:
    """And whether rounding could change each."""
    found, scores = model.judged(model.outputs(images), *model.columns_and_ids(ids))
    pairs = zip(found.tolist(), is_near_tie(scores).tolist(), strict=True)
    return dict(zip(ids, pairs, strict=True))


def verify(
    model: Judge,
    ids: Iterable[int],
    threat: Threat,
    examples: Mapping[int, Tensor],
    records: Mapping[int, Record],
) -> Verification:
    """Every example must be allowed, and the model must bear out every record."""
    if any(record.hits for record in records.values()):
        return draw_again(model, ids, threat, examples)
    if isinstance(model.objective, Task) and any(record.measured for record in records.values()):
        return measure_again(model, model.objective, ids, threat, examples, records)
    found = Verification()
    for batch, images in model.source.batches(ids, model.batch.rows):
        points = {i: point for i in batch if (point := examples.get(i)) is not None}
        before = verdicts(model, images, batch)
        after = verdicts(model, torch.stack([*points.values()]), [*points]) if points else {}
        for index, clean in zip(batch, images.cpu(), strict=True):
            (verdict, is_tie), record = before[index], records.get(index)
            is_correct = verdict <= Verdict.TIED
            found.n, found.correct = found.n + 1, found.correct + is_correct
            if record and record.correct != is_correct:
                if is_tie:
                    found.flipped.append(index)
                else:
                    was = "correct" if record.correct else "wrong"
                    found.failures[index] = f"was {was} when clean, and is not now"
            if index not in points:
                continue
            (verdict, is_tie), pair = after[index], (points[index][None], clean[None])
            ball = threat
            if record and record.distance is not None:  # the error of a sum, on another device
                ball = replace(threat, eps=min(record.distance * (1 + 1e-12), threat.eps))
            if not ball.allows(*pair):
                excess = ball.distances(*pair).item() - ball.eps
                limits = threat if threat.region else threat.bounds
                outside = f"{excess:.3g} outside the ball" * (excess > 0)
                found.failures[index] = f"is {outside or f'not within {limits}'}"
            elif verdict in FOOLED:
                found.broken += is_correct
                found.thin += [index] * (is_correct and verdict == Verdict.THIN)
            elif record and record.verdict == "thin" and is_tie:
                found.flipped.append(index)
            elif record:
                found.failures[index] = "does not fool the model"
    return found


def draw_again(
    model: Judge, ids: Iterable[int], threat: Threat, examples: Mapping[int, Tensor]
) -> Verification:
    """No one draw of a random model proves a record, so only the ball is held to each."""
    found, hits = Verification(), (list[str](), list[str]())
    for batch, images in model.source.batches(ids, model.batch.rows):
        clean = images.cpu()
        points = torch.stack([examples.get(i, x) for i, x in zip(batch, clean, strict=True)])
        for index in compress(batch, (~threat.allows(points, clean)).tolist()):
            found.failures[index] = "is outside the ball or the pixel range"
        for part, rows in zip(hits, (clean, points), strict=True):
            part += accuracy_draws(model, rows, batch).hits
        found.n += len(batch)
    found.expected = (estimate(hits[0]), estimate(hits[1])) if found.n else None
    return found


def measure_again(
    model: Judge,
    task: Task,
    ids: Iterable[int],
    threat: Threat,
    examples: Mapping[int, Tensor],
    records: Mapping[int, Record],
) -> Verification:
    """Each worst point must be allowed, and as bad as recorded."""
    found, values = Verification(), (list[Any](), list[Any]())
    for batch, images in model.source.batches(ids, model.batch.rows):
        clean = images.cpu()
        points = torch.stack([examples.get(i, x) for i, x in zip(batch, clean, strict=True)])
        measured = (model.measured(task, rows, batch) for rows in (clean, points))
        allowed = threat.allows(points, clean).tolist()
        for index, is_allowed, before, after in zip(batch, allowed, *measured, strict=True):
            values[0].append(before.value)
            values[1].append(after.value)
            found.n, found.correct = found.n + 1, found.correct + (before.verdict not in FOOLED)
            found.broken += before.verdict not in FOOLED and after.verdict in FOOLED
            stored = records[index].margin
            slack = TASK_TOLERANCE * max(abs(stored), abs(before.margin), abs(task.limit or 0))
            if not is_allowed:
                found.failures[index] = "is outside the ball or the pixel range"
            elif index in examples and not abs(after.margin - stored) <= slack:
                found.failures[index] = f"has the margin {after.margin:.4g}, not {stored:.4g}"
    if found.n == len(model.source):
        found.metrics = paired_metrics(task, *values)
    return found


def has_recorded_margins(folder: Folder, model: Judge) -> bool:
    """How a folder without a fingerprint of its margin function knows it."""
    examples = folder.examples if folder.identity["images"] else dict[int, Tensor]()
    for batch, images in model.source.batches(sorted(folder.records), model.batch.rows):
        folder.check_examples(model.source, batch)
        points = [examples.get(i, x) for i, x in zip(batch, images.cpu(), strict=True)]
        outputs, (labels, ids) = model.outputs(torch.stack(points)), model.columns_and_ids(batch)
        now = lowest_margins(model.judged(outputs, labels, ids)[1], labels)
        allowed = (TOLERANCE + 4 * rounding(outputs.dtype)) * (outputs.abs().amax(1) + now.abs())
        for index, margin, slack in zip(batch, now.tolist(), allowed.tolist(), strict=True):
            record = folder.records[index]
            # Otherwise the record has the lowest margin of a search that began here.
            is_its_point = not record.correct or (record.broken and index in examples)
            if margin < record.margin - slack or (is_its_point and margin > record.margin + slack):
                return False
    return True


def check_fingerprint(folder: Folder, model: Judge) -> None:
    """Of the model, and of the caller's margin function."""
    stored = folder.fingerprint
    if stored and not matches(responses(model, folder.threat, stored.get("eps")), stored):
        raise another_model(folder, "its outputs on the same images differ")
    if not isinstance(model.objective, Margin):
        return
    if margins := folder.header.get("margins"):
        is_same = is_same_margin(model, margins)
    else:
        is_same = bool(folder.fact("random_model")) or has_recorded_margins(folder, model)
    if not is_same:
        raise InputError(
            f"{folder.path} was made with another margin function: its values on the same logits "
            "differ. Give that function, or evaluate afresh in another folder"
        )


def unsettled(folder: Folder, ids: Iterable[int], model: Judge) -> set[int]:
    """Refuses a model that is not the folder's. Returns the ids whose records prove nothing: those
    that rounding has flipped, and all of a random model's or a task's, whose worst points a
    new search may better."""
    check_fingerprint(folder, model)
    folder.check_examples(model.source, ids := list(ids))
    if folder.facts and any(facts["random_model"] for facts in folder.facts) != model.is_random:
        raise another_model(folder, "only one of the two is random")
    if model.is_random:
        return set(folder.records)
    examples = folder.examples if folder.identity["images"] else {}
    found = verify(model, ids, folder.threat, examples, folder.records)
    if found.failures:
        index, why = min(found.failures.items())
        raise another_model(folder, f"sample {index} {why}")
    return set(folder.records if isinstance(model.objective, Task) else found.flipped)


def another_model(folder: Folder, sign: str) -> InputError:
    return InputError(
        f"{folder.path} was made with another model: {sign}. If its code or preprocessing has "
        "changed, evaluate it afresh in another folder"
    )

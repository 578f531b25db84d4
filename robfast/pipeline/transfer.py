"""The attack's stage without access: the surrogates make a point, and the model judges it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from robfast.attacks.transfer import Transfer
from robfast.core.errors import GradientUnavailable
from robfast.core.objective import lowest_margins
from robfast.core.record import Record
from robfast.core.threat import Threat
from robfast.core.verdict import Verdict
from robfast.engine.job import Job
from robfast.engine.transfer import Surrogate, Transferred, TransferSearch, with_best_width
from robfast.model.judge import Judge
from robfast.search.readying import bridged, calibrated, with_masking_measured
from robfast.search.search_model import SearchModel


def readied(surrogate: Judge, threat: Threat, seed: int, backend: str) -> Surrogate:
    """With BPDA and soft slopes. Refuses one that has no gradient to follow."""
    gradient = surrogate.gradient
    search = SearchModel.plain(surrogate)
    if not gradient.is_fault:
        search = bridged(search, threat, seed)
    if not (gradient.exists or search.bridges):
        cause = f": {gradient.error}" if gradient.error else ""
        raise GradientUnavailable(f"a surrogate has no gradient{cause}", "give one that has")
    search = with_masking_measured(calibrated(search, threat, seed), threat)
    return with_best_width(search, threat, seed, backend)


def judge_points(judge: Judge, job: Job, records: Sequence[Record], points: Tensor) -> None:
    """The one question that the model is asked about each sample's attack."""
    ids = [record.id for record in records]
    columns, device_ids = judge.columns_and_ids(ids)
    with torch.no_grad():
        outputs = judge.outputs(points)
        verdicts, scores = judge.judged(outputs, columns, device_ids)
        if any(judge.callers_tf32) and (verdicts == Verdict.BROKEN).any():
            with judge.callers_tf32.allowed():
                verdicts = judge.confirmed(verdicts, judge.outputs(points), columns, device_ids)
            judge.passes.add(len(points))
    margins = lowest_margins(scores, columns).tolist()
    chosen = outputs.argmax(1).tolist()
    verdicts, scores, points = verdicts.cpu(), scores.double().cpu(), points.cpu()
    distances = job.threat.distances(points, judge.source.read(ids).cpu())
    for row, record in enumerate(records):
        record.forwards += 1
        record.margin = min(record.margin, margins[row])
        record.offer(
            point=points[row],
            verdict=int(verdicts[row]),
            scores=scores[row].tolist(),
            distance=float(distances[row]),
            chosen=chosen[row],
            attack=job.attacks[0].name,
        )


def transfer(
    job: Job,
    judge: Judge,
    surrogates: Sequence[Surrogate],
    backend: str,
    records: Iterator[Record],
) -> Iterator[list[Record]]:
    """Adds to the records, and yields them a batch at a time."""
    (attack,) = job.attacks
    assert isinstance(attack, Transfer)
    search = TransferSearch(attack, surrogates, job.threat, job.seed, backend)

    def attack_first(waiting: list[Record], rows: int) -> Transferred:
        ids = [record.id for record in waiting[:rows]]
        return search.last_points(judge.source.read(ids).to(judge.device), ids)

    waiting: list[Record] = []
    while True:
        waiting += islice(records, max(judge.batch.rows - len(waiting), 0))
        if not waiting:
            return
        points, had_slope = judge.batch.fitting(partial(attack_first, waiting), len(waiting))
        done, waiting = waiting[: len(points)], waiting[len(points) :]
        for record, has_moved in zip(done, had_slope.tolist(), strict=True):
            record.backwards += attack.steps * len(surrogates)
            record.had_slope = has_moved
        if job.stop_rule.keeps_worst_point:  # the rule itself judges it
            for record, point in zip(done, points.cpu(), strict=True):
                record.adversarial = point
                record.attack = attack.name
        else:
            judge_points(judge, job, done, points)
        yield done

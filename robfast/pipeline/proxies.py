"""Attacks on a defence's proxies. Each gets the samples that those before it left."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from robfast.core.record import Record
from robfast.engine.job import Job
from robfast.engine.loop import Engine
from robfast.engine.searches import CleanScores
from robfast.search.proxies.searching import ProxySearch
from robfast.stop_rules import StopRule


def fresh(record: Record) -> Record:
    """For another search of the same sample."""
    return Record(record.id, record.label, target=record.target, notes=set(record.notes))


def merge(record: Record, searched: Record, stop_rule: StopRule) -> None:
    record.forwards += searched.forwards
    record.backwards += searched.backwards
    if stop_rule.is_worse(searched, than=record):
        record.take_outcome(searched, searched.adversarial)


def clean_scores(search: ProxySearch, records: Sequence[Record]) -> CleanScores:
    judge = search.judge
    scores: dict[int, NDArray[np.float32]] = {}
    for ids, images in judge.source.batches([record.id for record in records], judge.batch.rows):
        outputs = judge.outputs(images, search.unsquashed)
        scores.update(zip(ids, judge.clean_scores(outputs, ids).numpy(), strict=True))
    for record in records:
        record.forwards += 1
    return scores


def attack_proxies(
    job: Job, searches: Sequence[ProxySearch], backend: str, records: Sequence[Record]
) -> Iterator[list[Record]]:
    """Adds to the records. After each engine step it yields those that are settled."""
    attacks = [attack.for_proxy() for attack in job.attacks]
    proxy_job = replace(job, attacks=tuple(filter(None, attacks)), trace=False)
    waiting = {record.id: record for record in records}
    for number, search in enumerate(searches):
        if not waiting:
            return
        searching = [fresh(record) for record in waiting.values()]
        engine = Engine(proxy_job, search, backend, clean_scores(search, searching), searching)
        for finished in engine:
            for searched in finished:
                searched.proxy = number if searched.adversarial is not None else None
                merge(waiting[searched.id], searched, job.stop_rule)
            is_settled = job.stop_rule.is_settled
            yield [waiting.pop(record.id) for record in finished if is_settled(waiting[record.id])]

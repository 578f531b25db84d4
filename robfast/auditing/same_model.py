"""An audit of one model says nothing of another's result."""

from itertools import islice

import torch

from robfast.core.errors import InputError
from robfast.core.objective import lowest_margins
from robfast.core.record import Record
from robfast.core.verdict import rounding
from robfast.model.fingerprint import TOLERANCE, weights_digest
from robfast.model.judge import Judge
from robfast.pipeline.resume import check_model
from robfast.results.expected import expected_of
from robfast.results.verification import another_model, are_apart, examples_or_clean, verify
from robfast.store.folder import Folder
from robfast.store.store import Store

COMPARED = 256  # samples of a result in memory, which has no fingerprint


def check_same_model(store: Store, judge: Judge) -> None:
    if isinstance(store, Folder):
        weights = weights_digest(judge)
        if weights and store.spec.weights and weights != store.spec.weights:
            raise another_model(store, "its weights differ")
        check_model(store, judge)
        return
    sign = sign_of_another_model(store, judge)
    if sign:
        raise InputError(
            f"the result was made with another model: {sign}",
            "give the model as it was evaluated, or evaluate this one afresh",
        )


def sign_of_another_model(store: Store, judge: Judge) -> str | None:
    if judge.is_random != store.is_random:
        return "only one of the two is random"
    ids = sorted(store.records)[:COMPARED]
    records = [store.records[index] for index in ids]
    judge.seed_draws("audit")
    report = verify(judge, ids, store.threat, store.examples, store.records)
    if report.failures:
        index, why = min(report.failures.items())
        return f"sample {index} {why}"
    if report.expected:
        pairs = zip(report.expected, expected_of(records) or (), strict=True)
        return "its accuracy differs" if any(are_apart(*pair) for pair in pairs) else None
    if store.task:  # its margins have just been measured
        return None
    fallen = (record for record in store.records.values() if not record.robust)
    return changed_margin(store, judge, list(islice(fallen, COMPARED)))


def changed_margin(store: Store, judge: Judge, records: list[Record]) -> str | None:
    """Of samples that are not robust, each of which has the margin of its own point."""
    for ids, clean in judge.source.batches([record.id for record in records], judge.batch.rows):
        outputs = judge.outputs(examples_or_clean(store.examples, ids, clean.cpu()))
        columns, device_ids = judge.columns_and_ids(ids)
        _, scores = judge.judged(outputs, columns, device_ids)
        sizes = outputs.float().nan_to_num(0, 0, 0).abs().amax(1).cpu()
        now = lowest_margins(scores, columns).float().cpu()
        then = torch.tensor([store.records[index].margin for index in ids], device="cpu")
        slack = (TOLERANCE + 4 * rounding(outputs.dtype)) * (sizes + now.abs())
        for index, has_changed in zip(ids, ((now - then).abs() > slack).tolist(), strict=True):
            if has_changed:
                return f"the margin of sample {index} differs"
    return None

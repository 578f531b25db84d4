"""The `Summary` of an attack. Here alone do the task and the model's randomness choose figures."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from robfast.core.job_spec import JobSpec
from robfast.core.quantities import ACCURACY
from robfast.core.record import Passes, Record
from robfast.core.tasks import Task
from robfast.results.expected import expected_of
from robfast.results.findings import Audit
from robfast.results.metrics import Metric, paired_metrics, shown_metrics
from robfast.results.summary import (
    Conditions,
    Cost,
    Figure,
    Pair,
    Summary,
    counted_accuracy,
    drawn_accuracy,
)
from robfast.store.store import Store


def accuracy_of(records: list[Record]) -> Pair:
    expected = expected_of(records)
    if expected:
        clean, robust = expected
        return Pair(drawn_accuracy(clean, len(records)), drawn_accuracy(robust, len(records)))
    return Pair(
        counted_accuracy(sum(record.correct for record in records), len(records)),
        counted_accuracy(sum(record.robust for record in records), len(records)),
    )


def task_metrics(task: Task, records: list[Record]) -> dict[str, Metric]:
    clean, attacked = zip(*(record.measured or () for record in records), strict=True)
    return paired_metrics(task, clean, attacked)


def broken_by(store: Store) -> dict[str, int]:
    """How many samples each attack broke, in the cascade's order."""
    records = (store.records[index] for index in sorted(store.records))
    counts = Counter(str(record.attack) for record in records if record.broken)
    names = [name for facts in store.facts for name in facts.attack_names]
    earlier = [name for name in counts if name not in names]
    return {name: counts[name] for name in (*earlier, *names)}


def transferred_from(spec: JobSpec) -> str:
    """With the surrogates of any earlier result, and in any order."""
    own = ",".join(sorted(str(spec.surrogate).split(",")))
    return f"{transferred_from(spec.survivors_of)};{own}" if spec.survivors_of else own


def conditions_of(store: Store) -> Conditions:
    threat = store.threat
    return Conditions(
        threat=str(threat),
        goal=str(store.objective),
        norm=threat.norm,
        eps=threat.eps,
        threat_details=json.dumps(threat.region and threat.region.stored()),
        goal_details=json.dumps(store.objective.stored()),
        surrogates=transferred_from(store.spec) if store.spec.is_transfer else "",
    )


def cost_of(store: Store, seconds: float) -> Cost:
    parts: list[Passes | Record] = [store.overhead, *store.records.values()]
    return Cost(
        forwards_per_image=sum(part.forwards for part in parts) / len(store.records),
        backwards_per_image=sum(part.backwards for part in parts) / len(store.records),
        seconds=seconds,
    )


def remarks_of(store: Store, audit: Audit, robust_accuracy: float) -> dict[str, str]:
    remarks = {}
    counts = broken_by(store)
    if len(counts) > 1:
        remarks["broken by"] = ", ".join(f"{name} {count}" for name, count in counts.items())
    if audit.is_telling(robust_accuracy):
        remarks["self-check"] = audit.verdict(robust_accuracy)
    thin = sum(record.verdict == "thin" for record in store.records.values())
    if thin:
        remarks["barely broken"] = f"{thin}, by no more than rounding noise"
    return remarks


def ranked_by_metric(summary: Summary, task: Task, metrics: dict[str, Metric]) -> Summary:
    quantity = task.quantities[task.headline]
    clean, attacked = metrics[task.headline].figures(quantity)
    return replace(
        summary,
        columns={"clean": clean, "robust": attacked},
        verdict=f"{quantity.title} {attacked.text} under attack",
        caption=f"The {quantity.caption}, clean and under attack",
        legend="Where a title names a metric, robust is that metric under attack.",
        labels=summary.labels | {"metric": task.headline},
        subtitle=quantity.caption,
        lower_is_better=task.lower_is_better,
        survivors=None,
    )


def as_transfer(summary: Summary, records: list[Record]) -> Summary:
    """With the success rate, if each sample is either broken or not."""
    summary = replace(summary, caption=f"{summary.caption}, for examples made on surrogates alone")
    correct = sum(record.correct for record in records)
    if summary.survivors is None:
        return summary
    broken = sum(record.broken for record in records)
    success = counted_accuracy(broken, correct) if correct else Figure(ACCURACY, 0)
    return replace(
        summary,
        columns=summary.columns | {"success": success},
        legend=f"{summary.legend} Success is the share of the correctly classified images that a "
        "transfer attack broke.",
        remarks={"success rate": str(success)} | summary.remarks,
    )


def summary_of(store: Store, audit: Audit, warnings: list[str], seconds: float) -> Summary:
    records = [store.records[index] for index in range(len(store.records))]
    task = store.task
    metrics = task_metrics(task, records) if task else {}
    accuracy = accuracy_of(records)
    is_random = any(record.hits for record in records)
    survivors = torch.tensor([record.robust for record in records], device="cpu")
    labels: dict[str, Any] = {"norm": store.threat.norm, "eps": store.threat.eps}
    premises = {}
    if store.latest.own_labels:
        premises["labels"] = "the model's own outputs on the clean images"
    summary = Summary(
        n=len(records),
        conditions=conditions_of(store),
        columns={"clean": accuracy.clean, "robust": accuracy.attacked},
        ranked_by="robust",
        verdict=f"{accuracy.attacked.text} robust",
        caption="Clean and robust accuracy in per cent",
        legend="Accuracies are in per cent, with 95% Wilson intervals for the choice of images, "
        "which for a random model are widened to cover its draws."
        if is_random
        else "Accuracies are in per cent, with 95% Wilson intervals for the choice of images.",
        cost=cost_of(store, seconds),
        warnings=warnings,
        labels=labels,
        accuracy=accuracy if store.has_verdicts else None,
        metrics=shown_metrics(task, metrics),
        survivors=None if is_random else survivors,
        premises=premises,
        audit=store.audit,
        remarks=remarks_of(store, audit, accuracy.attacked.value) if store.has_verdicts else {},
    )
    if task and task.is_graded:
        summary = ranked_by_metric(summary, task, metrics)
    return as_transfer(summary, records) if store.spec.is_transfer else summary

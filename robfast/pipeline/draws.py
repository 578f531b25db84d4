"""What a job does differently for a random model: it settles no verdict until the end."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.core.errors import RobfastError
from robfast.core.goal import Goal, margins_of
from robfast.core.record import Record
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.data.sources import Source
from robfast.engine.aim import aimed
from robfast.model.batching import BatchSize
from robfast.model.classify import outputs
from robfast.results.expected import FIRST_DRAWS, draw


class Draws(NamedTuple):
    source: Source
    device: torch.device
    batch: BatchSize
    goal: Goal

    def clean_outputs(
        self, model: Model, classes: int, records: list[Record]
    ) -> Iterator[tuple[Record, Tensor, float]]:
        """Each one's mean row, and how far its margin varies in the last `classes` columns."""
        by_id = {record.id: record for record in records}
        for ids, images in self.source.batches(list(by_id), self.batch.rows):
            calls = (outputs(model, images, self.device, self.batch) for _ in range(FIRST_DRAWS))
            rows = torch.stack([call.float() for call in calls], 1)
            for index, drawn in zip(ids, rows, strict=True):
                record = by_id[index]
                labels, places = (
                    torch.full((len(drawn),), n, device="cpu") for n in (record.label, index)
                )
                scores = aimed(self.goal, drawn, classes, labels, places)[:, -classes:]
                yield record, drawn.mean(0), float(margins_of(scores, labels).std())

    def assess(self, model: Model, threat: Threat, records: list[Record]) -> None:
        ids = [record.id for record in records]
        clean, labels = self.source.read(ids).cpu(), self.source.labels[ids]
        points = torch.stack(
            [
                x if r.adversarial is None else r.adversarial
                for r, x in zip(records, clean, strict=True)
            ]
        )
        if not threat.allows(points, clean).all():
            raise RobfastError("a point left the ball; run `robfast selftest` and report it")
        scene = labels, torch.tensor(ids, device="cpu"), self.goal, self.device, self.batch
        before = draw(model, clean, *scene)
        after = draw(model, points, *scene) if threat.eps else before
        for row, record in enumerate(records):
            record.hits = hits = [before.hits[row], after.hits[row]]
            record.adversarial, record.margin = points[row].clone(), float(after.margins[row])
            record.forwards += sum(FIRST_DRAWS + len(part) for part in hits[: 1 + bool(threat.eps)])
            is_correct, is_robust = (2 * part.count("1") >= len(part) for part in hits)
            record.verdict = "wrong" if not is_correct else "robust" if is_robust else "broken"
            record.attack = record.attack if record.broken else None
            if not record.robust:
                logits = (after if is_correct else before).logits[row]
                record.target = int(logits.index_fill(0, labels[row], -torch.inf).argmax())

    def assessed(
        self, model: Model, threat: Threat, finished: Iterable[list[Record]]
    ) -> Iterator[list[Record]]:
        """In whole batches, as the search finishes them."""
        waiting: list[Record] = []
        for records in finished:
            waiting += records
            while len(waiting) >= self.batch.rows:
                ready, waiting = waiting[: self.batch.rows], waiting[self.batch.rows :]
                self.assess(model, threat, ready)
                yield ready
            yield []
        if waiting:
            self.assess(model, threat, waiting)
            yield waiting

"""One sitting of a job: classify the unfinished samples, tune, and attack the correct ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
import torch

from robfast import inputs
from robfast.attacks.fab import FAB
from robfast.clean import classify
from robfast.data.sources import Source
from robfast.engine.batching import best_batch_size
from robfast.engine.job import Job, Logits, Models, Record
from robfast.engine.loop import Engine
from robfast.engine.passes import Model
from robfast.fab import fab_targeted
from robfast.tuning.tuner import Tuner
from robfast.workers import Workers

FORWARDS_PER_GRADIENT = 2.5  # in time
# A cascade with FAB-T takes so many batches through all its stages, so that records keep coming.
BATCHES_PER_CASCADE = 4


def clean_record(index: int, label: int, logits: Logits, correct: bool) -> Record:
    row = logits[index].tolist()
    target = None if correct else row.index(max(row))
    return Record(index, 1, correct=correct, target=target, margin=row.pop(label) - max(row))


@dataclass
class Sitting:
    model: Model
    source: Source
    job: Job
    tuner: Tuner
    workers: Workers
    picks_batch_size: bool

    def run(self, todo: list[int]) -> Iterator[list[Record]]:
        """Yields this worker's finished records, after every tick."""
        job, workers, labels = self.job, self.workers, self.source.labels.tolist()
        mine = workers.share(todo)
        shares = workers.gather(
            lambda: (mine, classify(self.model, self.source, mine, job.device, job.batch))
        )
        logits: dict[int, np.typing.NDArray[np.float32]] = {}
        correct: dict[int, bool] = {}
        for share, clean in shares:
            logits.update(zip(share, clean.logits.numpy(), strict=True))
            correct.update(zip(share, clean.correct.tolist(), strict=True))
        first = shares[0][1]
        inputs.check_classes(first.logits.shape[1], job.attacks)
        if self.picks_batch_size:
            job.batch.rows = best_batch_size(
                self.source.shape.numel(), first.layer_bytes, job.device
            )

        ids = [index for index in todo if correct[index] and job.eps > 0]
        yield [
            clean_record(i, labels[i], logits, correct[i])
            for i in mine
            if not (correct[i] and job.eps > 0)
        ]
        if not ids:
            return
        models = self.tune(ids, first.seconds)
        trial = Record(-1, self.tuner.forwards, self.tuner.backwards)
        for finished in self.cascade(models, logits, workers.hand_out(ids, job.batch.rows)):
            for record in finished:
                record.extend(clean_record(record.id, labels[record.id], logits, True))
                record.extend(trial)  # the first to finish pays for the tuning
                trial = Record(-1)
            yield finished

    def tune(self, ids: list[int], forward_seconds: float) -> Models:
        passes = len(ids) * sum(a.usual_gradients for a in self.job.attacks) // self.workers.count
        seconds, rows = passes * FORWARDS_PER_GRADIENT * forward_seconds, ids[: self.job.batch.rows]
        images, labels = self.source.read(rows), self.source.labels[torch.tensor(rows)]
        return self.tuner.models(self.model, images, labels, self.job, passes, seconds)

    def cascade(self, models: Models, logits: Logits, ids: Iterator[int]) -> Iterator[list[Record]]:
        stages = [
            (fab_targeted if is_fab else Engine, replace(self.job, attacks=list(attacks)))
            for is_fab, attacks in groupby(self.job.attacks, lambda attack: isinstance(attack, FAB))
        ]
        if len(stages) == 1:
            yield from stages[0][0](models, self.source, logits, ids, stages[0][1])
            return
        while chunk := list(islice(ids, BATCHES_PER_CASCADE * self.job.batch.rows)):
            standing = {index: Record(index) for index in chunk}
            for stage, job in stages:
                survivors: Iterable[int] = list(standing)
                for finished in stage(models, self.source, logits, survivors, job):
                    for record in finished:
                        standing[record.id].extend(record)
                    yield [standing.pop(r.id) for r in finished if r.broken or job is stages[-1][1]]

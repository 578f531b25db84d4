"""One sitting of a job: classify the unfinished samples, tune, and attack the correct ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from robfast.attacks.fab import FAB
from robfast.attacks.masking import LastResort
from robfast.attacks.race import Race
from robfast.attacks.run import Attack
from robfast.attacks.square import Square
from robfast.checks.behaviour import Subject
from robfast.clean import classify
from robfast.data.sources import Source
from robfast.engine.batching import best_batch_size
from robfast.engine.job import Job, Logits, Models, Record
from robfast.engine.loop import Engine
from robfast.fab import fab_targeted
from robfast.model.survey import IMAGES, Survey, survey
from robfast.model.view import PLAIN, Viewed
from robfast.tuning.tuner import Tuner
from robfast.workers import Workers

FORWARDS_PER_GRADIENT = 2.5  # in time
# A cascade with FAB-T takes so many batches through all its stages, so that records keep coming.
BATCHES_PER_CASCADE = 4


def clean_record(index: int, label: int, logits: Logits, correct: bool) -> Record:
    row = logits[index].tolist()
    target = None if correct else row.index(max(row))
    return Record(index, 1, correct=correct, target=target, margin=row.pop(label) - max(row))


def without_gradients(attacks: Sequence[Attack]) -> list[Attack]:
    """The race turns to Square by itself, and FAB-T cannot start without a slope."""
    kept = [attack for attack in attacks if not isinstance(attack, FAB)]
    if any(isinstance(attack, Race) for attack in kept):
        return kept
    if any(isinstance(attack, Square) for attack in kept):
        needs_none = all(isinstance(attack, Square) for attack in attacks)
        return [
            LastResort(queries=a.queries) if isinstance(a, Square) and not needs_none else a
            for a in kept
        ]
    return [*kept, LastResort()]


@dataclass
class Sitting:
    subject: Subject
    source: Source
    job: Job
    tuner: Tuner
    workers: Workers
    picks_batch_size: bool
    classes: int
    survey: Survey | None = None

    def run(self, todo: list[int]) -> Iterator[list[Record]]:
        """Yields this worker's finished records, after every tick."""
        probed = self.subject.probed
        if not self.subject.has_gradient:
            self.job = replace(self.job, attacks=without_gradients(self.job.attacks))
        if self.job.eps > 0 and any(attack.needs_survey for attack in self.job.attacks):
            self.survey = self.surveyed()
            probed.charge(self.survey.forwards, self.survey.backwards)
        for finished in self.attack(todo):
            for record in finished:
                if record.id == 0:  # it pays for the checks, whichever sitting finishes it
                    record.charge(probed.forwards, probed.backwards)
                    record.notes |= probed.notes
            yield finished

    def surveyed(self) -> Survey:
        job = self.job
        while True:
            settings = self.classes, job.eps, job.seed, job.device, job.batch.rows
            try:
                return survey(self.subject.exact, self.source, *settings)
            except (RuntimeError, MemoryError) as error:
                job.batch.halve(error, min(job.batch.rows, IMAGES))

    def with_scores(self, exact: Viewed, ids: list[int], logits: Logits) -> Logits:
        """The clean pass again, through the view."""
        job, mine = self.job, self.workers.share(ids)

        def scores(images: Tensor) -> Tensor:
            return exact(images, images.new_zeros(len(images)))[:, self.classes :]

        shares = self.workers.gather(
            lambda: (mine, classify(scores, self.source, mine, job.device, job.batch).logits)
        )
        return {
            index: np.concatenate([logits[index], row])
            for share, rows in shares
            for index, row in zip(share, rows.numpy(), strict=True)
        }

    def attack(self, todo: list[int]) -> Iterator[list[Record]]:
        job, workers, labels = self.job, self.workers, self.source.labels.tolist()
        mine = workers.share(todo)
        shares = workers.gather(
            lambda: (mine, classify(self.subject.own, self.source, mine, job.device, job.batch))
        )
        logits: dict[int, np.typing.NDArray[np.float32]] = {}
        correct: dict[int, bool] = {}
        for share, clean in shares:
            logits.update(zip(share, clean.logits.numpy(), strict=True))
            correct.update(zip(share, clean.correct.tolist(), strict=True))
        first = shares[0][1]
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
        exact = Viewed(self.subject.exact, self.survey.view if self.survey else PLAIN)
        seen = self.with_scores(exact, ids, logits) if exact.view.is_squashed else logits
        models = self.tune(exact, ids, first.seconds)
        trial = self.tuner.forwards, self.tuner.backwards
        for finished in self.cascade(models, seen, workers.hand_out(ids, job.batch.rows)):
            for record in finished:
                record.extend(clean_record(record.id, labels[record.id], logits, True))
                record.forwards += exact.view.is_squashed
                record.charge(*trial)  # the first to finish pays for the tuning
                trial = 0, 0
            yield finished

    def tune(self, exact: Viewed, ids: list[int], forward_seconds: float) -> Models:
        passes = len(ids) * sum(a.usual_gradients for a in self.job.attacks) // self.workers.count
        seconds, rows = passes * FORWARDS_PER_GRADIENT * forward_seconds, ids[: self.job.batch.rows]
        images, labels = self.source.read(rows), self.source.labels[torch.tensor(rows)]
        models = self.tuner.models(exact, images, labels, self.job, passes, seconds)
        return models._replace(own=self.subject.own, survey=self.survey)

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

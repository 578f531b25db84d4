"""The two stages that run the model: the clean pass, and the attacks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from robfast.attacks.closest import Closest, Pilot
from robfast.attacks.fab import FAB, UntargetedFAB
from robfast.attacks.race import Race
from robfast.attacks.race.masking import LastResort
from robfast.attacks.run import Attack
from robfast.attacks.square import Square
from robfast.core.errors import InputError, TooFewClasses
from robfast.core.record import Record
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.sources import Source
from robfast.engine.job import Job, ModelRunner
from robfast.engine.loop import Engine
from robfast.engine.tracer import Trace
from robfast.model.batching import BatchSize
from robfast.model.behaviour import CheckedModel
from robfast.model.classify import CleanPass, classify, outputs
from robfast.model.independence import LEAK_BETWEEN_SIZES, dependence, differ
from robfast.model.survey import IMAGES, Survey, survey
from robfast.model.view import PLAIN, Viewed
from robfast.tuning.tuner import Tuner

FORWARDS_PER_GRADIENT = 2.5  # in time
PLACES = 8
PILOT_START = 1 / 32  # of the pixel range, as a root mean square


class Runtime(NamedTuple):
    """How a job is run, which is no part of what it is. An `Evaluator` keeps it between calls."""

    device: torch.device
    backend: str
    batch: BatchSize
    tuner: Tuner
    workers: Workers


def without_gradients(attacks: Sequence[Attack]) -> list[Attack]:
    """The race turns to Square by itself, and FAB cannot start without a slope."""
    kept = [attack for attack in attacks if not isinstance(attack, FAB | UntargetedFAB)]
    if any(isinstance(attack, Race | Closest) for attack in kept):
        return kept
    if any(isinstance(attack, Square) for attack in kept):
        needs_none = all(isinstance(attack, Square) for attack in attacks)
        return [
            LastResort(queries=a.queries) if isinstance(a, Square) and not needs_none else a
            for a in kept
        ]
    return [*kept, LastResort()]


class Search:
    """Every worker is given every record. Each is finished by one worker."""

    def __init__(self, job: Job, model: CheckedModel, source: Source, runtime: Runtime) -> None:
        if model.classes < (needed := max(attack.classes_needed for attack in job.attacks)):
            raise TooFewClasses(
                f"this attack's DLR loss needs {needed} classes and the model has {model.classes}; "
                "use another attack, such as the default"
            )
        needs_gradient = job.threat.eps > 0 and not all(isinstance(a, Square) for a in job.attacks)
        if model.gradient.is_fault and needs_gradient:
            raise InputError(
                f"the model's backward pass fails: {model.gradient.error}; mend that, or use the "
                "attack 'square', which needs no gradient and is weaker"
            )
        attacks = job.attacks if model.gradient.exists else without_gradients(job.attacks)
        # So that examples are within eps of the images as they were given, too.
        threat = job.threat.widened(
            -job.threat.of_every_pixel(source.rounding, source.shape.numel())
        )
        self.job = replace(job, threat=threat, attacks=tuple(attacks))
        self.model, self.source, self.runtime = model, source, runtime
        self.logits: dict[int, NDArray[np.float32]] = {}
        self.forward_seconds, self.overhead, self.trace = 0.0, model.passes, list[Trace]()

    def facts(self) -> dict[str, Any]:
        """Of the whole job, as they stand now."""
        return {
            "classes": self.model.classes,
            "random_model": self.model.is_random,
            "output": self.model.output,
            "has_slope": self.model.gradient.has_slope,
            "gradient_error": self.model.gradient.error,
            "device": str(self.runtime.device),
            "backend": self.runtime.backend,
            "batch_size": self.runtime.batch.rows,
            "tuning": str(self.runtime.tuner.tuning),
            "overhead": self.overhead,
        } | self.source.facts()

    def classified(self, model: Model, ids: list[int]) -> list[CleanPass]:
        """Each worker's share."""
        runtime, mine = self.runtime, self.runtime.workers.share(ids)
        return runtime.workers.gather(
            lambda: classify(model, self.source, mine, runtime.device, runtime.batch)
        )

    def clean_pass(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        by_id = {record.id: record for record in records}
        shares = self.classified(self.model.judge, list(by_id))
        for share in shares:
            rows = zip(share.ids, share.logits.numpy(), share.correct.tolist(), strict=True)
            for index, logits, is_correct in rows:
                self.logits[index], record, row = logits, by_id[index], logits.tolist()
                if not is_correct:
                    record.verdict, record.target = "wrong", row.index(max(row))
                record.margin = min(record.margin, row.pop(record.label) - max(row))
                record.forwards += 1
        self.check_places(shares[0])
        self.forward_seconds = shares[0].seconds
        self.runtime.batch.fit(
            self.source.shape.numel(), shares[0].layer_bytes, self.runtime.device
        )
        yield [record for record in by_id.values() if record.correct]
        yield [*self.runtime.workers.share([r for r in by_id.values() if not r.correct])]

    def check_places(self, share: CleanPass) -> None:
        """The checks saw batches of three at most. This image came last in a full one, and now
        goes to each of the first places."""
        device, batch = self.runtime.device, self.runtime.batch
        row = len(share.ids[: batch.rows]) - 1
        copies = outputs(
            self.model.judge, self.source.read([share.ids[row]] * PLACES), device, batch
        )
        self.overhead = self.overhead.plus(PLACES, 0)
        if not self.model.is_random and differ(copies, share.logits[[row]], LEAK_BETWEEN_SIZES):
            raise dependence(self.model.given, "its place in the batch, or the batch's size")

    def attack(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        waiting, batch, workers = list(records), self.runtime.batch, self.runtime.workers
        if self.job.threat.eps == 0:
            yield [*workers.share(waiting)]
            return
        runner = self.prepare(waiting)
        claimed = (waiting[i] for i in workers.hand_out(range(len(waiting)), batch.rows))
        engine = Engine(self.job, runner, self.source, self.logits, claimed)
        yield from engine
        self.trace += engine.tracer.parts if engine.tracer else []

    def typical_threat(self) -> Threat:
        """A curve has no one radius. A short search on the survey's images finds a usual one."""
        threat, (device, backend, batch, *_) = self.job.threat, self.runtime
        if not self.job.is_curve:
            return threat
        start = threat.with_typical_change(
            PILOT_START * threat.bounds.span, self.source.shape.numel()
        )
        pilot, ids = Pilot(min(start.eps / threat.eps, 1)), range(len(self.source))[:IMAGES]
        logits = outputs(self.model.judge, self.source.read(ids), device, batch).float()
        records = list(map(Record, ids, logits.argmax(1).tolist()))
        exact = Viewed(self.model.exact, PLAIN)
        runner = ModelRunner(self.model.judge, exact, exact, device, batch, backend)
        job = replace(self.job, attacks=(pilot,), trace=False)
        for done in Engine(job, runner, self.source, dict(enumerate(logits.numpy())), records):
            for record in done:
                self.overhead = self.overhead.plus(record.forwards + 1, record.backwards)
        return replace(threat, eps=threat.eps * median_low(pilot.radii or [pilot.start]))

    def surveyed(self, threat: Threat) -> Survey:
        batch = self.runtime.batch
        settings = self.model.classes, threat, self.job.seed, self.runtime.device
        while True:
            try:
                found = survey(self.model.exact, self.source, *settings, batch.rows)
            except (RuntimeError, MemoryError) as error:
                batch.halve(error, min(batch.rows, IMAGES))
            else:
                self.overhead = self.overhead.plus(found.forwards, found.backwards)
                return found

    def add_scores(self, exact: Viewed, records: list[Record]) -> None:
        """The clean pass again, through the view."""
        shares = self.classified(
            lambda images: exact(images, images.new_zeros(len(images)))[:, self.model.classes :],
            [record.id for record in records],
        )
        for share in shares:
            for index, scores in zip(share.ids, share.logits.numpy(), strict=True):
                self.logits[index] = np.concatenate([self.logits[index], scores])
        for record in records:
            record.forwards += 1

    def prepare(self, records: list[Record]) -> ModelRunner:
        """Surveys and tunes the model."""
        job, (device, backend, batch, tuner, workers) = self.job, self.runtime
        threat = self.typical_threat()
        found = (
            self.surveyed(threat) if any(attack.needs_survey for attack in job.attacks) else None
        )
        exact = Viewed(self.model.exact, found.view if found else PLAIN)
        if exact.view.is_squashed:
            self.add_scores(exact, records)
        passes = len(records) * sum(a.usual_gradients for a in job.attacks) // workers.count
        seconds = passes * FORWARDS_PER_GRADIENT * self.forward_seconds
        ids = [record.id for record in records[: batch.rows]]
        images, labels = self.source.read(ids), self.source.labels[ids]
        change = threat.typical_change(self.source.shape.numel())
        tuner.prepare(exact, images, labels, change, device, batch.rows, passes, seconds)
        self.overhead = self.overhead.plus(tuner.forwards, tuner.backwards)
        forms = self.model.judge, exact, tuner.copy or exact
        return ModelRunner(*forms, device, batch, backend, tuner.exact_below, found)

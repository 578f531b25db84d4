"""The two stages that run the model: the clean pass, and the attacks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from robfast.attacks import without_gradients
from robfast.attacks.rays import RayS
from robfast.attacks.run import Attack
from robfast.attacks.square import Square
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError, TooFewClasses
from robfast.core.record import Note, Record
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.engine.job import Job
from robfast.engine.loop import Engine
from robfast.engine.tracer import Trace
from robfast.model.runner import CleanPass, ModelRunner
from robfast.tuning.tuner import Tuner

FORWARDS_PER_GRADIENT = 2.5  # in time

# It adds to the records that it is given, and yields them as they are done.
Stage: TypeAlias = Callable[[Iterable[Record]], Iterable[list[Record]]]


def through(stages: Sequence[Stage], records: Iterable[Record]) -> Iterator[list[Record]]:
    """Each stage gets the survivors of the one before. Yields each record once, when it leaves."""
    *early, last = stages
    for stage in early:
        survivors = []
        for done in stage(records):
            survivors += [record for record in done if record.robust]
            yield [record for record in done if not record.robust]
        if not survivors:
            return
        records = sorted(survivors, key=attrgetter("id"))
    yield from last(records)


class Runtime(NamedTuple):
    """How a job is run, which is no part of what it is."""

    backend: str
    tuner: Tuner
    workers: Workers


def fitted(job: Job, model: ModelRunner) -> Job:
    """The job as this model and its data allow it. Refuses one that they do not."""
    classes = job.objective.classes_left(model.classes)
    needed = max(attack.classes_needed for attack in job.attacks)
    if classes is not None and classes < needed:
        cause = "the model has" if classes == model.classes else "the goal leaves"
        raise TooFewClasses(
            f"this attack's DLR loss needs {needed} classes and {cause} {classes}; "
            "use another attack, such as the default"
        )
    gradient = model.gradient_source.gradient
    needs_gradient = job.threat.allows_change and not all(
        isinstance(a, Square | RayS) for a in job.attacks
    )
    if gradient.is_fault and needs_gradient:
        raise InputError(
            f"the {'surrogate' if model.surrogate else 'model'}'s backward pass fails: "
            f"{gradient.error}; mend that, or use the attack 'square', which needs no gradient "
            "and is weaker"
        )
    attacks = job.attacks if gradient.exists else tuple(without_gradients(job.attacks))
    threat = job.threat.less_rounding(model.source.rounding, model.source.shape)
    stop_rule = job.stop_rule.for_model(model, job.draws)
    return replace(job, threat=threat, attacks=attacks, stop_rule=stop_rule)


class Stages:
    """Every worker is given every record. Each is finished by one worker."""

    def __init__(self, job: Job, model: ModelRunner, runtime: Runtime) -> None:
        self.job, self.model = fitted(job, model), model
        self.backend, self.tuner, self.workers = runtime
        self.scores: dict[int, NDArray[np.float32]] = {}  # of the clean images
        self.forward_seconds, self.trace = 0.0, list[Trace]()
        model.seed_draws(job.seed, self.workers.rank)

    def facts(self) -> dict[str, Any]:
        """Of the whole job, as they stand now."""
        return self.model.facts() | {
            "backend": self.backend,
            "tuning": str(self.tuner.tuning),
            "attack_names": [attack.name for attack in self.job.attacks],
        }

    def shares(self, ids: list[int], form: Model | None = None) -> list[CleanPass]:
        """Each worker's part of a pass over the clean images."""
        shares = self.workers.gather(lambda: self.model.clean_pass(self.workers.share(ids), form))
        for share in shares:
            self.scores |= dict(zip(share.ids, share.scores.numpy(), strict=True))
        return shares

    def clean_pass(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        """It goes over every sample first, so that bad output stops the job early."""
        by_id, model = {record.id: record for record in records}, self.model
        for share in (shares := self.shares(list(by_id))):
            rows = zip(share.ids, share.correct.tolist(), share.chosen.tolist(), strict=True)
            for index, is_correct, chosen in rows:
                self.job.stop_rule.judge_clean(record := by_id[index], is_correct, chosen)
                record.margin = min(record.margin, self.clean_margin(record))
                record.forwards += 1
        self.workers.lead(lambda: model.check_places(shares[0].witnesses))
        self.forward_seconds, length = shares[0].seconds, model.source.shape.numel()
        model.batch.fit(length, shares[0].layer_bytes, len(model.source), model.device)
        yield [record for record in by_id.values() if record.correct]
        yield [*self.workers.share([r for r in by_id.values() if not r.correct])]

    def clean_margin(self, record: Record) -> float:
        scores: list[float] = self.scores[record.id].tolist()
        scores = scores[: len(scores) // (1 + self.model.exact.smoothing.is_squashed)]
        return scores.pop(record.label) - max(scores)

    def attack(self, records: Iterable[Record]) -> Iterable[list[Record]]:
        job, waiting = self.job, list(records)
        searched = (
            self.searched(waiting) if job.threat.allows_change else [[*self.workers.share(waiting)]]
        )
        return job.stop_rule.finish(self.model, job.threat, searched)

    def searched(self, waiting: list[Record]) -> Iterator[list[Record]]:
        self.tune(waiting, self.calibrate(waiting))
        self.model.seed_draws(self.job.seed, self.workers.rank, "search")  # whatever tuning drew
        waiting = sorted(waiting, key=self.is_long, reverse=True)
        places = self.workers.hand_out(range(len(waiting)), self.model.batch.rows)
        scores = {record.id: self.scores[record.id] for record in waiting}
        engine = Engine(self.job, self.model, self.backend, scores, (waiting[i] for i in places))
        for records in engine:
            for record in records if self.model.visible_share < 1 else ():
                self.note_doubt(record)
            yield records
        self.trace += engine.tracer.parts if engine.tracer else []

    def is_long(self, record: Record) -> bool:
        """Such searches start first, so that they do not leave the last batches nearly empty."""
        return any(attack.dwells_on(self.job.seed, record.id) for attack in self.job.attacks)

    def note_doubt(self, record: Record) -> None:
        """A step gains in proportion to the cosine between its direction and the true slope."""
        clean = self.clean_margin(record)
        if record.robust and clean - record.margin >= clean * math.sqrt(self.model.visible_share):
            record.notes.add(Note.IN_DOUBT)

    def try_out(self, attack: Attack) -> None:
        """On the job's first images. No verdict is kept."""
        model = copy(self.model)
        outputs = model.outputs(model.first_images()).float()
        if model.objective.has_classes:  # against its own predictions, so that every image counts
            model.objective, scores = WRONG_CLASS, outputs.cpu()
            records = list(map(Record, count(), scores.argmax(1).tolist()))
        else:
            scores = model.clean_scores(outputs, range(len(outputs)))
            records = [Record(index, 0) for index in range(len(scores))]
        job = replace(self.job, attacks=(attack,), trace=False, objective=model.objective)
        for done in Engine(job, model, self.backend, dict(enumerate(scores.numpy())), records):
            for record in done:
                self.model.passes.add(record.forwards + 1, record.backwards)

    def calibrate(self, records: list[Record]) -> Threat:
        """Readies the model for the attacks. Returns the threat at an example's usual radius."""
        job, model, rule, shape = self.job, self.model, self.job.stop_rule, self.model.source.shape
        if is_needed := any(attack.needs_survey for attack in job.attacks):
            model.find_bridges(rule.first_threat(job.threat, shape), job.seed)
        if model.surrogate and not (model.surrogate.gradient.exists or model.bridges):
            raise InputError("the surrogate has no gradient either; give one that has")
        threat = rule.typical_threat(job.threat, shape, self.try_out)
        if is_needed:
            model.calibrate(threat, job.seed)
        if scores := rule.clean_scores(model, records):
            self.scores |= scores
        elif model.exact.smoothing.is_squashed:
            self.shares([record.id for record in records], model.unsquashed)
            for record in records:
                record.forwards += 1
        if is_needed:
            model.measure_masking(threat)
        return threat

    def tune(self, records: list[Record], threat: Threat) -> None:
        gradients = sum(attack.usual_gradients for attack in self.job.attacks)
        passes = len(records) * gradients // self.workers.count
        seconds = passes * FORWARDS_PER_GRADIENT * self.forward_seconds
        if self.model.access != "gradients":  # a copy's answers would be no queries of the model
            return
        steps = sum(attack.usual_steps for attack in self.job.attacks)
        self.tuner.speed_up(self.model, [r.id for r in records], threat, passes, seconds, steps)

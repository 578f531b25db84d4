"""The two stages that run the model: the clean pass, and the attacks."""

import math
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
from robfast.core.goal import UNTARGETED
from robfast.core.randomness import seed_generators
from robfast.core.record import Note, Record
from robfast.core.threat import Threat
from robfast.core.verdict import Model, Verdict
from robfast.core.workers import Workers
from robfast.data.sources import Source
from robfast.engine.aim import first_row
from robfast.engine.job import Job, ModelRunner
from robfast.engine.loop import Engine
from robfast.engine.tracer import Trace
from robfast.model.batching import BatchSize
from robfast.model.behaviour import CheckedModel
from robfast.model.classify import CleanPass, classify, outputs
from robfast.model.independence import LEAK_BETWEEN_SIZES, dependence, differ
from robfast.model.surrogate import Guided, combined
from robfast.model.survey import IMAGES, Survey
from robfast.model.view import PLAIN, SearchModel, View, Viewed
from robfast.pipeline.draws import Draws
from robfast.pipeline.measuring import Measuring
from robfast.results.expected import FIRST_DRAWS
from robfast.tuning.fused_copy import FusedCopy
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

    def __init__(
        self,
        job: Job,
        model: CheckedModel,
        source: Source,
        runtime: Runtime,
        surrogate: CheckedModel | None = None,
    ) -> None:
        classes = job.goal.classes(model.classes)
        if classes < (needed := max(attack.classes_needed for attack in job.attacks)):
            cause = "the model has" if classes == model.classes else "the goal leaves"
            raise TooFewClasses(
                f"this attack's DLR loss needs {needed} classes and {cause} {classes}; "
                "use another attack, such as the default"
            )
        needs_gradient = job.threat.eps > 0 and not all(isinstance(a, Square) for a in job.attacks)
        if surrogate and surrogate.classes != model.classes:
            raise InputError(
                f"the surrogate has {surrogate.classes} classes and the model {model.classes}; "
                "it must give the same classes, in the same order"
            )
        gradient, whose = (
            (surrogate.gradient, "surrogate") if surrogate else (model.gradient, "model")
        )
        if gradient.is_fault and needs_gradient:
            raise InputError(
                f"the {whose}'s backward pass fails: {gradient.error}; mend that, or use the "
                "attack 'square', which needs no gradient and is weaker"
            )
        attacks = job.attacks if gradient.exists else without_gradients(job.attacks)
        threat = job.threat.less_rounding(source.rounding, source.shape.numel())
        self.job = replace(job, threat=threat, attacks=tuple(attacks))
        self.model, self.source, self.runtime = model, source, runtime
        self.logits: dict[int, NDArray[np.float32]] = {}
        self.forward_seconds, self.overhead, self.trace = 0.0, model.passes, list[Trace]()
        where = source, job.seed, runtime.device, runtime.batch
        self.own = Measuring(model, *where)
        self.guide = Measuring(surrogate, *where) if surrogate else self.own  # gives the gradients
        self.visible_share = 1.0
        self.draws: Draws | None = None
        if model.is_random and not job.is_curve:
            self.draws = Draws(source, runtime.device, runtime.batch, job.goal)
        if model.is_random or (surrogate and surrogate.is_random):
            seed_generators(runtime.device, job.seed, runtime.workers.rank)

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
            "attack_names": [attack.name for attack in self.job.attacks],
            "tf32": any(self.runtime.tuner.tf32),
            "bridges": list(dict.fromkeys(map(str, self.guide.bridges))),
            "visible_share": self.visible_share,
            "overhead": self.overhead.plus(*self.own.passes),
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
            if not share.ids:
                continue
            whose = self.source.labels[share.ids], torch.tensor(share.ids, device="cpu")
            verdicts, seen = self.job.goal.judged(share.logits, *whose)
            correct = (verdicts <= Verdict.TIED).tolist()
            rows = zip(share.ids, share.logits.numpy(), seen.detach().numpy(), correct, strict=True)
            for index, logits, seen_row, is_correct in rows:
                self.logits[index], record, row = logits, by_id[index], seen_row.tolist()
                if not (self.draws or self.job.perturbs):
                    record.verdict = record.verdict if is_correct else "wrong"
                    # Under a goal, the model may choose another class and still count as right.
                    if (chosen := int(logits.argmax())) != record.label or not is_correct:
                        record.target = chosen
                record.margin = min(record.margin, row.pop(record.label) - max(row))
                record.forwards += 1
        if not self.job.perturbs:
            self.check_places(shares[0])
        self.forward_seconds = shares[0].seconds
        sizes = self.source.shape.numel(), shares[0].layer_bytes, len(self.source)
        self.runtime.batch.fit(*sizes, self.runtime.device)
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
        waiting, workers = list(records), self.runtime.workers
        if self.job.threat.eps == 0:
            finished: Iterator[list[Record]] = iter([[*workers.share(waiting)]])
        else:
            finished = self.searched(waiting)
        if self.draws:
            finished = self.draws.assessed(self.model.judge, self.job.threat, finished)
        yield from finished

    def searched(self, waiting: list[Record]) -> Iterator[list[Record]]:
        runner, (_, _, batch, _, workers) = self.prepare(waiting), self.runtime
        waiting = sorted(waiting, key=self.is_long, reverse=True)
        claimed = (waiting[i] for i in workers.hand_out(range(len(waiting)), batch.rows))
        engine = Engine(self.job, runner, self.source, self.logits, claimed)
        for records in engine:
            for record in records if self.visible_share < 1 else ():
                self.note_doubt(record)
            yield records
        self.trace += engine.tracer.parts if engine.tracer else []

    def is_long(self, record: Record) -> bool:
        """Such searches start first, so that they do not leave the last batches nearly empty."""
        return any(attack.dwells_on(self.job.seed, record.id) for attack in self.job.attacks)

    def note_doubt(self, record: Record) -> None:
        """A step gains in proportion to the cosine between its direction and the true slope."""
        logits = self.logits[record.id][: (classes := self.model.classes)].tolist()
        logits = first_row(self.job.goal, logits, classes, record.label, record.id)
        clean = logits.pop(record.label) - max(logits)
        if record.robust and clean - record.margin >= clean * math.sqrt(self.visible_share):
            record.notes.add(Note.IN_DOUBT)

    def first_change(self) -> float:
        """Of a pixel in an example, as far as is known before any search."""
        threat = self.job.threat
        usual = threat.typical_change(self.source.shape.numel())
        return min(usual, PILOT_START * threat.bounds.span) if self.job.is_curve else usual

    def form(self, own: View, guide: View, factor: float = 1) -> SearchModel:
        viewed = Viewed(self.own.exact, own)
        if self.guide is self.own:
            return viewed
        return Guided(viewed, Viewed(self.guide.exact, guide), self.model.classes, factor)

    def typical_threat(self) -> Threat:
        """A curve has no one radius. A short search on the survey's images finds a usual one."""
        threat, (device, backend, batch, *_) = self.job.threat, self.runtime
        if not self.job.is_curve:
            return threat
        start = threat.with_typical_change(self.first_change(), self.source.shape.numel())
        pilot, ids = Pilot(min(start.eps / threat.eps, 1)), range(len(self.source))[:IMAGES]
        logits = outputs(self.model.judge, self.source.read(ids), device, batch).float()
        records = list(map(Record, ids, logits.argmax(1).tolist()))
        exact = self.form(PLAIN, PLAIN)
        runner = ModelRunner(self.model.judge, exact, exact, device, batch, backend)
        job = replace(self.job, attacks=(pilot,), trace=False, goal=UNTARGETED)
        for done in Engine(job, runner, self.source, dict(enumerate(logits.numpy())), records):
            for record in done:
                self.overhead = self.overhead.plus(record.forwards + 1, record.backwards)
        return replace(threat, eps=threat.eps * median_low(pilot.radii or [pilot.start]))

    def surveyed(self, threat: Threat) -> tuple[Survey, SearchModel]:
        own = self.own.survey(threat)
        if self.guide is self.own:
            return own, self.form(own.view, own.view)
        both, factor = combined(own, guide := self.guide.survey(threat))
        return both, self.form(own.view, guide.view, factor)

    def add_scores(self, viewed: Model, records: list[Record]) -> None:
        """The clean pass again, through the view."""
        shares = self.classified(
            lambda images: viewed(images)[:, self.model.classes :],
            [record.id for record in records],
        )
        for share in shares:
            for index, scores in zip(share.ids, share.logits.numpy(), strict=True):
                self.logits[index] = np.concatenate([self.logits[index], scores])
        for record in records:
            record.forwards += 1

    def prepare(self, records: list[Record]) -> ModelRunner:
        """Bridges, surveys and tunes the model."""
        job, (device, backend, batch, tuner, _), guide = self.job, self.runtime, self.guide
        if needs_survey := any(attack.needs_survey for attack in job.attacks):
            guide.bridge(self.first_change())
        if guide is not self.own and not (guide.model.gradient.exists or guide.bridges):
            raise InputError("the surrogate has no gradient either; give one that has")
        threat, classes, noise = self.typical_threat(), self.model.classes, None
        found, exact = self.surveyed(threat) if needs_survey else (None, self.form(PLAIN, PLAIN))

        def viewed(images: torch.Tensor) -> torch.Tensor:
            return exact(images, images.new_zeros(len(images)))

        if self.draws:
            noise = dict[int, float]()
            for record, row, spread in self.draws.clean_outputs(viewed, classes, records):
                self.logits[record.id], noise[record.id] = row.numpy(), spread
                record.forwards += FIRST_DRAWS
        elif found and found.view.is_squashed:
            self.add_scores(viewed, records)
        is_own = guide is self.own and not guide.bridges
        if (
            is_own
            and needs_survey
            and self.model.gradient.has_slope
            and not (self.model.is_random or job.perturbs)
        ):
            self.visible_share = self.own.visible_share(lambda x: viewed(x)[:, -classes:])
        search = exact
        if isinstance(exact, Viewed) and is_own and not self.model.is_random:
            search = self.tuned(exact, records, threat)
        else:  # a copy would round otherwise at a step, or draw other numbers
            tuner.stand_down()
        is_obstructed = not is_own or self.visible_share < 1
        forms = self.model.judge, exact, search, device, batch, backend
        fused = search.network if isinstance(search, FusedCopy) else None
        return ModelRunner(
            *forms, tuner.exact_below, found, is_obstructed, noise, fused, tuner.tf32
        )

    def tuned(self, exact: Viewed, records: list[Record], threat: Threat) -> SearchModel:
        device, _, batch, tuner, workers = self.runtime
        passes = len(records) * sum(a.usual_gradients for a in self.job.attacks) // workers.count
        seconds = passes * FORWARDS_PER_GRADIENT * self.forward_seconds
        ids = [record.id for record in records[: batch.rows]]
        images, labels = self.source.read(ids), self.source.labels[ids]
        change = threat.typical_change(self.source.shape.numel())
        tuner.prepare(exact, images, labels, change, device, batch, passes, seconds)
        self.overhead = self.overhead.plus(tuner.forwards, tuner.backwards)
        return tuner.copy or exact

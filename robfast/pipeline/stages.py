"""The stages that run the model: the clean pass, the attacks, and any full audit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from robfast.attacks import without_gradients
from robfast.attacks.race.search import FullAudit, Race
from robfast.attacks.run import Attack
from robfast.core.classification import WRONG_CLASS, Margin
from robfast.core.errors import GradientUnavailable, InputError, TooFewClasses
from robfast.core.record import Note, Record
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.engine.job import Job
from robfast.engine.loop import Engine
from robfast.engine.tracer import Trace
from robfast.engine.transfer import Surrogate
from robfast.model.judge import CleanPass, Judge
from robfast.pipeline.progress import PassMeter
from robfast.pipeline.proxies import attack_proxies, fresh, merge
from robfast.pipeline.transfer import readied, transfer
from robfast.results.findings import due_for_audit
from robfast.search.proxies.searching import ProxySearch, proxy_searches
from robfast.search.readying import bridged, calibrated, with_masking_measured
from robfast.search.search_model import SearchModel
from robfast.tuning.tuner import Tuner

FORWARDS_PER_GRADIENT = 2.5  # in time
PROXY_GROUPS = 8

# It adds to the records that it is given, and yields them as they are done.
Stage: TypeAlias = Callable[[Iterable[Record]], Iterable[list[Record]]]


def through(stages: Sequence[Stage], records: Iterable[Record]) -> Iterator[list[Record]]:
    """Each stage gets the survivors of the one before. Yields each record once, when it leaves."""
    for stage in stages[:-1]:
        survivors = []
        for done in stage(records):
            survivors += [record for record in done if record.robust]
            yield [record for record in done if not record.robust]
        if not survivors:
            return
        records = sorted(survivors, key=attrgetter("id"))
    yield from stages[-1](records)


class Runtime(NamedTuple):
    """How a job is run, which is no part of what it is."""

    backend: str
    tuner: Tuner
    workers: Workers


def fitted(job: Job, judge: Judge) -> Job:
    """The job as this model and its data allow it. Refuses one that they do not."""
    classes = job.objective.classes_left(judge.classes)
    needed = max(attack.classes_needed for attack in job.attacks)
    if classes is not None and classes < needed:
        cause = "the model has" if classes == judge.classes else "the goal leaves"
        raise TooFewClasses(
            f"this attack's DLR loss needs {needed} classes and {cause} {classes}",
            in_python="use another attack, such as the default",
        )
    if job.budget.is_given and not judge.is_random:
        raise InputError(
            "passes and draws are for random models, and this one is not random: it must verify "
            "each success, however many passes that takes; leave them out, and to spend less, "
            "choose the effort 'fast'"
        )
    gradient = (judge.surrogate or judge).gradient
    if gradient.is_fault and job.needs_gradient:
        raise GradientUnavailable(
            f"the {'surrogate' if judge.surrogate else 'model'}'s backward pass fails: "
            f"{gradient.error}",
            "mend that",
            in_python="use the attack 'square', which needs no gradient and is weaker",
            on_command_line="use --attack square, which needs no gradient and is weaker",
        )
    has_gradient = gradient.exists or judge.transfers_from
    return replace(
        job,
        threat=job.threat.less_rounding(judge.source.rounding, judge.source.shape),
        attacks=job.attacks if has_gradient else tuple(without_gradients(job.attacks)),
        budget=job.budget.shared_by(len(judge.source)),
        stop_rule=job.stop_rule.for_model(judge, job.draws, job.budget.final_draws),
    )


class Stages:
    """Every worker is given every record. Each is finished by one worker."""

    def __init__(self, job: Job, judge: Judge, runtime: Runtime) -> None:
        self.job = fitted(job, judge)
        self.judge = judge
        self.backend = runtime.backend
        self.tuner = runtime.tuner
        self.workers = runtime.workers
        self.search = SearchModel.plain(judge)  # the latest
        self.proxies: list[ProxySearch] = []
        self.surrogates: list[Surrogate] = []  # of a transfer attack
        self.scores: dict[int, NDArray[np.float32]] = {}  # of the clean images
        self.forward_seconds = 0.0  # per image
        self.trace: list[Trace] = []
        self.meter = PassMeter()
        judge.seed_draws(job.seed, self.workers.rank)

    def facts(self) -> dict[str, Any]:
        """Of the whole job, as they stand now."""
        judge = self.judge
        labels = judge.source.annotations
        searches = [surrogate.model for surrogate in self.surrogates] or [self.search]
        smoothed = [search.exact.surrogate or search.exact for search in searches]
        bridges = [str(site) for search in searches for site in search.bridges]
        return judge.source.facts() | {
            "classes": judge.classes if judge.objective.has_classes else None,
            "class_names": judge.source.class_names,
            "random_model": judge.is_random,
            "own_labels": labels is not None and not labels.numel(),
            "output": judge.probe.choice,
            "has_slope": judge.gradient.has_slope,
            "gradient_error": judge.gradient.error,
            "device": str(judge.device),
            "batch_size": judge.batch.rows,
            "access": judge.access,
            "overhead": tuple(judge.passes),
            "tf32": any(self.search.tf32),
            "bridges": list(dict.fromkeys(bridges)),
            "proxies": [search.proxy.description for search in self.proxies],
            "visible_share": min(search.visible_share for search in searches),
            "soft_slopes": any(form.smoothing.scales for form in smoothed),
            "backend": self.backend,
            "tuning": str(self.tuner.tuning),
            "attack_names": [attack.name for attack in self.job.attacks],
        }

    def score_clean_images(self, ids: list[int], form: Model | None = None) -> list[CleanPass]:
        """Returns each worker's part of the pass."""
        shares = self.workers.gather(lambda: self.judge.clean_pass(self.workers.share(ids), form))
        for share in shares:
            self.scores.update(zip(share.ids, share.scores.numpy(), strict=True))
        return shares

    def clean_pass(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        """It goes over every sample first, so that bad output stops the job early."""
        judge = self.judge
        by_id = {record.id: record for record in records}
        shares = self.score_clean_images(list(by_id))
        for share in shares:
            rows = zip(share.ids, share.correct.tolist(), share.chosen.tolist(), strict=True)
            for index, is_correct, chosen in rows:
                record = by_id[index]
                self.job.stop_rule.judge_clean(record, is_correct, chosen)
                record.margin = min(record.margin, self.clean_margin(record))
                record.forwards += 1
        first = shares[0]
        self.workers.lead(lambda: judge.check_places(first.witnesses))
        self.forward_seconds = first.seconds
        length = judge.source.shape.numel()
        judge.batch.fit(length, first.layer_bytes, len(judge.source), judge.device)
        # Every worker needs all the survivors, and each of the others is stored by one worker.
        yield [record for record in by_id.values() if record.correct]
        yield list(self.workers.share([record for record in by_id.values() if not record.correct]))

    def clean_margin(self, record: Record) -> float:
        scores: list[float] = self.scores[record.id].tolist()
        scores = scores[: self.search.own_columns(len(scores))]
        return scores.pop(record.label) - max(scores)

    def attack(self, records: Iterable[Record]) -> Iterable[list[Record]]:
        waiting = list(records)
        self.meter.begin(waiting, self.usual_passes())
        searched: Iterable[list[Record]]
        if not self.job.threat.allows_change:
            searched = [list(self.workers.share(waiting))]
        elif self.judge.transfers_from:
            searched = self.transferred(waiting)
        else:
            searched = self.searched(waiting)
        return self.job.stop_rule.finish(self.judge, self.job.threat, searched)

    def transferred(self, waiting: list[Record]) -> Iterator[list[Record]]:
        job = self.job
        judge = self.judge
        for other in judge.transfers_from:
            self.surrogates.append(readied(other, job.threat, job.seed, self.backend))
            judge.passes.add(0, other.passes.backwards)
        judge.seed_draws(job.seed, self.workers.rank, "search")
        for records in transfer(
            job, judge, self.surrogates, self.backend, self.handed_out(waiting)
        ):
            self.check_margins(records)
            yield records

    def usual_passes(self) -> float:
        """Of a random model's sample, as far as is known before its search."""
        job = self.job
        search = sum(attack.usual_random_passes(self.search.draws_repeat) for attack in job.attacks)
        return job.budget.usual_passes(job.draws * search)

    def searched(self, waiting: list[Record]) -> Iterator[list[Record]]:
        typical_threat = self.ready_search(waiting)
        self.meter.usual_passes = self.usual_passes()
        self.tune(waiting, typical_threat)
        self.judge.seed_draws(self.job.seed, self.workers.rank, "search")  # whatever tuning drew
        handed_out = self.handed_out(sorted(waiting, key=self.is_long, reverse=True))
        if not self.proxies:
            yield from self.run_engine(self.job, handed_out, waiting)
            return
        # In groups, since no survivor is stored until every search has had it.
        group_size = max(len(waiting) // (PROXY_GROUPS * self.workers.count), self.judge.batch.rows)
        while True:
            group = list(islice(handed_out, group_size))
            if not group:
                return
            yield from self.searched_with_proxies(group)

    def searched_with_proxies(self, records: list[Record]) -> Iterator[list[Record]]:
        yield from attack_proxies(self.job, self.proxies, self.backend, records)
        stop_rule = self.job.stop_rule
        left = {record.id: record for record in records if not stop_rule.is_settled(record)}
        searching = [fresh(record) for record in left.values()]
        for finished in self.run_engine(self.job, searching, searching) if searching else ():
            for searched in finished:
                record = left[searched.id]
                merge(record, searched, stop_rule)
                record.had_slope = searched.had_slope
                record.notes = searched.notes
            yield [left[searched.id] for searched in finished]

    def handed_out(self, records: list[Record]) -> Iterator[Record]:
        places = self.workers.hand_out(range(len(records)), self.judge.batch.rows)
        return (records[place] for place in places)

    def run_engine(
        self, job: Job, claimed: Iterable[Record], among: list[Record]
    ) -> Iterator[list[Record]]:
        """On the records that this worker claims."""
        scores = {record.id: self.scores[record.id] for record in among}
        engine = Engine(job, self.search, self.backend, scores, claimed)
        self.meter.engine = engine
        for records in engine:
            self.check_margins(records)
            yield records
        self.meter.engine = None
        if engine.tracer:
            self.trace += engine.tracer.parts

    def full_audit(self, finished: Iterable[Record]) -> Iterator[list[Record]]:
        """If the race's audit broke a sample, the survivors like it get that search too. Yields
        records that replace theirs."""
        races = [attack for attack in self.job.attacks if isinstance(attack, Race)]
        due = sorted(due_for_audit(finished), key=attrgetter("id"))
        if not (due and races and races[-1].budget.escalates):
            return
        waiting = [replace(record, notes=set(record.notes)) for record in due]
        if self.search.calibration is None:  # an earlier invocation ran the race
            self.tune(waiting, self.ready_search([]))
        form = self.search.unsquashed if self.search.is_squashed else None
        self.score_clean_images([record.id for record in waiting], form)
        for record in waiting:
            record.forwards += 1
        job = replace(self.job, attacks=(FullAudit(effort=races[-1].effort),), trace=False)
        yield from self.run_engine(job, self.handed_out(waiting), waiting)

    def check_margins(self, records: list[Record]) -> None:
        """A margin of the caller's may be NaN just where the attack succeeds, as a root is."""
        if not (isinstance(self.job.objective, Margin) and self.judge.gives_verdicts):
            return
        for record in records:
            if record.robust and Note.NONFINITE_OUTPUT in record.notes:
                raise InputError(
                    f"your margin was NaN or infinite near image {record.id}, which therefore has "
                    "no verdict; make it, and the model's outputs, finite for every input"
                )

    def is_long(self, record: Record) -> bool:
        """Such searches start first, so that they do not leave the last batches nearly empty."""
        return any(attack.dwells_on(self.job.seed, record.id) for attack in self.job.attacks)

    def try_out(self, attack: Attack) -> None:
        """On the job's first images. No verdict is kept."""
        judge = self.judge
        outputs = judge.outputs(judge.first_images()).float()
        if judge.objective.has_classes:  # against its own predictions, so that every image counts
            judge = replace(judge, objective=WRONG_CLASS)
            scores = outputs.cpu()
            labels = scores.argmax(1).tolist()
        else:
            scores = judge.clean_scores(outputs, range(len(outputs)))
            labels = [0] * len(scores)
        records = [Record(index, label) for index, label in enumerate(labels)]
        job = replace(self.job, attacks=(attack,), trace=False, objective=judge.objective)
        search = replace(self.search, judge=judge)
        for done in Engine(job, search, self.backend, dict(enumerate(scores.numpy())), records):
            for record in done:
                judge.passes.add(record.forwards + 1, record.backwards)

    def ready_search(self, records: list[Record]) -> Threat:
        """BPDA and calibration. Returns the threat at an example's usual radius."""
        job = self.job
        shape = self.judge.source.shape
        needs_calibration = any(attack.needs_survey for attack in job.attacks)
        if needs_calibration:
            first_threat = job.stop_rule.first_threat(job.threat, shape)
            self.search = bridged(self.search, first_threat, job.seed)
        surrogate = self.judge.surrogate
        if surrogate and not (surrogate.gradient.exists or self.search.bridges):
            raise InputError("the surrogate has no gradient either; give one that has")
        threat = job.stop_rule.typical_threat(job.threat, shape, self.try_out)
        if needs_calibration:
            self.search = calibrated(self.search, threat, job.seed)

        self.search, scores = job.stop_rule.search_start(self.search, records)
        self.scores |= scores
        if self.search.is_squashed and records and not scores:
            self.score_clean_images([record.id for record in records], self.search.unsquashed)
            for record in records:
                record.forwards += 1
        if job.needs_gradient:
            self.search = with_masking_measured(self.search, threat)
        if any(attack.for_proxy() for attack in job.attacks) and self.judge.gives_verdicts:
            self.proxies = list(proxy_searches(self.search, threat, job.seed))
            has_parts = any(not search.proxy.is_fitted for search in self.proxies)
            self.search = replace(self.search, follows_proxies=has_parts)
        return threat

    def tune(self, records: list[Record], threat: Threat) -> None:
        if self.judge.access != "gradients":  # a copy's answers would be no queries of the model
            return
        if self.judge.differentiable.chain:  # a captured copy would have no checkpoints
            return
        gradients = sum(attack.usual_gradients for attack in self.job.attacks)
        passes = len(records) * gradients // self.workers.count
        self.search = self.tuner.tuned(
            self.search,
            ids=[record.id for record in records],
            threat=threat,
            passes=passes,
            seconds=passes * FORWARDS_PER_GRADIENT * self.forward_seconds,
            steps=sum(attack.usual_steps for attack in self.job.attacks),
        )

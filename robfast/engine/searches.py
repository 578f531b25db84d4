"""The samples under way. Each has a slot in the pool, and an attack that chooses its next runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, tee
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from robfast._core import Outcome, Scheduler
from robfast.attacks.run import Attack, Plan, Run, Sample, Search
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError
from robfast.core.losses import Loss
from robfast.core.record import Note, Record
from robfast.core.tasks import Task
from robfast.core.verdict import with_infinite_masks
from robfast.engine.job import Job
from robfast.engine.pool import Pool
from robfast.model.passes import on_columns
from robfast.search.search_model import SearchModel

CACHED_LABELS = 128
CACHED_PLANS = 128
CleanScores: TypeAlias = Mapping[int, NDArray[np.float32]]  # by id; see `Judge.clean_scores`


def picture_size(shape: torch.Size) -> tuple[int, int]:
    """Height and width. A sample of one axis is a single row."""
    return (shape[-2] if len(shape) > 1 else 1), shape[-1]


@dataclass(slots=True)
class ActiveSample:
    sample: Sample
    record: Record
    search: Search = field(init=False)
    attack: str = ""
    runs: Sequence[Run] = ()  # under way
    lowest: float = math.inf  # the stop rule's rank of the point in the record

    def in_turn(self, attacks: Sequence[Attack]) -> Search:
        """As one search, so that batches stay full from one attack to the next."""
        for attack in attacks:
            self.attack = attack.name
            yield from attack.search(self.sample)


class Searches:
    def __init__(
        self,
        job: Job,
        model: SearchModel,
        pool: Pool,
        scheduler: Scheduler,
        clean: CleanScores,
        records: Iterable[Record],
    ) -> None:
        self.job = job
        self.model = model
        self.pool = pool
        self.scheduler = scheduler
        self.clean = clean
        self.columns = model.own_columns(len(next(iter(clean.values()))))
        self.spreads = model.calibration and lru_cache(CACHED_LABELS)(model.calibration.spreads)
        self.shape = model.judge.source.shape
        self.largest_radius = job.threat.largest(self.shape) / job.threat.eps

        records, records_ahead = tee(records)
        images = model.judge.source.stream(record.id for record in records_ahead)
        self.waiting = zip(images, records, strict=True)
        self.free_slots = list(range(pool.size.sample_slots))
        self.ids = np.zeros(pool.size.sample_slots, np.int64)  # of each slot's sample
        self.active: dict[int, ActiveSample] = {}
        self.finished: list[Record] = []
        self.corners: dict[tuple[int, int], NDArray[np.int8]] = {}  # by sample slot and shelf

        self.plans: dict[Plan, tuple[Any, int]] = {}  # compiled, with their losses' numbers
        self.losses: list[Loss] = []
        self.loss_numbers: dict[tuple[Loss, bool], int] = {}

    def take_finished(self) -> list[Record]:
        finished = self.finished
        self.finished = []
        return finished

    def admit(self) -> None:
        """As many waiting samples as there is room for."""
        while True:
            room = min(self.scheduler.spare_slots(), len(self.free_slots))
            samples = list(islice(self.waiting, room))
            if not samples:
                return
            slots = [self.free_slots.pop() for _ in samples]
            self.pool.load(slots, torch.stack([image for (_, image), _ in samples]))
            self.ids[slots] = [record.id for _, record in samples]
            for slot, (_, record) in zip(slots, samples, strict=True):
                active = ActiveSample(self.sample(record), record)
                active.search = active.in_turn(self.job.attacks)
                self.active[slot] = active
                self.scheduler.admit(slot, record.id, record.label)
                self.next_runs(slot, None)

    def shelve_corners(self) -> None:
        """All at once, before their runs start."""
        if self.corners:
            places = np.array(list(self.corners))
            self.pool.shelve_corners(places, np.stack(list(self.corners.values())))
            self.corners = {}

    def sample(self, record: Record) -> Sample:
        job = self.job
        model = self.model
        # If the model ends in a squash, its scores are followed by those from before that.
        clean_scores = self.clean[record.id].tolist()
        scores = clean_scores[-self.columns :]
        spreads = self.spreads(record.label) if self.spreads else [1.0] * self.columns
        if job.objective.has_classes:
            scores = with_infinite_masks(scores, spreads)
        return Sample(
            id=record.id,
            label=record.label,
            logits=clean_scores[: self.columns],
            seed=job.seed,
            notes=record.notes,
            scores=scores,
            spreads=spreads,
            has_kinks=model.has_soft_slopes or job.objective.takes_widths,
            norm=job.threat.norm,
            typical_radius=model.calibrated_radius(job.threat),
            has_goal=job.objective is not WRONG_CLASS,
            is_obstructed=not model.has_own_gradient or model.visible_share < 1,
            has_verdict=not isinstance(job.objective, Task) or job.objective.limit is not None,
            had_proxies=model.follows_proxies,
            is_graded=job.objective.is_graded,
            has_counted_scores=job.objective.takes_widths,
            doubt=model.exact_below,
            eps=job.threat.eps,
            largest_radius=self.largest_radius,
            length=self.shape.numel(),
            size=picture_size(self.shape),
            noise=model.noise.get(record.id),
            has_few_outcomes=record.id in model.with_few_outcomes,
            passes=job.budget.search_passes,
        )

    def next_runs(self, slot: int, outcomes: list[Outcome] | None) -> None:
        """Sends the sample's attack the outcomes of its runs, if it has had any, and schedules
        the runs that it yields."""
        active = self.active[slot]
        if outcomes:
            self.note_outcomes(slot, outcomes)
        try:
            runs = next(active.search) if outcomes is None else active.search.send(outcomes)
        except StopIteration:
            self.release(slot)
            return
        if isinstance(runs, Run):
            raise InputError(f"the attack {active.attack} must `yield` a list of runs")
        active.runs = runs
        for run in runs:
            if run.corner is not None:
                self.corners[slot, run.origin] = run.corner
        if self.job.radius_shares is not None:
            share = self.job.radius_shares[active.record.id].item()
            runs = [run._replace(radius=run.radius * share) for run in runs]
        is_quiet = not self.job.stop_rule.verifies(active.sample)
        try:
            self.scheduler.begin(slot, [self.fields(run, is_quiet) for run in runs])
        except ValueError as error:
            raise InputError(f"in the attack {active.attack}, {error}") from None

    def note_outcomes(self, slot: int, outcomes: list[Outcome]) -> None:
        active = self.active[slot]
        record = active.record
        if not record.broken:
            for run, outcome in zip(active.runs, outcomes, strict=True):
                if outcome.has_promise:
                    record.had_slope = record.had_slope or outcome.promised > 0
                if run.radius <= 1:
                    record.margin = min(record.margin, outcome.margin)
        if self.job.stop_rule.keeps_worst_point:
            self.keep_worst_point(slot, outcomes)
            if self.job.stop_rule.is_done(active.sample, active.lowest):
                active.search.close()

    def keep_worst_point(self, slot: int, outcomes: list[Outcome]) -> None:
        """Of those that the runs have left on their shelves. A quiet run's may be outside ε."""
        active = self.active[slot]
        for run, outcome in zip(active.runs, outcomes, strict=True):
            if run.plan.quiet or not outcome.logits or outcome.loss < run.beat:
                continue
            rank = self.job.stop_rule.rank(active.sample, outcome)
            if rank < active.lowest:
                active.lowest = rank
                active.record.attack = active.attack
                active.record.adversarial = self.pool.copy(slot, run.shelf)

    def fields(self, run: Run, is_quiet: bool) -> Any:
        """As the scheduler takes a run: its compiled plan, its loss's number, and the rest."""
        plan = run.plan.quietly if is_quiet else run.plan
        plan_and_loss = self.plans.get(plan)
        if plan_and_loss is None:
            plan_and_loss = plan.compiled, self.loss_number(plan)
            if len(self.plans) < CACHED_PLANS:
                self.plans[plan] = plan_and_loss
        return plan_and_loss + run[1:]

    def loss_number(self, plan: Plan) -> int:
        if plan.is_soft and self.model.calibration is None:
            raise ValueError("a plan has soft steps, so set the attack's `needs_survey`")
        loss = self.job.objective.loss(plan.loss)
        key = loss, plan.unsquashed and self.model.is_squashed
        if key not in self.loss_numbers:
            if self.model.is_squashed:
                columns = slice(self.columns, None) if plan.unsquashed else slice(self.columns)
                loss = on_columns(columns, loss)
            self.loss_numbers[key] = len(self.losses)
            self.losses.append(loss)
        return self.loss_numbers[key]

    def release(self, slot: int) -> None:
        active = self.active.pop(slot)
        active.search.close()
        record = active.record
        forwards, backwards, had_nonfinite_output = self.scheduler.counts(slot)
        record.forwards += self.model.draws * forwards
        record.backwards += self.model.draws * backwards
        if self.job.stop_rule.keeps_worst_point and record.adversarial is None:
            record.adversarial = self.pool.copy(slot, None)
        if had_nonfinite_output:
            record.notes.add(Note.NONFINITE_OUTPUT)
        self.finished.append(record)
        self.free_slots.append(slot)

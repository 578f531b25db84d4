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
from robfast.engine.job import Job
from robfast.engine.pool import Pool
from robfast.model.passes import on_columns
from robfast.model.runner import ModelRunner

CACHED_LABELS = CACHED_PLANS = 128
CleanScores: TypeAlias = Mapping[int, NDArray[np.float32]]  # by id; see `ModelRunner.clean_scores`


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
        model: ModelRunner,
        pool: Pool,
        scheduler: Scheduler,
        clean: CleanScores,
        records: Iterable[Record],
    ) -> None:
        self.job, self.model, self.pool, self.scheduler = job, model, pool, scheduler
        self.clean, self.smoothing = clean, model.exact.smoothing
        self.columns = len(next(iter(clean.values()))) // (1 + self.smoothing.is_squashed)
        self.spreads = model.calibration and lru_cache(CACHED_LABELS)(model.calibration.spreads)
        shape = model.source.shape
        self.largest_radius = job.threat.largest(shape) / job.threat.eps
        self.size = (1, *shape)[-2], shape[-1]
        self.corners: dict[tuple[int, int], NDArray[np.int8]] = {}  # for shelves of slots
        records, ahead = tee(records)
        self.waiting = zip(model.source.stream(r.id for r in ahead), records, strict=True)
        self.free_slots = list(range(pool.size.sample_slots))
        self.ids = np.zeros(pool.size.sample_slots, np.int64)  # of each slot's sample
        self.active: dict[int, ActiveSample] = {}
        self.finished: list[Record] = []
        self.plans: dict[Plan, tuple[Any, int]] = {}  # compiled, with their losses' numbers
        self.losses: list[Loss] = []
        self.loss_numbers: dict[tuple[Loss, bool], int] = {}

    def admit(self) -> None:
        """As many waiting samples as there is room for."""
        while samples := list(
            islice(self.waiting, min(self.scheduler.spare_slots(), len(self.free_slots)))
        ):
            slots = [self.free_slots.pop() for _ in samples]
            self.pool.load(slots, torch.stack([image for (_, image), _ in samples]))
            self.ids[slots] = [record.id for _, record in samples]
            for slot, (_, record) in zip(slots, samples, strict=True):
                active = self.active[slot] = ActiveSample(self.sample(record), record)
                active.search = active.in_turn(self.job.attacks)
                self.scheduler.admit(slot, record.id, record.label)
                self.next_runs(slot, None)

    def shelve_corners(self) -> None:
        """All at once, before their runs start."""
        if corners := self.corners:
            self.corners = {}
            self.pool.shelve_corners(np.array([*corners]), np.stack([*corners.values()]))

    def sample(self, record: Record) -> Sample:
        row, label, model = self.clean[record.id].tolist(), record.label, self.model
        return Sample(
            *(record.id, label, row[: self.columns], self.job.seed, record.notes),
            scores=row[-self.columns :],
            spreads=self.spreads(label) if self.spreads else [1.0] * self.columns,
            has_kinks=bool(self.smoothing.scales) or self.job.objective.takes_widths,
            norm=self.job.threat.norm,
            typical_radius=model.calibrated_radius(self.job.threat),
            has_goal=self.job.objective is not WRONG_CLASS,
            is_obstructed=not model.has_own_gradient or model.visible_share < 1,
            is_graded=self.job.objective.is_graded and self.job.stop_rule.keeps_worst_point,
            eps=self.job.threat.eps,
            largest_radius=self.largest_radius,
            length=model.source.shape.numel(),
            size=self.size,
            noise=model.noise.get(record.id),
        )

    def next_runs(self, slot: int, outcomes: list[Outcome] | None) -> None:
        active = self.active[slot]
        search, record = active.search, active.record
        for outcome in outcomes if outcomes and not record.broken else ():
            if outcome.has_promise:
                record.had_slope = record.had_slope or outcome.promised > 0
            record.margin = min(record.margin, outcome.margin)
        if outcomes and self.job.stop_rule.keeps_worst_point:
            self.keep_worst_point(slot, outcomes)
            if self.job.stop_rule.is_done(active.sample, active.lowest):
                search.close()
        try:
            active.runs = next(search) if outcomes is None else search.send(outcomes)
        except StopIteration:
            self.release(slot)
            return
        if isinstance(runs := active.runs, Run):
            raise InputError(f"the attack {active.attack} must `yield` a list of runs")
        for run in runs:
            if run.corner is not None:
                self.corners[slot, run.origin] = run.corner
        if (shares := self.job.radius_shares) is not None:
            runs = [run._replace(radius=run.radius * shares[record.id].item()) for run in runs]
        try:
            self.scheduler.begin(slot, list(map(self.fields, runs)))
        except ValueError as error:
            raise InputError(f"in the attack {active.attack}, {error}") from None

    def keep_worst_point(self, slot: int, outcomes: list[Outcome]) -> None:
        """Of those that the runs have left on their shelves. A quiet run's may be outside ε."""
        active = self.active[slot]
        for run, outcome in zip(active.runs, outcomes, strict=True):
            if run.plan.quiet or not outcome.logits or outcome.loss < run.beat:
                continue
            if (rank := self.job.stop_rule.rank(active.sample, outcome)) < active.lowest:
                active.lowest, active.record.attack = rank, active.attack
                active.record.adversarial = self.pool.copy(slot, run.shelf)

    def fields(self, run: Run) -> Any:
        """As the scheduler takes a run."""
        if (known := self.plans.get(run.plan)) is None:
            plan = run.plan.quietly if self.job.stop_rule.keeps_worst_point else run.plan
            known = plan.compiled, self.loss_number(plan)
            if len(self.plans) < CACHED_PLANS:
                self.plans[run.plan] = known
        return known + run[1:]

    def loss_number(self, plan: Plan) -> int:
        if plan.is_soft and self.model.calibration is None:
            raise ValueError("a plan has soft steps, so set the attack's `needs_survey`")
        is_squashed, loss = self.smoothing.is_squashed, self.job.objective.loss(plan.loss)
        if (key := (loss, plan.unsquashed and is_squashed)) not in self.loss_numbers:
            columns = slice(self.columns, None) if plan.unsquashed else slice(self.columns)
            self.loss_numbers[key] = len(self.losses)
            self.losses.append(on_columns(columns, loss) if is_squashed else loss)
        return self.loss_numbers[key]

    def release(self, slot: int) -> None:
        active = self.active.pop(slot)
        active.search.close()
        record, (forwards, backwards, nonfinite) = active.record, self.scheduler.counts(slot)
        record.forwards += self.model.draws * forwards
        record.backwards += self.model.draws * backwards
        if self.job.stop_rule.keeps_worst_point and record.adversarial is None:
            record.adversarial = self.pool.copy(slot, None)
        if nonfinite:
            record.notes.add(Note.NONFINITE_OUTPUT)
        self.finished.append(record)
        self.free_slots.append(slot)

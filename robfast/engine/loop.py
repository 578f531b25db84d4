"""The engine's loop: refill the pool, run the fullest kind of tick, hand out what has finished."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Outcome, Problem, Scheduler, Stat, Tick
from robfast.attacks.run import Attack, Note, Plan, Sample, Search
from robfast.data.sources import Source
from robfast.engine.job import Job, Logits, Models, Record
from robfast.engine.passes import Model, Objective, forward_pass, gradient_pass, on_columns
from robfast.engine.pool import Pool
from robfast.engine.tracer import Tracer
from robfast.engine.transfer import Arrival, download
from robfast.errors import InputError, RobfastError
from robfast.kernels.table import upload
from robfast.losses import Loss
from robfast.model.view import PLAIN, with_widths
from robfast.verdict import Verdict, float32_below, is_feasible, judge

TICKS = tuple(Tick)
CACHED_LABELS = 128
Ended = list[tuple[int, list[Outcome]]]


@dataclass(slots=True)
class Guest:
    """A seated sample."""

    sample: Sample
    record: Record
    search: Search = field(init=False)
    attack: str = ""

    def cascade(self, attacks: Sequence[Attack]) -> Search:
        for attack in attacks:
            self.attack = attack.name
            yield from attack.search(self.sample)


class Engine:
    """Attacks the samples in `ids`, which the model classifies correctly with these `logits`."""

    def __init__(
        self, models: Models, source: Source, logits: Logits, ids: Iterable[int], job: Job
    ) -> None:
        self.models, self.logits, self.job, shape = models, logits, job, source.shape
        self.view = models.survey.view if models.survey else PLAIN
        self.spreads = models.survey and lru_cache(CACHED_LABELS)(models.survey.spreads)
        self.classes = classes = self.view.classes or len(next(iter(logits.values())))
        shelves = max(attack.shelves(classes) for attack in job.attacks)
        while True:
            # While samples wait, a slot per row and kind of tick leaves one kind a full batch.
            slots = max(
                min(len(logits) * shelves, (5 if models.blur else 3) * job.batch.rows), shelves
            )
            try:
                self.pool = Pool(slots, shape, shelves, job.device, job.backend, job.seed)
                self.tracer = None if job.trace is None else Tracer(self.pool, job.trace)
                break
            except (RuntimeError, MemoryError) as error:
                job.batch.halve(error, job.batch.rows)
        height, width = (1, *shape)[-2:]
        eps, self.bounds = float32_below(job.eps), source.bounds
        problem = Problem(
            classes, height, width, eps, *self.bounds.in_float32, models.blur, job.seed
        )
        self.scheduler = Scheduler(slots, shelves, problem)
        self.stats = torch.empty(0, len(Stat), device=job.device)
        self.labels, self.waiting = source.labels.tolist(), source.stream(ids)
        self.free_seats = list(range(slots))
        self.seated: dict[int, Guest] = {}
        self.losses: list[Loss] = []
        self.loss_numbers: dict[tuple[Loss, bool], int] = {}
        self.finished: list[Record] = []

    def __iter__(self) -> Iterator[list[Record]]:
        """Yields the records of the samples that each tick finishes."""
        while True:
            self.refill()
            finished, self.finished = self.finished, []
            yield finished
            if not self.seated:
                return
            counts = self.scheduler.waiting()
            for seat, outcomes in self.tick(TICKS[counts.index(max(counts))]):
                self.next_runs(seat, outcomes)

    def refill(self) -> None:
        # A seated sample has or wants a slot, so there is a free seat for each spare slot.
        while samples := list(islice(self.waiting, self.scheduler.spare_slots())):
            seats = [self.free_seats.pop() for _ in samples]
            self.pool.load(seats, torch.stack([image for _, image in samples]))
            for seat, (index, _) in zip(seats, samples, strict=True):
                record, label = Record(index), self.labels[index]
                guest = self.seated[seat] = Guest(self.sample(record, label), record)
                guest.search = guest.cascade(self.job.attacks)
                self.scheduler.admit(seat, index, label)
                self.next_runs(seat, None)
        if len(starts := self.scheduler.start_runs()):
            self.pool.step(starts)
            if self.tracer:
                self.tracer.start(starts)

    def sample(self, record: Record, label: int) -> Sample:
        row = self.logits[record.id].tolist()
        logits, scores = row[: self.classes], row[-self.classes :]
        spreads = self.spreads(label) if self.spreads else [1.0] * self.classes
        surveyed = scores, spreads, bool(self.view.scales)
        return Sample(record.id, label, logits, self.job.seed, record.notes, *surveyed)

    def loss_number(self, plan: Plan) -> int:
        if plan.is_soft and self.models.survey is None:
            raise ValueError("a plan has soft steps, so set the attack's `needs_survey`")
        if (key := (plan.loss, plan.unsquashed and self.view.is_squashed)) not in self.loss_numbers:
            columns = slice(self.classes, None) if plan.unsquashed else slice(self.classes)
            self.loss_numbers[key] = len(self.losses)
            self.losses.append(
                on_columns(columns, plan.loss) if self.view.is_squashed else plan.loss
            )
        return self.loss_numbers[key]

    def next_runs(self, seat: int, outcomes: list[Outcome] | None) -> None:
        search, record = self.seated[seat].search, self.seated[seat].record
        for outcome in outcomes if outcomes and not record.broken else ():
            record.had_slope = record.had_slope or outcome.promised > 0
            record.margin = min(record.margin, outcome.margin)
        try:
            runs = next(search) if outcomes is None else search.send(outcomes)
        except StopIteration:
            self.release(seat)
        else:
            try:
                fields = [(r.plan.compiled, self.loss_number(r.plan), *r[1:]) for r in runs]
                self.scheduler.begin(seat, fields)
            except ValueError as error:
                raise InputError(f"in the attack {self.seated[seat].attack}, {error}") from None

    def release(self, seat: int) -> None:
        guest = self.seated.pop(seat)
        guest.search.close()
        record = guest.record
        record.forwards, record.backwards, nonfinite = self.scheduler.passes(seat)
        if not record.backwards:
            record.had_slope = None
        if nonfinite:
            record.notes.add(Note.NONFINITE_OUTPUT)
        self.finished.append(record)
        self.free_seats.append(seat)

    def tick(self, kind: Tick) -> Ended:
        """One batch through the model, with one wait for the device, and the step that follows."""
        table, groups = self.scheduler.select(kind, self.job.batch.rows)
        try:
            if kind == Tick.VERIFY:
                arrival = self.launch_verification(table)
            else:
                arrival, gradient = self.launch_search(kind, table, groups)
        except (RuntimeError, MemoryError) as error:
            self.job.batch.halve(error, table.shape[1])
            self.scheduler.put_back()
            return []
        if kind == Tick.VERIFY:
            return self.settle(table[3].tolist(), arrival())
        # The backward pass is queued behind this copy, and hides the host's work until the next.
        logits, losses, stats = arrival()
        self.scheduler.absorb(stats)
        ended, commands = self.scheduler.observe(logits, losses)
        if self.tracer:
            outputs = logits, losses
            self.stats = self.tracer.step(self.scheduler, table, outputs, commands, gradient)
        else:
            self.stats = self.pool.step(commands, gradient)
        return ended

    def launch_search(
        self, kind: Tick, table: NDArray[np.int64], groups: list[tuple[int, int]]
    ) -> tuple[Arrival, Tensor | None]:
        rows, labels, targets, _ = upload(table, self.job.device).unbind()
        images = self.pool.gather(rows)
        goal = Objective([(self.losses[loss], count) for loss, count in groups], labels, targets)
        form = self.models.search if kind in (Tick.GRADIENT, Tick.FORWARD) else self.models.exact
        model: Model = form
        if not self.view.is_plain:
            model = with_widths(form, upload(self.scheduler.widths()[:, 0], self.job.device))
        if kind in (Tick.FORWARD, Tick.EXACT_FORWARD):
            logits, losses = forward_pass(model, images, goal)
            return download(logits[:, : self.classes], losses, self.stats), None
        logits, losses, backward = gradient_pass(model, images, goal)
        return download(logits[:, : self.classes], losses, self.stats), backward()

    def launch_verification(self, table: NDArray[np.int64]) -> Arrival:
        rows, labels, _, seats = upload(table, self.job.device).unbind()
        points = self.pool.gather(rows)
        with torch.no_grad():
            logits = self.models.own(points.clone())
        feasible = is_feasible(points, self.pool.gather(seats), self.job.eps, self.bounds)
        return download(judge(logits, labels), feasible, points, logits.double())

    def settle(self, seats: list[int], arrived: list[NDArray[Any]]) -> Ended:
        """Keep the verified candidates. The runs of a rejected or thin one go on."""
        verdicts, feasible, points, logits = arrived
        if not feasible.all():
            raise RobfastError("a candidate left the ball; run `robfast selftest` and report it")
        for row, guest in enumerate(map(self.seated.__getitem__, seats)):
            point, label = torch.from_numpy(points[row]), guest.sample.label
            guest.record.offer(point, int(verdicts[row]), logits[row].tolist(), label, guest.attack)
        settled = verdicts == Verdict.BROKEN
        ended = self.scheduler.resume(settled, not self.job.stops_at_success)
        for seat in compress(seats, settled):
            if self.job.stops_at_success:
                self.release(seat)
            else:  # what the attack notes from here on is not about the verdict
                self.seated[seat].record.notes = set(self.seated[seat].record.notes)
        return ended

"""The engine's loop: refill the pool, run the fullest kind of tick, hand out what has finished."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, islice, tee
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Norm, Outcome, Problem, Scheduler, Tick
from robfast.attacks.run import Attack, Plan, Run, Sample, Search
from robfast.core.errors import InputError, RobfastError
from robfast.core.losses import Loss
from robfast.core.record import Note, Record
from robfast.core.threat import float32_below
from robfast.core.verdict import Model, Verdict, judge
from robfast.data.sources import Source
from robfast.engine.job import Job, Logits, ModelRunner
from robfast.engine.keeper import Keeper
from robfast.engine.pool import Pool, pool_size
from robfast.engine.tracer import Seen, Tracer
from robfast.engine.transfer import Arrival, download
from robfast.kernels.table import COLUMNS, upload
from robfast.model.passes import Objective, forward_pass, gradient_pass, mean_pass, on_columns
from robfast.model.view import PLAIN, with_widths

TICKS = tuple(Tick)
CACHED_LABELS = 128
Column = TypeVar("Column", Tensor, NDArray[np.int64])
Ended = list[tuple[int, list[Outcome]]]


class Selected(NamedTuple, Generic[Column]):
    """A tick's batch."""

    rows: Column  # of the pool's images
    labels: Column
    targets: Column
    seats: Column


@dataclass(slots=True)
class SeatedSample:
    sample: Sample
    record: Record
    search: Search = field(init=False)
    attack: str = ""
    runs: Sequence[Run] = ()  # under way

    def in_turn(self, attacks: Sequence[Attack]) -> Search:
        """As one search, so that batches stay full from one attack to the next."""
        for attack in attacks:
            self.attack = attack.name
            yield from attack.search(self.sample)


class Engine:
    """Attacks the records' samples, which the model classifies correctly with these `logits`."""

    def __init__(
        self,
        job: Job,
        model: ModelRunner,
        source: Source,
        logits: Logits,
        records: Iterable[Record],
    ) -> None:
        self.job, self.model, self.logits, shape = job, model, logits, source.shape
        self.view = model.survey.view if model.survey else PLAIN
        self.spreads = model.survey and lru_cache(CACHED_LABELS)(model.survey.spreads)
        self.classes = classes = self.view.classes or len(next(iter(logits.values())))
        shelves = max(attack.shelves(classes) for attack in job.attacks)
        while True:
            # While samples wait, a slot per row and kind of tick leaves one kind a full batch.
            rows = (5 if model.exact_below else 3) * model.batch.rows
            size = pool_size(rows, shelves, len(logits))
            try:
                self.pool = Pool(size, shape, model.device, model.backend, job.seed)
                self.tracer = Tracer(self.pool) if job.trace else None
                break
            except (RuntimeError, MemoryError) as error:
                model.batch.halve(error, model.batch.rows)
        self.keeper = None if model.noise is None else Keeper(self.pool)
        self.draws = 1 if model.noise is None else job.draws
        height, width = (1, *shape)[-2:]
        ball = float32_below(job.threat.eps), *job.threat.bounds.in_float32
        norm = Norm[job.threat.norm.upper()]
        self.surveyed = model.survey.eps / job.threat.eps if model.survey else 1.0
        problem = Problem(
            classes, height, width, norm, *ball, self.surveyed, model.exact_below, job.seed
        )
        self.scheduler = Scheduler(size.slots, size.seats, shelves, problem)
        self.stats = torch.empty(0, COLUMNS, device=model.device)
        records, ahead = tee(records)
        self.waiting = zip(source.stream(record.id for record in ahead), records, strict=True)
        self.free_seats = list(range(size.seats))
        self.seated: dict[int, SeatedSample] = {}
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
        while samples := list(
            islice(self.waiting, min(self.scheduler.spare_slots(), len(self.free_seats)))
        ):
            seats = [self.free_seats.pop() for _ in samples]
            self.pool.load(seats, torch.stack([image for (_, image), _ in samples]))
            for seat, (_, record) in zip(seats, samples, strict=True):
                seated = self.seated[seat] = SeatedSample(self.sample(record), record)
                seated.search = seated.in_turn(self.job.attacks)
                self.scheduler.admit(seat, record.id, record.label)
                self.next_runs(seat, None)
        if len(starts := self.scheduler.start_runs()):
            self.pool.step(starts)
            if self.tracer:
                self.tracer.start(starts)

    def sample(self, record: Record) -> Sample:
        row, label = self.logits[record.id].tolist(), record.label
        logits, scores = row[: self.classes], row[-self.classes :]
        spreads = self.spreads(label) if self.spreads else [1.0] * self.classes
        return Sample(
            *(record.id, label, logits, self.job.seed, record.notes, scores, spreads),
            has_kinks=bool(self.view.scales),
            norm=self.job.threat.norm,
            typical_radius=self.surveyed,
            is_obstructed=self.model.is_obstructed,
            noise=None if self.model.noise is None else self.model.noise[record.id],
        )

    def loss_number(self, plan: Plan) -> int:
        if plan.is_soft and self.model.survey is None:
            raise ValueError("a plan has soft steps, so set the attack's `needs_survey`")
        if (key := (plan.loss, plan.unsquashed and self.view.is_squashed)) not in self.loss_numbers:
            columns = slice(self.classes, None) if plan.unsquashed else slice(self.classes)
            self.loss_numbers[key] = len(self.losses)
            self.losses.append(
                on_columns(columns, plan.loss) if self.view.is_squashed else plan.loss
            )
        return self.loss_numbers[key]

    def next_runs(self, seat: int, outcomes: list[Outcome] | None) -> None:
        seated = self.seated[seat]
        search, record = seated.search, seated.record
        for outcome in outcomes if outcomes and not record.broken else ():
            if outcome.has_promise:
                record.had_slope = record.had_slope or outcome.promised > 0
            record.margin = min(record.margin, outcome.margin)
        ended = seated.sample, seated.attack, seated.runs
        if self.keeper and outcomes and self.keeper.offer(seat, *ended, outcomes):
            search.close()
        try:
            seated.runs = next(search) if outcomes is None else search.send(outcomes)
        except StopIteration:
            self.release(seat)
            return
        try:
            self.scheduler.begin(seat, list(map(self.fields, seated.runs)))
        except ValueError as error:
            raise InputError(f"in the attack {seated.attack}, {error}") from None

    def fields(self, run: Run) -> tuple[Any, int, int, int, int, float, float]:
        plan = run.plan.quietly if self.keeper else run.plan
        return plan.compiled, self.loss_number(plan), *run[1:]

    def release(self, seat: int) -> None:
        seated = self.seated.pop(seat)
        seated.search.close()
        record = seated.record
        forwards, backwards, nonfinite = self.scheduler.counts(seat)
        record.forwards += self.draws * forwards
        record.backwards += self.draws * backwards
        if self.keeper:
            _, point, record.attack = self.keeper.take(seat)
            record.adversarial = point.cpu()
        if nonfinite:
            record.notes.add(Note.NONFINITE_OUTPUT)
        self.finished.append(record)
        self.free_seats.append(seat)

    def tick(self, kind: Tick) -> Ended:
        """One batch through the model, with one wait for the device, and the step that follows."""
        table, groups = self.scheduler.select(kind, self.model.batch.rows)
        try:
            batch = Selected(*upload(table, self.model.device).unbind())
            if kind == Tick.VERIFY:
                arrival = self.launch_verification(batch)
            else:
                arrival, gradient = self.launch_search(kind, batch, groups)
        except (RuntimeError, MemoryError) as error:
            self.model.batch.halve(error, table.shape[1])
            self.scheduler.put_back()
            return []
        if kind == Tick.VERIFY:
            return self.settle(Selected(*table).seats.tolist(), arrival())
        # The backward pass is queued behind this copy, and hides the host's work until the next.
        logits, losses, stats = arrival()
        self.scheduler.absorb(stats)
        ended, commands = self.scheduler.observe(logits, losses)
        if self.tracer:
            seen = Seen(batch.rows, Selected(*table).labels, logits, losses)
            self.stats = self.tracer.step(self.scheduler, seen, commands, gradient)
        else:
            self.stats = self.pool.step(commands, gradient)
        return ended

    def launch_search(
        self, kind: Tick, batch: Selected[Tensor], groups: list[tuple[int, int]]
    ) -> tuple[Arrival, Tensor | None]:
        images = self.pool.gather(batch.rows)
        goal = Objective([(self.losses[i], n) for i, n in groups], batch.labels, batch.targets)
        form = self.model.search if kind in (Tick.GRADIENT, Tick.FORWARD) else self.model.exact
        model: Model = form
        if not self.view.is_plain:
            model = with_widths(form, upload(self.scheduler.widths()[:, 0], self.model.device))
        is_forward = kind in (Tick.FORWARD, Tick.EXACT_FORWARD)
        if self.draws > 1:
            logits, losses, gradient = mean_pass(model, images, goal, self.draws, is_forward)
            return download(logits[:, : self.classes], losses, self.stats), gradient
        if is_forward:
            logits, losses = forward_pass(model, images, goal)
            return download(logits[:, : self.classes], losses, self.stats), None
        logits, losses, backward = gradient_pass(model, images, goal)
        return download(logits[:, : self.classes], losses, self.stats), backward()

    def launch_verification(self, batch: Selected[Tensor]) -> Arrival:
        points = self.pool.gather(batch.rows)
        with torch.no_grad():
            logits = self.model.judge(points.clone())
        threat = self.job.threat
        distances = threat.distances(points, self.pool.gather(batch.seats))
        feasible = (distances <= threat.eps) & threat.in_range(points)
        return download(judge(logits, batch.labels), feasible, points, logits.double(), distances)

    def settle(self, seats: list[int], arrived: list[NDArray[Any]]) -> Ended:
        """Keep the verified candidates. The runs of a rejected or thin one go on."""
        verdicts, feasible, points, logits, distances = arrived
        if not feasible.all():
            raise RobfastError("a candidate left the ball; run `robfast selftest` and report it")
        for row, seated in enumerate(map(self.seated.__getitem__, seats)):
            point = torch.from_numpy(points[row])
            seen = int(verdicts[row]), logits[row].tolist(), float(distances[row])
            seated.record.offer(point, *seen, seated.attack)
        settled = verdicts == Verdict.BROKEN
        ended = self.scheduler.resume(settled, self.job.trace == "full")
        for seat in compress(seats, settled):
            if self.job.trace != "full":
                self.release(seat)
            else:  # what the attack notes from here on is not about the verdict
                self.seated[seat].record.notes = set(self.seated[seat].record.notes)
        return ended

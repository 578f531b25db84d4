"""The engine's loop: refill the pool, run the fullest kind of tick, hand out what has finished."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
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
from robfast.core.goal import UNTARGETED
from robfast.core.losses import Loss
from robfast.core.record import Note, Record
from robfast.core.threat import float32_below
from robfast.core.verdict import Model, Verdict
from robfast.data.sources import Source
from robfast.engine.aim import aiming, first_row
from robfast.engine.chart import BALL, Chart
from robfast.engine.fused_pass import fused_pass
from robfast.engine.job import Job, Logits, ModelRunner
from robfast.engine.keeper import Keeper
from robfast.engine.pool import Pool, pool_size
from robfast.engine.tracer import Seen, Tracer
from robfast.engine.transfer import Arrival, download
from robfast.kernels.network import Network
from robfast.kernels.table import COLUMNS, upload
from robfast.model.passes import Objective, forward_pass, gradient_pass, mean_pass, on_columns
from robfast.model.view import PLAIN, with_widths

TICKS = tuple(Tick)
CACHED_LABELS = CACHED_PLANS = 128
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
                region = job.threat.region
                self.chart = region and Chart(job.threat, region, size.seats, shape, model.device)
                self.tracer = Tracer(self.pool) if job.trace else None
                break
            except (RuntimeError, MemoryError) as error:
                model.batch.halve(error, model.batch.rows)
        self.keeper = Keeper(self.pool, job) if job.perturbs or model.noise is not None else None
        self.ids = np.zeros(size.seats, np.int64)  # of each seat's sample
        self.draws = 1 if model.noise is None else job.draws
        is_plain = job.goal is UNTARGETED and not (job.loss or self.view.is_squashed)
        self.fused = model.fused if is_plain and not (self.chart or self.tracer) else None
        height, width = (1, *shape)[-2:]
        threat = BALL if self.chart else job.threat
        ball = float32_below(threat.eps), *threat.bounds.in_float32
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
        self.plans: dict[Plan, tuple[Any, int]] = {}  # compiled, with their losses' numbers
        self.losses: list[Loss] = []
        self.loss_numbers: dict[tuple[Loss, bool], int] = {}
        self.finished: list[Record] = []
        self.ended: Ended = []
        # A device works on the next batch meanwhile. The tracer takes starts and steps in turn.
        self.hides_host_work = model.device.type != "cpu" and not self.tracer

    def __iter__(self) -> Iterator[list[Record]]:
        """Yields the records of the samples that each tick finishes."""
        while True:
            if not (self.hides_host_work and any(self.scheduler.waiting())):
                self.catch_up()
            finished, self.finished = self.finished, []
            yield finished
            if not self.seated:
                return
            counts = self.scheduler.waiting()
            self.ended = self.tick(TICKS[counts.index(max(counts))])

    def catch_up(self) -> None:
        """The host's work: the attacks' next runs, and new samples."""
        ended, self.ended = self.ended, []
        for seat, outcomes in ended:
            self.next_runs(seat, outcomes)
        self.refill()

    def refill(self) -> None:
        while samples := list(
            islice(self.waiting, min(self.scheduler.spare_slots(), len(self.free_seats)))
        ):
            seats = [self.free_seats.pop() for _ in samples]
            images = torch.stack([image for (_, image), _ in samples])
            if self.chart:
                places = upload(np.array(seats, np.int64), self.model.device)
                images = self.chart.load(places, upload(images, self.model.device))
            self.pool.load(seats, images)
            self.ids[seats] = [record.id for _, record in samples]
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
        row = first_row(self.job.goal, row, self.classes, label, record.id)
        logits, scores = row[: self.classes], row[-self.classes :]
        spreads = self.spreads(label) if self.spreads else [1.0] * self.classes
        return Sample(
            *(record.id, label, logits, self.job.seed, record.notes, scores, spreads),
            has_kinks=bool(self.view.scales),
            norm=self.job.threat.norm,
            typical_radius=self.surveyed,
            has_goal=self.job.goal is not UNTARGETED,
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

    def fields(self, run: Run) -> Any:
        if (known := self.plans.get(run.plan)) is None:
            plan = run.plan.quietly if self.keeper else run.plan
            known = plan.compiled, self.loss_number(plan)
            if len(self.plans) < CACHED_PLANS:
                self.plans[run.plan] = known
        return known + run[1:]

    def release(self, seat: int) -> None:
        seated = self.seated.pop(seat)
        seated.search.close()
        record = seated.record
        forwards, backwards, nonfinite = self.scheduler.counts(seat)
        record.forwards += self.draws * forwards
        record.backwards += self.draws * backwards
        if self.keeper:
            point, record.attack = self.keeper.take(seat)
            if self.chart:
                point = self.chart.images(torch.tensor([seat], device=point.device), point[None])[0]
            record.adversarial = point if self.job.perturbs else point.cpu()
        if nonfinite:
            record.notes.add(Note.NONFINITE_OUTPUT)
        self.finished.append(record)
        self.free_seats.append(seat)

    def tick(self, kind: Tick) -> Ended:
        """One batch through the model, with one wait for the device, and the step that follows."""
        table, groups = self.scheduler.select(kind, self.model.batch.rows, bool(self.fused))
        is_quick = kind in (Tick.GRADIENT, Tick.FORWARD)
        if self.fused and is_quick:
            return self.fused_tick(self.fused, kind, table, groups)
        try:
            batch = Selected(*upload(table, self.model.device).unbind())
            ids = batch.seats  # which an untargeted job does not read
            if self.job.goal is not UNTARGETED or self.job.loss:
                ids = upload(self.ids[Selected(*table).seats], self.model.device)
            if kind == Tick.VERIFY:
                arrival = self.launch_verification(batch, ids)
            else:
                with self.model.tf32.allowed() if is_quick else nullcontext():
                    arrival, gradient = self.launch_search(kind, batch, groups, ids)
                if self.chart and gradient is not None:
                    gradient = self.chart.gradient(batch.seats, gradient)
        except (RuntimeError, MemoryError) as error:
            return self.put_back(error, table)
        if self.hides_host_work:
            self.catch_up()
        if kind == Tick.VERIFY:
            return self.settle(Selected(*table).seats.tolist(), arrival())
        # The backward pass is queued behind this copy, and hides the scheduler's work.
        logits, losses, stats = arrival()
        self.scheduler.absorb(stats)
        ended, commands = self.scheduler.observe(logits, losses)
        if self.tracer:
            seen = Seen(batch.rows, Selected(*table).labels, logits, losses)
            self.stats = self.tracer.step(self.scheduler, seen, commands, gradient)
        else:
            self.stats = self.pool.step(commands, gradient)
        return ended

    def fused_tick(
        self, network: Network, kind: Tick, table: NDArray[np.int64], groups: list[tuple[int, int]]
    ) -> Ended:
        widths = self.scheduler.widths()[:, 0] if kind == Tick.GRADIENT else None
        losses_of = [(self.losses[i], n) for i, n in groups]
        try:
            logits, losses, gradient = fused_pass(
                network, self.pool.images.numpy(), table, losses_of, widths
            )
        except (RuntimeError, MemoryError) as error:
            return self.put_back(error, table)
        self.scheduler.absorb(self.stats.numpy())
        ended, commands = self.scheduler.observe(logits, losses)
        self.stats = self.pool.step(
            commands, None if gradient is None else torch.from_numpy(gradient)
        )
        return ended

    def put_back(self, error: BaseException, table: NDArray[np.int64]) -> Ended:
        self.model.batch.halve(error, table.shape[1])
        self.scheduler.put_back()
        return self.ended

    def gather(self, batch: Selected[Tensor]) -> Tensor:
        points = self.pool.gather(batch.rows)
        return self.chart.images(batch.seats, points) if self.chart else points

    def launch_search(
        self, kind: Tick, batch: Selected[Tensor], groups: list[tuple[int, int]], ids: Tensor
    ) -> tuple[Arrival, Tensor | None]:
        images = self.gather(batch)
        objective = Objective([(self.losses[i], n) for i, n in groups], batch.labels, batch.targets)
        form = self.model.search if kind in (Tick.GRADIENT, Tick.FORWARD) else self.model.exact
        model: Model = form
        if not self.view.is_plain:
            model = with_widths(form, upload(self.scheduler.widths()[:, 0], self.model.device))
        if own := self.job.loss:
            objective = objective._replace(groups=[(lambda logits, *_: own(logits, ids), len(ids))])
        elif self.job.goal is not UNTARGETED:
            model = aiming(self.job.goal, model, self.classes, batch.labels, ids)
        is_forward = kind in (Tick.FORWARD, Tick.EXACT_FORWARD)
        if self.draws > 1:
            logits, losses, gradient = mean_pass(model, images, objective, self.draws, is_forward)
            return download(logits[:, : self.classes], losses, self.stats), gradient
        if is_forward:
            logits, losses = forward_pass(model, images, objective)
            return download(logits[:, : self.classes], losses, self.stats), None
        logits, losses, backward = gradient_pass(model, images, objective)
        return download(logits[:, : self.classes], losses, self.stats), backward()

    def launch_verification(self, batch: Selected[Tensor], ids: Tensor) -> Arrival:
        points, threat, goal = self.gather(batch), self.job.threat, self.job.goal
        clean = self.chart.clean[batch.seats] if self.chart else self.pool.gather(batch.seats)
        with torch.no_grad():
            logits = self.model.judge(points.clone())
            verdicts, seen = goal.judged(logits, batch.labels, ids)
        distances = threat.distances(points, clean)
        feasible = (distances <= threat.eps) & threat.in_range(points)
        feasible = threat.allows(points, clean) if self.chart else feasible
        return download(verdicts, feasible, points, seen.double(), distances, logits.argmax(1))

    def settle(self, seats: list[int], arrived: list[NDArray[Any]]) -> Ended:
        """Keep the verified candidates. The runs of a rejected or thin one go on."""
        verdicts, feasible, points, logits, distances, chosen = arrived
        if not feasible.all():
            raise RobfastError("a candidate left the ball; run `robfast selftest` and report it")
        for row, seated in enumerate(map(self.seated.__getitem__, seats)):
            point = torch.from_numpy(points[row])
            seen = int(verdicts[row]), logits[row].tolist(), float(distances[row]), int(chosen[row])
            seated.record.offer(point, *seen, seated.attack)
        settled = verdicts == Verdict.BROKEN
        ended = self.scheduler.resume(settled, self.job.trace == "full")
        for seat in compress(seats, settled):
            if self.job.trace != "full":
                self.release(seat)
            else:  # what the attack notes from here on is not about the verdict
                self.seated[seat].record.notes = set(self.seated[seat].record.notes)
        return ended

"""The engine's loop: refill the pool, run the fullest kind of tick, hand out what has finished."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from robfast._core import Outcome, Problem, Scheduler, Stat, Tick
from robfast.attacks.run import Attack, Sample, Search
from robfast.engine.job import Job, Record
from robfast.engine.passes import Model, forward_pass, gradient_pass, objective
from robfast.engine.pool import Pool
from robfast.errors import RobfastError
from robfast.kernels.table import upload
from robfast.losses import Loss
from robfast.verdict import Verdict, is_feasible, judge

TICKS = tuple(Tick)
Ended = list[tuple[int, list[Outcome]]]


def chain(attacks: Sequence[Attack], sample: Sample) -> Search:
    for attack in attacks:
        yield from attack.search(sample)


def float32_below(value: float) -> float:
    """The nearest float32 may be above ε, and would let points out of the ball."""
    rounded = np.float32(value)
    return float(rounded if float(rounded) <= value else np.nextafter(rounded, np.float32(0)))


class Engine:
    """Attacks the samples in `ids`, which the model classifies correctly with these `logits`."""

    def __init__(
        self, model: Model, images: Tensor, labels: Tensor, logits: Tensor, ids: list[int], job: Job
    ) -> None:
        self.model, self.images, self.job = model, images, job
        classes = logits.shape[1]
        shelves = max(attack.shelves(classes) for attack in job.attacks)
        # While samples wait, so many slots leave at least one kind of tick a full batch.
        slots = max(min(len(ids) * shelves, len(TICKS) * job.batch_size), shelves)
        self.pool = Pool(slots, images.shape[1:], shelves, job.device, job.backend, job.seed)
        height, width = (1, *images.shape[1:])[-2:]
        problem = Problem(classes, height, width, float32_below(job.eps), 0, 1, job.seed)
        self.scheduler = Scheduler(slots, shelves, problem)
        self.stats = torch.empty(0, len(Stat))
        label_of, logits_of = labels.tolist(), logits.numpy()
        self.waiting = (Sample(i, label_of[i], logits_of[i].tolist(), job.seed, set()) for i in ids)
        self.free_seats = list(range(slots))
        self.seated: dict[int, tuple[Search, Record]] = {}
        self.losses: dict[Loss, int] = {}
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
            ids = torch.tensor([sample.id for sample in samples], device=self.images.device)
            self.pool.load(seats, self.images.index_select(0, ids))
            for seat, sample in zip(seats, samples, strict=True):
                self.scheduler.admit(seat, sample.id, sample.label)
                self.seated[seat] = (
                    chain(self.job.attacks, sample),
                    Record(sample.id, notes=sample.notes),
                )
                self.next_runs(seat, None)
        if len(starts := self.scheduler.start_runs()):
            self.pool.step(starts)

    def next_runs(self, seat: int, outcomes: list[Outcome] | None) -> None:
        search = self.seated[seat][0]
        try:
            runs = next(search) if outcomes is None else search.send(outcomes)
        except StopIteration:
            self.release(seat)
        else:
            number, known = self.losses.setdefault, self.losses
            self.scheduler.begin(
                seat, [(r.plan.compiled, number(r.plan.loss, len(known)), *r[1:]) for r in runs]
            )

    def release(self, seat: int) -> None:
        search, record = self.seated.pop(seat)
        search.close()
        record.forwards, record.backwards = self.scheduler.passes(seat)
        self.finished.append(record)
        self.free_seats.append(seat)

    def tick(self, kind: Tick) -> Ended:
        """One batch through the model, and the step that follows from it."""
        table, groups = self.scheduler.select(kind, self.job.batch_size)
        rows, labels, targets, seats = upload(table, self.job.device)
        images = self.pool.gather(rows)
        if kind == Tick.VERIFY:
            return self.verify(images, self.pool.gather(seats), labels, table[3].tolist())
        known = list(self.losses)
        goal = objective([(known[loss], count) for loss, count in groups], labels, targets)
        gradient = None
        if kind == Tick.GRADIENT:
            logits, losses, gradient = gradient_pass(self.model, images, goal)
        else:
            logits, losses = forward_pass(self.model, images, goal)
        on_host = (values.cpu().contiguous().numpy() for values in (logits, losses))
        self.scheduler.absorb(self.stats.cpu().contiguous().numpy())
        ended, commands = self.scheduler.observe(*on_host)
        self.stats = self.pool.step(commands, gradient)
        return ended

    def verify(self, points: Tensor, clean: Tensor, labels: Tensor, seats: list[int]) -> Ended:
        """Judge candidates on the user's model. A rejected or thin one's runs go on."""
        with torch.no_grad():
            verdicts = judge(self.model(points.clone()), labels).cpu().numpy()
        if not is_feasible(points, clean, self.job.eps).all():
            raise RobfastError("a candidate left the ball; run `robfast selftest` and report it")
        for seat, verdict, point in zip(seats, verdicts.tolist(), points.cpu(), strict=True):
            self.seated[seat][1].offer(point, verdict)
        settled = verdicts == Verdict.BROKEN
        ended = self.scheduler.resume(settled)
        for row in np.flatnonzero(settled):
            self.release(seats[row])
        return ended

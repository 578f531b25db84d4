"""The engine's loop: refill the pool, run the fullest kind of tick, hand out what has finished."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import Outcome, Problem, Scheduler, Stat, Tick
from robfast.attacks.run import Attack, Sample, Search
from robfast.engine.job import Job, Models, Record
from robfast.engine.passes import Objective, forward_pass, gradient_pass
from robfast.engine.pool import Pool
from robfast.engine.transfer import Arrival, download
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
        self,
        models: Models,
        images: Tensor,
        labels: Tensor,
        logits: Tensor,
        ids: list[int],
        job: Job,
    ) -> None:
        self.models, self.images, self.job = models, images, job
        classes = logits.shape[1]
        shelves = max(attack.shelves(classes) for attack in job.attacks)
        while True:
            # While samples wait, a slot per row and kind of tick leaves one kind a full batch.
            slots = max(
                min(len(ids) * shelves, (5 if models.blur else 3) * job.batch.rows), shelves
            )
            try:
                self.pool = Pool(
                    slots, images.shape[1:], shelves, job.device, job.backend, job.seed
                )
                break
            except (RuntimeError, MemoryError) as error:
                job.batch.halve(error, job.batch.rows)
        height, width = (1, *images.shape[1:])[-2:]
        eps = float32_below(job.eps)
        problem = Problem(classes, height, width, eps, 0, 1, models.blur, job.seed)
        self.scheduler = Scheduler(slots, shelves, problem)
        self.stats = torch.empty(0, len(Stat), device=job.device)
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
            ids = upload(np.array([sample.id for sample in samples]), self.images.device)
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
        search, record = self.seated[seat]
        if outcomes and not record.had_slope:
            record.had_slope = any(outcome.promised > 0 for outcome in outcomes)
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
            return self.settle(table[3].tolist(), *arrival())
        # The backward pass is queued behind this copy, and hides the host's work until the next.
        logits, losses, stats = arrival()
        self.scheduler.absorb(stats)
        ended, commands = self.scheduler.observe(logits, losses)
        self.stats = self.pool.step(commands, gradient)
        return ended

    def launch_search(
        self, kind: Tick, table: NDArray[np.int64], groups: list[tuple[int, int]]
    ) -> tuple[Arrival, Tensor | None]:
        rows, labels, targets, _ = upload(table, self.job.device).unbind()
        known, images = list(self.losses), self.pool.gather(rows)
        goal = Objective([(known[loss], count) for loss, count in groups], labels, targets)
        model = self.models.search if kind in (Tick.GRADIENT, Tick.FORWARD) else self.models.own
        if kind in (Tick.FORWARD, Tick.EXACT_FORWARD):
            return download(*forward_pass(model, images, goal), self.stats), None
        logits, losses, backward = gradient_pass(model, images, goal)
        return download(logits, losses, self.stats), backward()

    def launch_verification(self, table: NDArray[np.int64]) -> Arrival:
        rows, labels, _, seats = upload(table, self.job.device).unbind()
        points = self.pool.gather(rows)
        with torch.no_grad():
            verdicts = judge(self.models.own(points.clone()), labels)
        return download(
            verdicts, is_feasible(points, self.pool.gather(seats), self.job.eps), points
        )

    def settle(
        self, seats: list[int], verdicts: NDArray[Any], feasible: NDArray[Any], points: NDArray[Any]
    ) -> Ended:
        """Keep the verified candidates. The runs of a rejected or thin one go on."""
        if not feasible.all():
            raise RobfastError("a candidate left the ball; run `robfast selftest` and report it")
        for seat, verdict, point in zip(seats, verdicts.tolist(), points, strict=True):
            self.seated[seat][1].offer(torch.from_numpy(point), verdict)
        settled = verdicts == Verdict.BROKEN
        ended = self.scheduler.resume(settled)
        for row in np.flatnonzero(settled):
            self.release(seats[row])
        return ended

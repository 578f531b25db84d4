"""The engine's loop: refill the pool, run the fullest kind of tick, hand out what has finished."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from robfast._core import Outcome, Scheduler, Tick
from robfast.attacks.run import Attack, Sample, Search
from robfast.engine.job import Job, Record
from robfast.engine.passes import Model, forward_pass, gradient_pass, objective
from robfast.engine.pool import Pool
from robfast.errors import RobfastError
from robfast.kernels.table import upload
from robfast.losses import Loss
from robfast.verdict import Verdict, is_feasible, judge

TICKS = tuple(Tick)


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
        # While samples wait, so many slots leave at least one kind of tick a full batch.
        slots = min(len(ids), len(TICKS) * job.batch_size)
        shelves = max(attack.shelves for attack in job.attacks)
        self.pool = Pool(slots, images.shape[1:], shelves, job.device, job.backend, job.seed)
        self.scheduler = Scheduler(slots, logits.shape[1], shelves, float32_below(job.eps), 0, 1)
        label_of, logits_of = labels.tolist(), logits.numpy()
        self.waiting = (Sample(i, label_of[i], logits_of[i].tolist()) for i in ids)
        self.free = list(range(slots))
        self.live: dict[int, tuple[Search, Record]] = {}
        self.losses: dict[Loss, int] = {}
        self.finished: list[Record] = []

    def __iter__(self) -> Iterator[list[Record]]:
        """Yields the records of the samples that each tick finishes."""
        gradient = None
        while True:
            self.refill()
            self.pool.step(self.scheduler.take_commands(), gradient)
            finished, self.finished = self.finished, []
            yield finished
            if not self.live:
                return
            counts = self.scheduler.waiting()
            gradient = self.tick(TICKS[counts.index(max(counts))])

    def refill(self) -> None:
        # An attack may yield no run, which frees the slot again.
        while samples := list(islice(self.waiting, len(self.free))):
            slots = [self.free.pop() for _ in samples]
            ids = torch.tensor([sample.id for sample in samples], device=self.images.device)
            self.pool.load(slots, self.images.index_select(0, ids))
            for slot, sample in zip(slots, samples, strict=True):
                self.scheduler.admit(slot, sample.id, sample.label)
                self.live[slot] = chain(self.job.attacks, sample), Record(sample.id)
                self.next_run(slot, None)

    def next_run(self, slot: int, outcome: Outcome | None) -> None:
        search, record = self.live[slot]
        try:
            plan, *where = next(search) if outcome is None else search.send(outcome)
        except StopIteration:
            self.release(slot)
        else:
            loss = self.losses.setdefault(plan.loss, len(self.losses))
            self.scheduler.begin(slot, plan.compiled, loss, *where)  # type: ignore[arg-type]

    def release(self, slot: int) -> None:
        search, record = self.live.pop(slot)
        search.close()
        record.forwards, record.backwards = self.scheduler.passes(slot)
        self.finished.append(record)
        self.free.append(slot)

    def tick(self, kind: Tick) -> Tensor | None:
        """One batch through the model. Returns the gradient that the next step needs, if any."""
        table, groups = self.scheduler.select(kind, self.job.batch_size)
        rows, labels, targets, slots = upload(table, self.job.device)
        gradient = None
        if kind == Tick.VERIFY:
            ended = self.verify(rows, labels, slots, table[3].tolist())
        else:
            known = list(self.losses)
            goal = objective([(known[loss], count) for loss, count in groups], labels, targets)
            if kind == Tick.GRADIENT:
                logits, losses, gradient = gradient_pass(self.model, self.pool.gather(rows), goal)
            else:
                logits, losses = forward_pass(self.model, self.pool.gather(rows), goal)
            ended = self.scheduler.observe(*(t.cpu().contiguous().numpy() for t in (logits, losses)))
        for slot, outcome in ended:
            self.next_run(slot, outcome)
        return gradient

    def verify(
        self, rows: Tensor, labels: Tensor, slots: Tensor, slot_list: list[int]
    ) -> list[tuple[int, Outcome]]:
        """Judge candidates on the user's model. A rejected or thin one's run goes on."""
        points = self.pool.gather(rows)
        with torch.no_grad():
            verdicts = judge(self.model(points.clone()), labels).cpu().numpy()
        if not is_feasible(points, self.pool.gather(slots), self.job.eps).all():
            raise RobfastError("a candidate left the ball; run `robfast selftest` and report it")
        for slot, verdict, point in zip(slot_list, verdicts.tolist(), points.cpu(), strict=True):
            if verdict in (Verdict.THIN, Verdict.BROKEN):
                record = self.live[slot][1]
                record.adversarial, record.thin = point, verdict == Verdict.THIN
        settled = verdicts == Verdict.BROKEN
        ended = self.scheduler.resume(settled)
        for row in np.flatnonzero(settled):
            self.release(slot_list[row])
        return ended

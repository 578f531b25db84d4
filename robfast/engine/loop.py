"""The engine's loop. Each step schedules a batch, runs the model on it, and moves its points."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast._core import BatchKind, Outcome, Problem, Scheduler
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import RobfastError
from robfast.core.losses import Loss
from robfast.core.record import Record
from robfast.core.verdict import Verdict
from robfast.engine.fused_pass import fused_pass
from robfast.engine.job import Job
from robfast.engine.pool import Pool, pool_size
from robfast.engine.searches import CleanScores, Searches
from robfast.engine.tracer import Seen, Tracer
from robfast.kernels.table import COLUMNS, upload
from robfast.model.passes import Losses, forward_pass, gradient_pass, mean_pass
from robfast.model.runner import ModelRunner

KINDS = tuple(BatchKind)
TUNED_KINDS = BatchKind.GRADIENT, BatchKind.FORWARD
GRADIENT_KINDS = BatchKind.GRADIENT, BatchKind.EXACT_GRADIENT
FORWARD_KINDS = BatchKind.FORWARD, BatchKind.EXACT_FORWARD
Ended: TypeAlias = list[tuple[int, list[Outcome]]]  # by sample slot
Arrival: TypeAlias = Callable[[], list[NDArray[Any]]]


def download(*tensors: Tensor) -> Arrival:
    """Start copying to the host. The function returned waits for these copies, and not for the
    work queued after them. It is the only wait in an engine step."""
    device = tensors[0].device
    if device.type != "cuda":
        return lambda: [tensor.contiguous().cpu().numpy() for tensor in tensors]
    # A non-blocking copy to the host goes to pinned memory.
    copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
    arrived = torch.cuda.current_stream(device).record_event()

    def wait() -> list[NDArray[Any]]:
        arrived.synchronize()
        return [copy.numpy() for copy in copies]

    return wait


class Batch(NamedTuple):
    """The scheduler's choice for one step."""

    kind: BatchKind
    table: NDArray[np.int64]  # four rows: rows of the pool, own columns, targets, sample slots
    losses: list[tuple[Loss, int]]  # each takes the next so many rows


class Engine:
    """Attacks the records' samples, whose clean images have these scores."""

    def __init__(
        self,
        job: Job,
        model: ModelRunner,
        backend: str,
        clean: CleanScores,
        records: Iterable[Record],
    ) -> None:
        self.job, self.model, shape = job, model, model.source.shape
        is_squashed = model.exact.smoothing.is_squashed
        self.columns = len(next(iter(clean.values()))) // (1 + is_squashed)
        shelves = max(attack.shelves_in(job.threat.norm, self.columns) for attack in job.attacks)

        def allocate(rows: int) -> tuple[Pool, Tracer | None]:
            # While samples wait, a run slot per row and kind of batch leaves one kind a full batch.
            size = pool_size((5 if model.exact_below else 3) * rows, shelves, len(clean))
            pool = Pool(job, size, shape, model.device, backend)
            return pool, Tracer(pool) if job.trace else None

        self.pool, self.tracer = model.batch.fitting(allocate)
        ball, (height, width) = self.pool.ball, (1, *shape)[-2:]
        # Soft slopes widen with a run's radius, unless its pixels go all the way in any case.
        calibrated = 0 if job.threat.is_discrete else model.calibrated_radius(job.threat)
        problem = Problem(
            *(self.columns, height, width, ball.norm, ball.eps, ball.low, ball.high),
            *(calibrated, model.exact_below, job.seed),
        )
        self.scheduler = Scheduler(*self.pool.size, problem)
        self.searches = Searches(job, model, self.pool, self.scheduler, clean, records)
        is_plain = job.objective is WRONG_CLASS and not (is_squashed or job.threat.region)
        self.fused = model.fused if is_plain and not self.tracer else None
        self.stats = torch.empty(0, COLUMNS, device=model.device)  # of the last step's moves
        self.ended: Ended = []
        # A device works on the next batch meanwhile. The tracer takes starts and steps in turn.
        self.hides_host_work = model.device.type != "cpu" and not self.tracer

    def __iter__(self) -> Iterator[list[Record]]:
        """Yields the records of the samples that each step finishes."""
        while True:
            if not (self.hides_host_work and any(self.scheduler.waiting())):
                self.catch_up()
            finished, self.searches.finished = self.searches.finished, []
            yield finished
            if not self.searches.active:
                return
            self.step(self.next_kind())

    @property
    def few_rows(self) -> int:
        """So few are not worth a call of their own while other work waits."""
        return self.model.batch.rows // 8

    def takes_riders(self, kind: BatchKind) -> bool:
        """Whether the forward-only rows of the same precision go with this gradient batch."""
        if kind not in GRADIENT_KINDS:
            return False
        return self.scheduler.waiting()[kind + 1] <= self.few_rows

    def next_kind(self) -> BatchKind:
        """The one with most rows waiting. Candidates wait until they make a group."""
        counts = self.scheduler.waiting()
        if counts[BatchKind.VERIFY] <= self.few_rows and any(counts[: BatchKind.VERIFY]):
            counts[BatchKind.VERIFY] = 0
        for kind in GRADIENT_KINDS:
            if counts[kind] and counts[kind + 1] <= self.few_rows:
                counts[kind] += counts[kind + 1]
        return KINDS[counts.index(max(counts))]

    def catch_up(self) -> None:
        """The host's work: the attacks' next runs, and new samples."""
        ended, self.ended = self.ended, []
        for slot, outcomes in ended:
            self.searches.next_runs(slot, outcomes)
        self.searches.admit()
        self.searches.shelve_corners()
        if len(starts := self.scheduler.start_runs()):
            self.pool.step(starts)
            if self.tracer:
                self.tracer.start(starts)

    def step(self, kind: BatchKind) -> None:
        waiting = sum(self.scheduler.waiting()[kind : kind + 1 + self.takes_riders(kind)])
        batch, arrival, gradient = self.model.batch.fitting(partial(self.launch, kind), waiting)
        if self.hides_host_work:
            self.catch_up()
        if kind == BatchKind.VERIFY:
            self.ended = self.settle(batch.table[3].tolist(), arrival())
            return
        # The backward pass is queued behind this copy, and hides the scheduler's work.
        scores, losses, stats = arrival()
        self.scheduler.absorb(stats)
        self.ended, commands = self.scheduler.observe(scores, losses)
        if self.tracer:
            seen = Seen(batch.table[0], batch.table[1], scores, losses)
            self.stats = self.tracer.step(self.scheduler, seen, commands, gradient)
        else:
            self.stats = self.pool.step(commands, gradient)

    def launch(self, kind: BatchKind, rows: int) -> tuple[Batch, Arrival, Tensor | None]:
        """Takes up to so many waiting rows, and queues the model's passes on them."""
        table, groups = self.scheduler.select(kind, rows, bool(self.fused), self.takes_riders(kind))
        batch = Batch(kind, table, [(self.searches.losses[i], n) for i, n in groups])
        try:
            if kind == BatchKind.VERIFY:
                return batch, self.launch_verification(batch), None
            with self.model.precision(is_exact=kind not in TUNED_KINDS):
                return batch, *self.launch_search(batch)
        except BaseException:
            self.scheduler.put_back()
            raise

    def uploaded(self, batch: Batch) -> tuple[Tensor, ...]:
        """The table's four rows, and the samples' ids."""
        table = np.concatenate([batch.table, self.searches.ids[batch.table[3:]]])
        return upload(table, self.model.device).unbind()

    def launch_search(self, batch: Batch) -> tuple[Arrival, Tensor | None]:
        is_tuned, is_forward = batch.kind in TUNED_KINDS, batch.kind in FORWARD_KINDS
        if self.fused and is_tuned:
            soft = None if is_forward else self.scheduler.widths()[:, 0]
            points = self.pool.points.numpy()
            *found, slopes = fused_pass(self.fused, points, batch.table, batch.losses, soft)
            arrived: list[Any] = [*found, self.stats.numpy()]
            return lambda: arrived, None if slopes is None else torch.from_numpy(slopes)
        (rows, columns, targets, slots, ids), widths = self.uploaded(batch), None
        if self.model.takes_widths:
            widths = upload(self.scheduler.widths()[:, 0], self.model.device)
        model = self.model.search(widths, columns, ids, is_exact=not is_tuned)
        images, losses = self.pool.images(slots, rows), Losses(batch.losses, columns, targets)
        if self.model.draws > 1:
            scores, values, backward = mean_pass(
                model, images, losses, self.model.draws, is_forward
            )
        elif is_forward:
            (scores, values), backward = forward_pass(model, images, losses), None
        else:
            scores, values, backward = gradient_pass(model, images, losses)
        arrival = download(scores[:, : self.columns], values, self.stats)
        return arrival, None if backward is None else self.pool.ball.gradient(slots, backward())

    def launch_verification(self, batch: Batch) -> Arrival:
        rows, columns, _, slots, ids = self.uploaded(batch)
        points, clean = self.pool.examples(slots, rows), self.pool.clean_images(slots)
        with torch.no_grad():
            outputs = self.model.judge(points.clone())
            verdicts, scores = self.model.judged(outputs, columns, ids)
            if any(self.model.callers_tf32):
                verdicts = self.model.confirmed(verdicts, points, columns, ids)
        distances = self.job.threat.distances(points, clean)
        allowed = self.job.threat.allows(points, clean, distances)
        return download(verdicts, allowed, points, scores.double(), distances, outputs.argmax(1))

    def settle(self, slots: list[int], arrived: list[NDArray[Any]]) -> Ended:
        """Keep the verified candidates. The runs of a rejected or thin one go on."""
        verdicts, allowed, points, scores, distances, chosen = arrived
        if not allowed.all():
            fix = "mend its `project`, which must round inwards"
            fix = "run `robfast selftest` and report it" if self.job.threat.kernel else fix
            raise RobfastError(f"a candidate left the ball of {self.job.threat}; {fix}")
        settled, goes_on = verdicts == Verdict.BROKEN, self.job.trace == "full"
        for row, active in enumerate(map(self.searches.active.__getitem__, slots)):
            point = torch.from_numpy(points[row])
            seen = int(verdicts[row]), scores[row].tolist(), float(distances[row]), int(chosen[row])
            active.record.offer(point, *seen, active.attack)
            active.record.forwards += any(self.model.callers_tf32)
            clean = self.searches.clean[active.record.id][: self.columns]
            settled[row] &= self.job.stop_rule.is_clear(active.record.margin, clean)
        ended = self.scheduler.resume(settled, goes_on)
        for slot in compress(slots, settled):
            if goes_on:  # what the attack notes from here on is not about the verdict
                record = self.searches.active[slot].record
                record.notes = set(record.notes)
            else:
                self.searches.release(slot)
        return ended

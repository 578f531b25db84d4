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
from robfast.core.losses import Loss
from robfast.core.record import Record
from robfast.core.threat import left_the_ball
from robfast.core.verdict import Verdict
from robfast.engine.fused_pass import fused_pass
from robfast.engine.job import Job
from robfast.engine.pool import Pool, pool_size
from robfast.engine.searches import CleanScores, Searches, picture_size
from robfast.engine.tracer import Seen, Tracer
from robfast.kernels.cpu.network import Network
from robfast.kernels.table import COLUMNS, upload
from robfast.model.passes import Losses, forward_pass, gradient_pass, mean_pass
from robfast.search.search_model import SearchModel

KINDS = tuple(BatchKind)
TUNED_KINDS = BatchKind.GRADIENT, BatchKind.FORWARD
# Under reduced precision, samples wait for these and go on. Each is due after so many steps.
CHECKING_KINDS = BatchKind.EXACT_FORWARD, BatchKind.VERIFY
LONGEST_WAIT = 4
FORWARD_KINDS = BatchKind.FORWARD, BatchKind.EXACT_FORWARD
# For each kind of gradient batch, the forward-only rows of its precision, which may ride with it.
RIDERS = {BatchKind.GRADIENT: BatchKind.FORWARD, BatchKind.EXACT_GRADIENT: BatchKind.EXACT_FORWARD}
Ended: TypeAlias = list[tuple[int, list[Outcome]]]  # by sample slot
Arrival: TypeAlias = Callable[[], list[NDArray[Any]]]


def download(*tensors: Tensor) -> Arrival:
    """Start copying to the host. The function returned waits for these copies, and not for the
    work queued after them. An engine step waits in no other way."""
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

    @property
    def sample_slots(self) -> NDArray[np.int64]:
        return self.table[3, :]


class Engine:
    """Attacks the records' samples, whose clean images have these scores."""

    def __init__(
        self,
        job: Job,
        model: SearchModel,
        backend: str,
        clean: CleanScores,
        records: Iterable[Record],
    ) -> None:
        self.job = job
        self.model = model
        self.judge = model.judge
        self.device = model.judge.device
        self.columns = model.own_columns(len(next(iter(clean.values()))))

        self.pool = self.judge.batch.fitting(partial(self.new_pool, backend, len(clean)))
        self.tracer = Tracer(self.pool) if job.trace else None
        self.scheduler = Scheduler(*self.pool.size, self.problem())
        self.searches = Searches(job, model, self.pool, self.scheduler, clean, records)

        is_plain = job.objective is WRONG_CLASS and not (model.is_squashed or job.threat.region)
        self.fused = model.fused if is_plain and not self.tracer else None
        self.stats = torch.empty(0, COLUMNS, device=self.device)  # of the last step's moves
        self.ended: Ended = []
        self.steps_waited = 0  # by the rows of the checking kinds
        # A device works on the next batch meanwhile. The tracer takes starts and steps in turn.
        self.hides_host_work = self.device.type != "cpu" and not self.tracer

    def new_pool(self, backend: str, samples: int, rows: int) -> Pool:
        """While samples wait, a run slot per row and kind of batch leaves one kind a full batch."""
        job = self.job
        kinds = len(KINDS) if self.model.exact_below else len(TUNED_KINDS) + 1
        shelves = max(attack.shelves_in(job.threat.norm, self.columns) for attack in job.attacks)
        size = pool_size(kinds * rows, shelves, samples)
        return Pool(job, size, self.judge.source.shape, self.device, backend)

    def problem(self) -> Problem:
        """What the scheduler must know of the job."""
        ball = self.pool.ball
        threat = self.job.threat
        # Soft slopes widen with a run's radius, unless its pixels go all the way in any case.
        calibrated_radius = 0 if threat.is_discrete else self.model.calibrated_radius(threat)
        height, width = picture_size(self.judge.source.shape)
        return Problem(
            classes=self.columns,
            height=height,
            width=width,
            norm=ball.norm,
            eps=ball.eps,
            low=ball.low,
            high=ball.high,
            calibrated=calibrated_radius,
            exact_below=self.model.exact_below,
            seed=self.job.seed,
        )

    def __iter__(self) -> Iterator[list[Record]]:
        """Yields the records of the samples that each step finishes."""
        while True:
            if not (self.hides_host_work and any(self.scheduler.waiting())):
                self.catch_up()
            yield self.searches.take_finished()
            if not self.searches.active:
                return
            kind = self.next_kind()
            self.count_wait(kind)
            self.step(kind)

    @property
    def few_rows(self) -> int:
        """So few are not worth a call of their own while other work waits."""
        return self.judge.batch.rows // 8

    def takes_riders(self, kind: BatchKind) -> bool:
        return kind in RIDERS and self.scheduler.waiting()[RIDERS[kind]] <= self.few_rows

    def next_kind(self) -> BatchKind:
        """The one with most rows waiting. Candidates wait until they make a group."""
        waiting = self.scheduler.waiting()
        checks = [kind for kind in CHECKING_KINDS if waiting[kind]]
        if checks and self.steps_waited >= LONGEST_WAIT:
            return checks[0]
        candidates = waiting[BatchKind.VERIFY]
        if candidates <= self.few_rows and candidates < sum(waiting):
            waiting[BatchKind.VERIFY] = 0
        for kind, riders in RIDERS.items():
            if waiting[kind] and waiting[riders] <= self.few_rows:
                waiting[kind] += waiting[riders]
        return max(KINDS, key=waiting.__getitem__)

    def count_wait(self, kind: BatchKind) -> None:
        """It is the longest searches that need checks in float32. If those waited for a group
        while batches have room, they would run after all the others."""
        waiting = self.scheduler.waiting()
        has_room = waiting[BatchKind.GRADIENT] < self.judge.batch.rows
        if not (self.model.exact_below and any(waiting[check] for check in CHECKING_KINDS)):
            self.steps_waited = 0
        elif has_room and kind not in CHECKING_KINDS:
            self.steps_waited += 1

    def catch_up(self) -> None:
        """The host's work: the attacks' next runs, and new samples."""
        ended = self.ended
        self.ended = []
        for slot, outcomes in ended:
            self.searches.next_runs(slot, outcomes)
        self.searches.admit()
        self.searches.shelve_corners()
        starts = self.scheduler.start_runs()
        if len(starts):
            self.pool.step(starts)
            if self.tracer:
                self.tracer.start(starts)

    def step(self, kind: BatchKind) -> None:
        waiting = self.scheduler.waiting()
        rows = waiting[kind] + (waiting[RIDERS[kind]] if self.takes_riders(kind) else 0)
        batch, arrival, gradient = self.judge.batch.fitting(partial(self.launch, kind), rows)
        if self.hides_host_work:
            self.catch_up()
        if kind == BatchKind.VERIFY:
            self.ended = self.settle(batch.sample_slots.tolist(), arrival())
            return
        # The backward pass is queued behind this copy, and hides the scheduler's work.
        scores, losses, stats = arrival()
        self.scheduler.absorb(stats)
        self.ended, commands = self.scheduler.observe(scores, losses)
        if self.tracer:
            pool_rows, columns, _, _ = batch.table
            seen = Seen(pool_rows, columns, scores, losses)
            self.stats = self.tracer.step(self.scheduler, seen, commands, gradient)
        else:
            self.stats = self.pool.step(commands, gradient)

    def launch(self, kind: BatchKind, rows: int) -> tuple[Batch, Arrival, Tensor | None]:
        """Takes up to so many waiting rows, and queues the model's passes on them."""
        table, groups = self.scheduler.select(kind, rows, bool(self.fused), self.takes_riders(kind))
        losses = [(self.searches.losses[number], count) for number, count in groups]
        batch = Batch(kind, table, losses)
        try:
            if kind == BatchKind.VERIFY:
                return batch, self.launch_verification(batch), None
            if self.fused and kind in TUNED_KINDS:
                arrival, gradient = self.run_fused(self.fused, batch)
            else:
                with self.model.precision(is_exact=kind not in TUNED_KINDS):
                    arrival, gradient = self.launch_search(batch)
            return batch, arrival, gradient
        except BaseException:
            self.scheduler.put_back()
            raise

    def uploaded(self, batch: Batch) -> tuple[Tensor, ...]:
        """The table's four rows, and the samples' ids."""
        ids = self.searches.ids[batch.sample_slots]
        return upload(np.concatenate([batch.table, ids[None]]), self.device).unbind()

    def run_fused(self, network: Network, batch: Batch) -> tuple[Arrival, Tensor | None]:
        widths = None if batch.kind in FORWARD_KINDS else self.scheduler.widths()[:, 0]
        points = self.pool.points.numpy()
        scores, losses, gradient = fused_pass(network, points, batch.table, batch.losses, widths)
        arrived: list[Any] = [scores, losses, self.stats.numpy()]
        return lambda: arrived, None if gradient is None else torch.from_numpy(gradient)

    def launch_search(self, batch: Batch) -> tuple[Arrival, Tensor | None]:
        is_forward = batch.kind in FORWARD_KINDS
        rows, columns, targets, slots, ids = self.uploaded(batch)
        widths = None
        if self.model.takes_widths:
            widths = upload(self.scheduler.widths()[:, 0], self.device)
        scorer = self.model.scorer(widths, columns, ids, is_exact=batch.kind not in TUNED_KINDS)
        images = self.pool.images(slots, rows)
        losses = Losses(batch.losses, columns, targets)

        backward = None
        if self.model.draws > 1:
            draws = self.model.draws
            scores, values, backward = mean_pass(scorer, images, losses, draws, is_forward)
        elif is_forward:
            scores, values = forward_pass(scorer, images, losses)
        else:
            scores, values, backward = gradient_pass(scorer, images, losses)
        arrival = download(scores[:, : self.columns], values, self.stats)
        if backward is None:
            return arrival, None
        gradient = self.model.weighted(backward(), values, self.job.threat)
        return arrival, self.pool.ball.gradient(slots, gradient)

    def launch_verification(self, batch: Batch) -> Arrival:
        rows, columns, _, slots, ids = self.uploaded(batch)
        points = self.pool.images(slots, rows)
        clean = self.pool.clean_images(slots)
        with torch.no_grad():
            if any(self.judge.callers_tf32):
                outputs, rounded = self.strict_and_rounded(points, batch.sample_slots)
                verdicts, scores = self.judge.judged(outputs, columns, ids)
                verdicts = self.judge.confirmed(verdicts, rounded, columns, ids)
            else:
                outputs = self.judge.model(points.clone())
                verdicts, scores = self.judge.judged(outputs, columns, ids)
        distances = self.job.threat.distances(points, clean)
        allowed = self.job.threat.allows(points, clean, distances)
        return download(verdicts, allowed, points, scores.double(), distances, outputs.argmax(1))

    def strict_and_rounded(self, points: Tensor, slots: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """The outputs in strict float32 where a verdict needs that, and in the caller's TF32."""
        judge = self.judge
        with judge.callers_tf32.allowed():
            rounded = judge.model(points.clone()).clone()
        narrow = np.arange(len(points))
        if judge.probe.tf32_doubt is not None:
            (is_narrow,) = download(judge.needs_strict_pass(rounded))()
            narrow = narrow[is_narrow]
        if not len(narrow):
            return rounded, rounded
        rows = upload(narrow, self.device)
        strict = rounded.index_copy(0, rows, judge.model(points[rows]))
        for slot in slots[narrow].tolist():
            self.searches.active[slot].record.forwards += 1
        return strict, rounded

    def settle(self, slots: list[int], arrived: list[NDArray[Any]]) -> Ended:
        """Keep the verified candidates. The runs of a rejected or thin one go on."""
        verdicts, allowed, points, scores, distances, chosen = arrived
        if not allowed.all():
            raise left_the_ball(self.job.threat)
        is_settled = verdicts == Verdict.BROKEN
        for row, slot in enumerate(slots):
            active = self.searches.active[slot]
            record = active.record
            record.offer(
                point=torch.from_numpy(points[row]),
                verdict=int(verdicts[row]),
                scores=scores[row].tolist(),
                distance=float(distances[row]),
                chosen=int(chosen[row]),
                attack=active.attack,
            )
            clean = self.searches.clean[record.id][: self.columns]
            is_settled[row] &= self.job.stop_rule.is_clear(record.margin, clean)

        goes_on = self.job.trace == "full"
        ended = self.scheduler.resume(is_settled, goes_on)
        for slot in compress(slots, is_settled):
            if goes_on:  # what the attack notes from here on is not about the verdict
                record = self.searches.active[slot].record
                record.notes = set(record.notes)
            else:
                self.searches.release(slot)
        return ended

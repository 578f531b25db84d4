"""Copies of the model compete on a few of the job's samples. The fastest faithful one leads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from robfast.core.errors import first_line
from robfast.core.threat import Threat
from robfast.model.precision import NO_TF32, Tf32
from robfast.search.search_model import SearchModel
from robfast.tuning.cuda_graphs import Graphs
from robfast.tuning.fused_copy import FusedCopy
from robfast.tuning.lowering import NotFusible
from robfast.tuning.options import Tuning
from robfast.tuning.search_copy import Copy, SearchCopy, new_copy
from robfast.tuning.trial import Trial

PASSES_PER_TRIAL_ROW = 200
USUAL_HALF_SHARE = 0.4  # of float32's time, where half precision is not timed
CHECKED_ROWS = 8  # in a trial that is not timed
MOST_EXACT_ROWS = 32  # few samples are near the boundary at once
ERRORS_IN_DOUBT = 4  # a margin within so many of the copy's largest errors needs float32


class Contest:
    """For a job of so many `passes` and `seconds`."""

    def __init__(
        self,
        search: SearchModel,
        ids: Sequence[int],
        threat: Threat,
        passes: int,
        seconds: float,
        is_pinned: bool,
    ) -> None:
        self.search = search
        self.judge = search.judge
        self.batch = search.judge.batch
        self.is_pinned = is_pinned
        first_ids = list(ids[: self.batch.rows])
        self.images = self.judge.source.read(first_ids)
        self.labels = self.judge.source.labels[first_ids]
        self.eps = threat.typical_change(self.judge.source.shape)
        self.timed_rows = max(passes // PASSES_PER_TRIAL_ROW, 2)
        self.trials: dict[int, Trial] = {}  # by their number of rows
        self.skipped: list[str] = []

        self.leader: Copy | None = None  # None is the model itself
        self.seconds = seconds  # that the job would take on the leader
        self.error = 0.0  # the leader's, as a share of the largest logit
        self.tf32 = NO_TF32
        self.captured: Graphs | None = None

    @property
    def tuning(self) -> Tuning:
        return self.leader.tuning if self.leader else Tuning.OFF

    @property
    def exact_below(self) -> float:
        """Under this share of the largest logit, a margin is within the search's rounding."""
        return ERRORS_IN_DOUBT * self.error if self.is_reduced(self.tuning) else 0

    def is_reduced(self, tuning: Tuning) -> bool:
        return tuning.dtype is not None or any(self.tf32)

    def winner(self) -> SearchModel:
        if isinstance(self.leader, SearchCopy) and self.leader.graphs:
            self.batch.holders.add(self.leader.graphs)
            self.leader.graphs.passes = self.judge.passes  # it may be an earlier call's
        return replace(
            self.search,
            tuned=self.leader,
            fused=self.leader.network if isinstance(self.leader, FusedCopy) else None,
            captured=self.captured,
            tf32=self.tf32,
            exact_below=self.exact_below,
        )

    @contextmanager
    def skipping(self, what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's model, a compiler or a driver can fail in any way
            if self.is_pinned or not isinstance(error, NotFusible):
                self.skipped.append(f"{what}: {first_line(error)}")

    def tiled(self, rows: Tensor, count: int) -> Tensor:
        return rows[torch.arange(count, device=rows.device) % len(rows)].to(self.judge.device)

    def trial(self, tuning: Tuning, is_timed: bool) -> Trial:
        rows = min(self.timed_rows, self.batch.rows)
        if Tuning.COMPILE in tuning:  # compiled code may run on a full batch alone
            rows = self.batch.rows
        elif not is_timed:
            rows = min(rows, CHECKED_ROWS)
        if rows not in self.trials:
            self.trials[rows] = Trial(
                model=self.search.exact,
                images=self.tiled(self.images, rows),
                labels=self.tiled(self.labels, rows),
                eps=self.eps,
                passes=self.judge.passes,
                comparable=partial(self.judge.with_same_draws, seed=0),
            )
        return self.trials[rows]

    def try_tf32(self, tf32: Tf32) -> None:
        trial = self.trial(Tuning.OFF, is_timed=False)
        with tf32.allowed():
            self.error = trial.check(trial.model, is_reduced=True)
        self.tf32 = tf32

    def enter(self, model: nn.Module, tuning: Tuning, saving: float | None = 0) -> None:
        """A faithful copy with this tuning takes the lead, if it saves this share of the time.
        Without a `saving` it is not timed. When memory runs out, the batch is halved."""

        def compete(rows: int) -> None:
            self.trials = {size: trial for size, trial in self.trials.items() if size <= rows}
            self.compete(model, tuning, saving)

        if tuning.dtype and Tuning.AUTOCAST not in tuning and self.tuning.dtype is None:
            # The model's code may mix in float32 tensors, or need float32 in some layer.
            with suppress(Exception):
                self.batch.fitting(compete)
                return
            tuning |= Tuning.AUTOCAST
        with self.skipping(tuning):
            self.batch.fitting(compete)

    def compete(self, model: nn.Module, tuning: Tuning, saving: float | None) -> None:
        with self.tf32.allowed():
            copy = self.new_copy(model, tuning)
        trial = self.trial(tuning, is_timed=saving is not None)
        share_of_time = 1.0
        with self.tf32.allowed():
            error = trial.check(copy, self.is_reduced(tuning))
            if saving is not None:
                share_of_time = trial.seconds(copy) / trial.seconds(self.leader or trial.model)
            elif tuning.dtype and not self.tuning.dtype:
                share_of_time = USUAL_HALF_SHARE
        if share_of_time <= 1 - (saving or 0):
            self.leader = copy
            self.error = error
            self.seconds *= share_of_time

    def new_copy(self, model: nn.Module, tuning: Tuning) -> Copy:
        needs_full_batch = tuning & (Tuning.COMPILE | Tuning.GRAPHS)
        images = self.tiled(self.images, self.batch.rows if needs_full_batch else 2)
        if isinstance(self.leader, SearchCopy) and tuning == self.tuning | Tuning.GRAPHS:
            return self.leader.with_graphs(images, self.judge.passes)
        copy = new_copy(model, images, tuning, self.search.exact.smoothing, self.judge.passes)
        self.judge.passes.add(2)
        return copy

    def enter_again(self, model: nn.Module, kept: Copy) -> None:
        """An earlier call's copy takes the model's present weights, and leads if it is faithful."""
        with self.skipping("the kept copy"):
            trial = self.trial(kept.tuning, is_timed=False)
            images = self.tiled(self.images, 2)
            kept.refresh(model, images, self.search.exact.smoothing)
            self.judge.passes.add(len(images))
            with self.tf32.allowed():
                self.error = trial.check(kept, self.is_reduced(kept.tuning))
            self.leader = kept

    def capture_exact(self) -> None:
        """The model itself, for samples near the boundary. It is borrowed, so no call keeps it."""
        smoothed = self.search.exact
        images = self.tiled(self.images, min(MOST_EXACT_ROWS, self.batch.rows))
        graphs = Graphs(smoothed.__call__, images, smoothed.smoothing, self.judge.passes)
        self.trial(Tuning.OFF, is_timed=False).check(graphs, is_reduced=False)
        self.batch.holders.add(graphs)
        self.captured = graphs

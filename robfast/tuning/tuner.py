"""Chooses the search copy, and keeps it for the next evaluation of the same model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from robfast._core import INSTRUCTION_SETS
from robfast.core.errors import first_line
from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.model.precision import NO_TF32, Tf32
from robfast.model.runner import ModelRunner
from robfast.tuning.fused_copy import FusedCopy
from robfast.tuning.lowering import NotFusible
from robfast.tuning.options import FUSED, Tuning, keeps_float32, parse_tuning, reduced_precisions
from robfast.tuning.search_copy import Copy, Graphs, Pass, SearchCopy, new_copy
from robfast.tuning.trial import Trial, Unfaithful

SHORTEST_TUNED_JOB = 0.1  # seconds
SHORTEST_TIMED_JOB = 30  # below this, a fused network is taken to be the fastest
FEWEST_TUNED_PASSES = 100
FEWEST_PASSES_ONCE = 300  # with fewer, a copy for one call costs what it saves
PASSES_PER_TRIAL_ROW = 200
CHECKED_ROWS = 8  # in a trial that is not timed
MOST_NATIVE_WEIGHTS = 10**8  # Winograd's forward and backward filters take eight times the memory
# What compiling takes in seconds, and the share of a job that it usually saves.
COMPILE_BASE, COMPILE_PER_LAYER, COMPILE_SAVING = 10, 0.2, 0.15
# A graph saves launches in each engine step, however few its rows. Capturing all of them takes
# as many launches as about 70 steps do.
FEWEST_CAPTURED_STEPS = 150
LEAST_GPU_STEP = 1e-3  # seconds, without graphs
EXACT_BUCKETS = 8, 32  # few samples are near the boundary at once
LEAST_REDUCED_SAVING = 0.25  # of a pass's time, since rounding costs a little strength


class Tuner:
    def __init__(self, tune: str) -> None:
        self.pinned, self.keeps_float32 = parse_tuning(tune), keeps_float32(tune)
        self.copy: Copy | None = None
        self.error, self.steps = 0.0, 0
        self.permitted = self.tf32 = NO_TF32  # by the caller; by the trial too
        self.is_settled = False  # a trial has chosen, and `copy` is None if the model itself won
        self.skipped: list[str] = []
        self.passes = Passes()

    @property
    def tuning(self) -> Tuning:
        return self.copy.tuning if self.copy else Tuning.OFF

    @property
    def exact_below(self) -> float:
        """Under this share of the largest logit, a margin is within the search's rounding."""
        return 4 * self.error if self.is_reduced(self.tuning) else 0

    def is_reduced(self, tuning: Tuning) -> bool:
        return tuning.dtype is not None or any(self.tf32)

    def speed_up(
        self,
        model: ModelRunner,
        ids: Sequence[int],
        threat: Threat,
        passes: int,
        seconds: float,
        steps: int = 0,
    ) -> None:
        """Gives the model a faster copy, if a job of so many passes and seconds repays one. It
        takes so many engine `steps` at least, however large the batch."""
        self.skipped, self.tf32, model.callers_tf32 = [], NO_TF32, self.permitted
        self.steps = max(steps, passes // model.batch.rows)
        if model.device.type == "cuda":
            seconds = max(seconds, self.steps * LEAST_GPU_STEP)
        if not model.has_own_gradient:  # a copy would round otherwise at a bridged step
            self.copy, self.is_settled = None, False
            return
        is_short = seconds < SHORTEST_TUNED_JOB or passes < FEWEST_TUNED_PASSES
        wanted = not (is_short or self.is_settled) if self.pinned is None else self.pinned
        with self.trying(model, ids, threat, passes, seconds):
            if any(self.permitted) and passes >= FEWEST_TUNED_PASSES:
                with self.skipping("TF32"), suppress(Unfaithful):
                    self.try_tf32(self.permitted)
            if self.copy or wanted:
                with self.skipping("tuning"):
                    if isinstance(model.exact.model, nn.Module) and model.is_random:
                        self.tune_random(model.exact.model)
                    elif isinstance(model.exact.model, nn.Module):
                        self.tune(model.exact.model)
                    elif self.pinned or seconds > 1:
                        raise TypeError("the model is not an nn.Module, so it cannot be copied")
            if Tuning.GRAPHS in self.tuning and self.exact_below:
                with self.skipping("graphs in float32"):
                    model.captured = self.capture_exact()

    def speed_up_once(self, model: ModelRunner, threat: Threat, passes: int) -> None:
        """One batch has no time for a timed trial, and only a fused network is sure to win."""
        is_cpu = model.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        repays = is_cpu and passes >= FEWEST_PASSES_ONCE and INSTRUCTION_SETS > 1
        tuning = FUSED if self.pinned is None and repays else self.pinned
        if tuning and isinstance(model.exact.model, nn.Module):
            with self.trying(model, range(len(model.source)), threat, passes, seconds=0):
                self.attempt(model.exact.model, tuning, saving=None)

    @contextmanager
    def trying(
        self, model: ModelRunner, ids: Sequence[int], threat: Threat, passes: int, seconds: float
    ) -> Iterator[None]:
        """Holds the model for trials on these samples, and then gives it the winner."""
        self.smoothed, self.device, self.batch = model.exact, model.device, model.batch
        ids, source, self.passes = list(ids[: model.batch.rows]), model.source, model.passes
        self.images, self.labels = source.read(ids), source.labels[ids]
        self.comparable = model.comparable(seed=0)
        self.eps, self.seconds = threat.typical_change(source.shape), seconds
        self.rows, self.trials = max(passes // PASSES_PER_TRIAL_ROW, 2), dict[int, Trial]()
        try:
            yield
        finally:
            del self.smoothed, self.images, self.labels, self.trials, self.comparable
        model.tuned, model.tf32, model.exact_below = self.copy, self.tf32, self.exact_below
        model.fused = self.copy.network if isinstance(self.copy, FusedCopy) else None
        if isinstance(self.copy, SearchCopy) and self.copy.graphs:
            model.batch.holders.add(self.copy.graphs)

    @contextmanager
    def skipping(self, what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's model, a compiler or a driver can fail in any way
            if not (isinstance(error, NotFusible) and self.pinned is None):
                self.skipped.append(f"{what}: {first_line(error)}")

    def tiled(self, rows: Tensor, count: int) -> Tensor:
        return rows[torch.arange(count, device=rows.device) % len(rows)].to(self.device)

    def trial(self, tuning: Tuning, is_timed: bool) -> Trial:
        """Compiled code runs on a full batch alone."""
        rows = min(self.rows, self.batch.rows, self.rows if is_timed else CHECKED_ROWS)
        if Tuning.COMPILE in tuning:
            rows = self.batch.rows
        if rows not in self.trials:
            samples = self.tiled(self.images, rows), self.tiled(self.labels, rows)
            self.trials[rows] = Trial(
                self.smoothed, *samples, self.eps, self.passes, self.comparable
            )
        return self.trials[rows]

    def capture_exact(self) -> Graphs:
        """The model itself, for samples near the boundary. It is borrowed, so no call keeps it."""
        sizes = [min(size, self.batch.rows) for size in EXACT_BUCKETS]
        exact: Pass = self.smoothed.__call__  # torch would take the tuple for several models
        images = self.tiled(self.images, max(sizes))
        graphs = Graphs(dict.fromkeys(sizes, exact), exact, images, self.smoothed.smoothing)
        self.trial(Tuning.OFF, is_timed=False).check(graphs, is_reduced=False)
        self.batch.holders.add(graphs)
        return graphs

    def try_tf32(self, tf32: Tf32) -> None:
        trial = self.trial(Tuning.OFF, is_timed=False)
        with tf32.allowed():
            self.error, self.tf32 = trial.check(trial.model, is_reduced=True), tf32

    def attempt(self, model: nn.Module, tuning: Tuning, saving: float | None = 0) -> None:
        """Adopt a faithful copy with this tuning, if it saves this share of the time. Without a
        `saving` it is not timed. When memory runs out, the batch is halved."""

        def compete(rows: int) -> None:
            self.trials = {size: trial for size, trial in self.trials.items() if size <= rows}
            self.compete(model, tuning, saving)

        with self.skipping(tuning):
            self.batch.fitting(compete)

    def compete(self, model: nn.Module, tuning: Tuning, saving: float | None) -> None:
        trial, images = self.trial(tuning, saving is not None), self.tiled(self.images, 2)
        if tuning & (Tuning.COMPILE | Tuning.GRAPHS):
            images = self.tiled(self.images, self.batch.rows)
        with self.tf32.allowed():
            copy = new_copy(model, images, tuning, self.smoothed.smoothing)
            self.passes.add(2)
            error, share = trial.check(copy, self.is_reduced(tuning)), 1.0
            if saving is not None:
                share = trial.seconds(copy) / trial.seconds(self.copy or trial.model)
        if share <= 1 - (saving or 0):
            self.copy, self.error, self.seconds = copy, error, self.seconds * share

    def tune_random(self, model: nn.Module) -> None:
        """Only in ways that keep the model's own code, and so its draws. A copy must match the
        model under the same draws."""
        self.copy, skipped = None, list(self.skipped)
        for tuning in (Tuning.FROZEN | Tuning.CHANNELS_LAST, Tuning.FROZEN):
            if self.copy is None:
                self.attempt(model, tuning)
        self.skipped = skipped  # another layout may well draw in another order

    def tune(self, model: nn.Module) -> None:
        if kept := self.copy:
            self.copy = None
            with self.skipping("the kept copy"):
                trial = self.trial(kept.tuning, is_timed=False)
                kept.refresh(model, images := self.tiled(self.images, 2), self.smoothed.smoothing)
                self.passes.add(len(images))
                with self.tf32.allowed():
                    self.error, self.copy = trial.check(kept, self.is_reduced(kept.tuning)), kept
                return
        if self.pinned is None:
            self.choose(model)
            self.is_settled = not self.skipped or self.copy is not None
            return
        if self.pinned.dtype:
            self.batch.widen(self.device)
        simpler = self.pinned & ~(Tuning.COMPILE | Tuning.GRAPHS)
        for tuning in dict.fromkeys([self.pinned, simpler]):
            if self.copy is None:
                self.attempt(model, tuning, saving=None)

    def choose(self, model: nn.Module) -> None:
        """Each option in turn joins the best so far, and stays if it wins."""
        device, laid_out = self.device, Tuning.FROZEN | Tuning.CHANNELS_LAST
        weights = sum(parameter.numel() for parameter in model.parameters())
        forms = [laid_out, Tuning.FROZEN]
        if device.type == "cpu" and weights <= MOST_NATIVE_WEIGHTS:
            is_sure = self.seconds < SHORTEST_TIMED_JOB and INSTRUCTION_SETS > 1  # x86's vectors
            self.attempt(model, FUSED, saving=None if is_sure else 0)
            if self.copy and is_sure:
                return
            forms.insert(0, laid_out | Tuning.NATIVE)
        for tuning in forms:
            if self.copy is None:
                self.attempt(model, tuning)
        for precision in [] if self.keeps_float32 else reduced_precisions(device):
            if self.tuning.dtype is None:
                layout = laid_out if self.tuning in (Tuning.OFF, FUSED) else self.tuning & laid_out
                self.attempt(model, layout | precision, LEAST_REDUCED_SAVING)
        if self.tuning.dtype:
            self.batch.widen(device)
        layers = sum(1 for _ in model.modules())
        repays = self.seconds * COMPILE_SAVING > COMPILE_BASE + COMPILE_PER_LAYER * layers
        # Around robfast's own kernels, compiling only loses time.
        if repays and not self.tuning & (Tuning.NATIVE | Tuning.FUSED):
            self.attempt(model, self.tuning | Tuning.FROZEN | Tuning.COMPILE)
        if device.type == "cuda" and self.steps >= FEWEST_CAPTURED_STEPS:
            self.attempt(model, self.tuning | Tuning.FROZEN | Tuning.GRAPHS, saving=None)

"""Chooses the search copy, and keeps it for the next evaluation of the same model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robfast.core.errors import first_line
from robfast.model.view import PLAIN, Viewed
from robfast.tuning.options import Tuning, reduced_precisions
from robfast.tuning.search_copy import SearchCopy
from robfast.tuning.trial import Trial

SHORTEST_TUNED_JOB = 0.3  # seconds
FEWEST_TUNED_PASSES = 100
MOST_NATIVE_WEIGHTS = 10**8  # Winograd's forward and backward filters take eight times the memory
# What compiling takes in seconds, and the share of a job that it usually saves.
COMPILE_BASE, COMPILE_PER_LAYER, COMPILE_SAVING = 10, 0.2, 0.15
CAPTURE_SECONDS = 2
LEAST_REDUCED_SAVING = 0.25  # of a pass's time, since rounding costs a little strength


class Tuner:
    def __init__(self, pinned: Tuning | None) -> None:
        self.pinned = pinned
        self.copy: SearchCopy | None = None
        self.view, self.error = PLAIN, 0.0
        self.is_settled = False  # a trial has chosen, and `copy` is None if the model itself won
        self.skipped: list[str] = []
        self.forwards = self.backwards = 0

    @property
    def tuning(self) -> Tuning:
        return self.copy.tuning if self.copy else Tuning.OFF

    @property
    def exact_below(self) -> float:
        """Under this share of the largest logit, a margin is within the copy's rounding."""
        return 4 * self.error if self.tuning.dtype else 0

    def stand_down(self) -> None:
        """The search runs the model itself this time."""
        self.copy, self.is_settled, self.skipped = None, False, []

    def prepare(
        self,
        viewed: Viewed,
        images: Tensor,
        labels: Tensor,
        eps: float,
        device: torch.device,
        batch_size: int,
        passes: int,
        seconds: float,
    ) -> None:
        """`images` is up to a batch. The job is thought to take so many `passes` and `seconds`."""
        self.skipped, self.forwards, self.backwards = [], 0, 0
        model, self.view = viewed
        is_short = seconds < SHORTEST_TUNED_JOB or passes < FEWEST_TUNED_PASSES
        wanted = not (is_short or self.is_settled) if self.pinned is None else self.pinned
        if self.copy or wanted:
            self.images = images[torch.arange(batch_size) % len(images)].to(device)
            self.labels = labels[torch.arange(batch_size) % len(images)].to(device)
            self.eps, self.seconds, self.trials = eps, seconds, dict[int, Trial]()
            rows = batch_size if device.type != "cpu" else max(passes // 200, 2)
            with self.skipping("tuning"):
                if not isinstance(model, nn.Module):
                    raise TypeError("the model is not an nn.Module, so it cannot be copied")
                self.tune(model, min(rows, batch_size))
            self.forwards += sum(trial.forwards for trial in self.trials.values())
            self.backwards += sum(trial.backwards for trial in self.trials.values())
            del self.images, self.labels, self.trials

    @contextmanager
    def skipping(self, what: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's model, a compiler or a driver can fail in any way
            self.skipped.append(f"{what}: {first_line(error)}")

    def trial(self, model: nn.Module, tuning: Tuning, rows: int) -> Trial:
        if tuning & (Tuning.COMPILE | Tuning.GRAPHS):
            rows = len(self.images)
        if rows not in self.trials:
            viewed = Viewed(model, self.view)
            self.trials[rows] = Trial(viewed, self.images[:rows], self.labels[:rows], self.eps)
        return self.trials[rows]

    def attempt(
        self, model: nn.Module, tuning: Tuning, rows: int, must_win: bool, by: float = 0
    ) -> None:
        """Adopt a faithful copy with this tuning; if it must win, it saves the share `by`."""
        with self.skipping(tuning):
            trial = self.trial(model, tuning, rows)
            self.forwards += min(len(trial.images), 2)
            copy = SearchCopy(model, trial.images, tuning, self.view)
            error = trial.check(copy, tuning.dtype is not None)
            share = trial.seconds(copy) / trial.seconds(self.copy or trial.model) if must_win else 1
            if share <= 1 - by:
                self.copy, self.error, self.seconds = copy, error, self.seconds * share

    def tune(self, model: nn.Module, rows: int) -> None:
        if kept := self.copy:
            self.copy = None
            with self.skipping("the kept copy"):
                trial = self.trial(model, kept.tuning, rows)
                self.forwards += min(len(trial.images), 2)
                kept.refresh(model, trial.images, self.view)
                self.error, self.copy = trial.check(kept, kept.tuning.dtype is not None), kept
                return
        if self.pinned is None:
            self.choose(model, rows)
            self.is_settled = not self.skipped or self.copy is not None
        else:
            self.attempt(model, self.pinned, rows, must_win=False)
            simpler = self.pinned & ~(Tuning.COMPILE | Tuning.GRAPHS)
            if self.copy is None and simpler != self.pinned:
                self.attempt(model, simpler, rows, must_win=False)

    def choose(self, model: nn.Module, rows: int) -> None:
        """Each option in turn joins the best so far, and stays if it wins."""
        device = self.images.device
        laid_out = Tuning.FROZEN | Tuning.CHANNELS_LAST
        weights = sum(parameter.numel() for parameter in model.parameters())
        if device.type == "cpu" and weights <= MOST_NATIVE_WEIGHTS:
            self.attempt(model, laid_out | Tuning.NATIVE, rows, must_win=True)
        for tuning in (laid_out, Tuning.FROZEN):
            if self.copy is None:
                self.attempt(model, tuning, rows, must_win=True)
        for precision in reduced_precisions(device):
            if self.tuning.dtype is None:
                layout = (self.tuning or laid_out) & laid_out
                self.attempt(
                    model, layout | precision, rows, must_win=True, by=LEAST_REDUCED_SAVING
                )
        layers = sum(1 for _ in model.modules())
        repays = self.seconds * COMPILE_SAVING > COMPILE_BASE + COMPILE_PER_LAYER * layers
        if repays and Tuning.NATIVE not in self.tuning:  # around those kernels it only loses time
            self.attempt(model, self.tuning | Tuning.FROZEN | Tuning.COMPILE, rows, must_win=True)
        if device.type == "cuda" and self.seconds > CAPTURE_SECONDS:
            self.attempt(model, self.tuning | Tuning.FROZEN | Tuning.GRAPHS, rows, must_win=False)

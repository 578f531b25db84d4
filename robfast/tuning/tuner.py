"""Chooses which copies to try, and keeps the winner for the next evaluation of the same model."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn

from robfast._core import INSTRUCTION_SETS
from robfast.core.threat import Threat
from robfast.model.precision import NO_TF32
from robfast.search.search_model import SearchModel
from robfast.tuning.compiling import layers_to_compile
from robfast.tuning.contest import Contest
from robfast.tuning.options import FUSED, Tuning, keeps_float32, parse_tuning, reduced_precisions
from robfast.tuning.search_copy import Copy
from robfast.tuning.trial import Unfaithful

SHORTEST_TUNED_JOB = 0.1  # seconds
SHORTEST_TIMED_JOB = 30  # below this, a fused network is taken to be the fastest
FEWEST_TUNED_PASSES = 100
FEWEST_PASSES_ONCE = 300  # with fewer, a copy for one call costs what it saves
MOST_NATIVE_WEIGHTS = 10**8  # Winograd's forward and backward filters take eight times the memory
# What compiling takes in seconds, and the share of a job that it usually saves.
COMPILE_BASE = 10
COMPILE_PER_LAYER = 0.5
COMPILE_SAVING = 0.1
FEWEST_CAPTURED_STEPS = 50  # a graph saves launches in each engine step, however few its rows
FEWEST_LINEAR_WEIGHTS = 4 * 10**6  # for bf16 to be taken on a CPU without timing
LEAST_GPU_STEP = 1e-3  # seconds, without graphs
LEAST_REDUCED_SAVING = 0.25  # of a pass's time, since rounding costs a little strength
LAID_OUT = Tuning.FROZEN | Tuning.CHANNELS_LAST


class Tuner:
    def __init__(self, tune: str) -> None:
        self.pinned = parse_tuning(tune)
        self.keeps_float32 = keeps_float32(tune)
        self.copy: Copy | None = None
        self.is_settled = False  # a contest has chosen, and `copy` is None if the model itself won
        # Of the last contest.
        self.skipped: list[str] = []
        self.tf32 = NO_TF32
        self.exact_below = 0.0

    @property
    def tuning(self) -> Tuning:
        return self.copy.tuning if self.copy else Tuning.OFF

    def tuned(
        self,
        search: SearchModel,
        ids: Sequence[int],
        threat: Threat,
        passes: int,
        seconds: float,
        steps: int = 0,
    ) -> SearchModel:
        """With a faster copy, if a job of so many passes and seconds repays one. It takes so many
        engine `steps` at least, however large the batch."""
        judge = search.judge
        self.skipped = []
        if not search.has_own_gradient:  # a copy would round otherwise at a bridged step
            self.copy = None
            self.is_settled = False
            return search
        steps = max(steps, passes // judge.batch.rows)
        if judge.device.type == "cuda":
            seconds = max(seconds, steps * LEAST_GPU_STEP)

        contest = Contest(search, ids, threat, passes, seconds, is_pinned=self.pinned is not None)
        if any(judge.callers_tf32) and passes >= FEWEST_TUNED_PASSES:
            with contest.skipping("TF32"), suppress(Unfaithful):
                contest.try_tf32(judge.callers_tf32)
        if self.copy or self.wants_a_copy(passes, seconds):
            with contest.skipping("tuning"):
                self.enter_copies(contest, steps)
        if Tuning.GRAPHS in contest.tuning and contest.exact_below:
            with suppress(Exception):  # the model may wait for the device where its copy does not
                contest.capture_exact()
        return self.close(contest)

    def tuned_once(self, search: SearchModel, threat: Threat, passes: int) -> SearchModel:
        """One batch has no time for a timed trial, and only a fused network is sure to win."""
        judge = search.judge
        is_cpu = judge.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        repays = is_cpu and passes >= FEWEST_PASSES_ONCE and INSTRUCTION_SETS > 1
        tuning = FUSED if self.pinned is None and repays else self.pinned
        if not (tuning and isinstance(search.exact.model, nn.Module)):
            return search
        ids = range(len(judge.source))
        contest = Contest(search, ids, threat, passes, seconds=0, is_pinned=self.pinned is not None)
        contest.enter(search.exact.model, tuning, saving=None)
        return self.close(contest)

    def close(self, contest: Contest) -> SearchModel:
        self.copy = contest.leader
        self.skipped = contest.skipped
        self.tf32 = contest.tf32
        self.exact_below = contest.exact_below
        return contest.winner()

    def wants_a_copy(self, passes: int, seconds: float) -> bool:
        if self.pinned is not None:
            return bool(self.pinned)
        is_short = seconds < SHORTEST_TUNED_JOB or passes < FEWEST_TUNED_PASSES
        return not (is_short or self.is_settled)

    def enter_copies(self, contest: Contest, steps: int) -> None:
        model = contest.search.exact.model
        if not isinstance(model, nn.Module):
            if self.pinned or contest.seconds > 1:
                raise TypeError("the model is not an nn.Module, so it cannot be copied")
            return
        if contest.judge.is_random:
            self.copy = None
            enter_random(contest, model)
            return
        if self.copy:
            contest.enter_again(model, self.copy)
            self.copy = None  # so that one that has failed is freed before the next is made
        if contest.leader:
            return
        if self.pinned is not None:
            enter_pinned(contest, model, self.pinned)
            return
        self.enter_each(contest, model, steps)
        self.is_settled = not contest.skipped or contest.leader is not None

    def enter_each(self, contest: Contest, model: nn.Module, steps: int) -> None:
        """Each option in turn joins the best so far, and stays if it wins."""
        device = contest.judge.device
        precisions = [] if self.keeps_float32 else reduced_precisions(device)
        # On a GPU, a trial of a few rows would time the host.
        if device.type == "cuda" or is_mostly_linear(model):
            enter_half(contest, model, precisions, saving=None)
            if contest.leader is None:
                enter_float32(contest, model)
        else:
            is_short = contest.seconds < SHORTEST_TIMED_JOB
            enter_float32(contest, model)
            if not (contest.tuning == FUSED and is_short):
                enter_half(contest, model, precisions, LEAST_REDUCED_SAVING)
        if contest.tuning.dtype:
            contest.batch.widen(device)

        # Around robfast's own kernels, compiling only loses time.
        if not contest.tuning & (Tuning.NATIVE | Tuning.FUSED) and repays_compiling(contest, model):
            contest.enter(model, contest.tuning | Tuning.FROZEN | Tuning.COMPILE)
        if device.type == "cuda" and steps >= FEWEST_CAPTURED_STEPS:
            contest.enter(model, contest.tuning | Tuning.FROZEN | Tuning.GRAPHS, saving=None)


def count_weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def is_mostly_linear(model: nn.Module) -> bool:
    """As a large ViT, Swin or ConvNeXt is. No float32 form of theirs comes near half precision."""
    linear = sum(count_weights(layer) for layer in model.modules() if isinstance(layer, nn.Linear))
    return linear >= max(FEWEST_LINEAR_WEIGHTS, count_weights(model) / 2)


def enter_float32(contest: Contest, model: nn.Module) -> None:
    forms = [LAID_OUT, Tuning.FROZEN]
    if contest.judge.device.type == "cpu" and count_weights(model) <= MOST_NATIVE_WEIGHTS:
        is_sure = INSTRUCTION_SETS > 1 and contest.seconds < SHORTEST_TIMED_JOB
        contest.enter(model, FUSED, saving=None if is_sure else 0)
        forms.insert(0, LAID_OUT | Tuning.NATIVE)
    for tuning in forms:
        if contest.leader is None:
            contest.enter(model, tuning)


def enter_half(
    contest: Contest, model: nn.Module, precisions: list[Tuning], saving: float | None
) -> None:
    has_layout = contest.tuning not in (Tuning.OFF, FUSED)
    layout = contest.tuning & LAID_OUT if has_layout else LAID_OUT
    for precision in precisions:
        if contest.tuning.dtype is None:
            contest.enter(model, layout | precision, saving)


def repays_compiling(contest: Contest, model: nn.Module) -> bool:
    saved = contest.seconds * COMPILE_SAVING
    return saved > COMPILE_BASE + COMPILE_PER_LAYER * layers_to_compile(model)


def enter_random(contest: Contest, model: nn.Module) -> None:
    """Only in ways that keep the model's own code, and so its draws. A copy must match the model
    under the same draws."""
    skipped = list(contest.skipped)
    for tuning in (LAID_OUT, Tuning.FROZEN):
        if contest.leader is None:
            contest.enter(model, tuning)
    contest.skipped = skipped  # another layout may well draw in another order


def enter_pinned(contest: Contest, model: nn.Module, pinned: Tuning) -> None:
    if pinned.dtype:
        contest.batch.widen(contest.judge.device)
    costly = pinned & (Tuning.COMPILE | Tuning.GRAPHS)
    contest.enter(model, pinned & ~costly, saving=None)
    if costly and contest.leader:
        contest.enter(model, contest.tuning | costly, saving=None)

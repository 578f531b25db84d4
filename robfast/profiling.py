"""`profile`: what a forward and a gradient pass cost, by batch size and tuning."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from statistics import median, quantiles
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from robfast.core import losses
from robfast.core.errors import InputError, PixelsOutOfRange, advising, first_line
from robfast.core.settings import check_whole, parse_device
from robfast.core.timing import timings
from robfast.core.verdict import Model
from robfast.data.checks import as_tensor
from robfast.data.sources import TensorSource
from robfast.kernels import dispatch
from robfast.kernels.steps.comparison import hs_workload
from robfast.model.borrowing import device_of
from robfast.model.bpda import Bridging
from robfast.model.chain_finding import chain_of
from robfast.model.independence import varies
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.model.passes import Losses, forward_pass, gradient_pass
from robfast.model.probing import FAILURES
from robfast.search.bpda_choice import WIDTHS
from robfast.tuning.fused_copy import FusedCopy
from robfast.tuning.lowering import NotFusible
from robfast.tuning.options import FUSED, Tuning, parse_tuning, reduced_precisions
from robfast.tuning.search_copy import new_copy

LOG_LEVEL = "KINETO_LOG_LEVEL"
# Forward and backward passes per image, on a model that is robust on about half of them. The
# race's are the test bed's per correctly classified image, at a clean accuracy of 85%.
PEERS_PASSES = {"autoattack": (5300, 1300), "cr": (105, 65)}
RACE_PASSES = (21, 15)
# The model as given makes the checks, the calibration and tuning's trials, and then for each image
# the clean pass and any verification.
SETUP_PASSES = (200, 80)
JUDGING_FORWARDS = 1.5
# A random model's samples are all searched to the end, and then drawn many times.
RANDOM_RACE_PASSES = (155, 70)
RANDOM_SETUP_PASSES = (400, 150)
RANDOM_CHECKS = 8  # calls, in which a random ensemble seldom draws the same member
LAST_STEPS = 100  # the longest searches end in batches that are nearly empty


class Cost(NamedTuple):
    """Median seconds per image. A spread is the interquartile range over the median."""

    tuning: str
    batch_size: int
    forward: float
    forward_spread: float
    gradient: float  # the forward pass and the input's gradient
    gradient_spread: float
    step_share: float  # of a gradient pass and its step
    peak_bytes: int  # that a gradient pass allocates

    def seconds(self, forwards: float, backwards: float) -> float:
        return (forwards - backwards) * self.forward + backwards * self.gradient


@dataclass(frozen=True)
class Profile:
    device: str
    threads: int
    costs: list[Cost]
    skipped: list[str]
    is_random: bool = False

    def predict(self, n: int) -> dict[str, float]:
        """Seconds for n images: the race at its fastest tuning, the others untuned. Those are not
        made for a random model, and are then left out."""
        untuned = [cost for cost in self.costs if cost.tuning == "off"] or self.costs

        def as_given(forwards: float, backwards: float) -> float:
            return min(cost.seconds(forwards, backwards) for cost in untuned)

        if self.is_random:
            searches = (self._search(cost, n, RANDOM_RACE_PASSES) for cost in untuned)
            return {"race": as_given(*RANDOM_SETUP_PASSES) + min(searches)}
        peers = {name: n * as_given(*passes) for name, passes in PEERS_PASSES.items()}
        overhead = as_given(*SETUP_PASSES) + as_given(n * JUDGING_FORWARDS, 0)
        return peers | {
            "race": overhead + min(self._search(cost, n, RACE_PASSES) for cost in self.costs)
        }

    def _search(self, cost: Cost, n: int, passes: tuple[int, int]) -> float:
        """The seconds of the race's passes and steps, with this tuning and batch size."""
        forwards, backwards = passes
        step = cost.gradient * cost.step_share / (1 - cost.step_share)
        per_image = cost.seconds(forwards - JUDGING_FORWARDS, backwards) + backwards * step
        same_tuning = (other for other in self.costs if other.tuning == cost.tuning)
        smallest = min(same_tuning, key=lambda other: other.batch_size)
        lost_per_step = smallest.batch_size * max(smallest.gradient - cost.gradient, 0)
        return n * per_image + LAST_STEPS * lost_per_step


@contextmanager
def quiet_profiler() -> Iterator[None]:
    """Torch's profiler logs to standard error, unless this variable is set when it first starts."""
    was_set = LOG_LEVEL in os.environ
    os.environ.setdefault(LOG_LEVEL, "6")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[LOG_LEVEL]


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with quiet_profiler(), torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    changes = [e for e in profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(
        accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())), default=0
    )


def measure(model: Model, batch: Tensor, tuning: Tuning, repeats: int) -> Cost:
    if tuning:
        if not isinstance(model, nn.Module):
            raise TypeError("the model is not an nn.Module")
        model = new_copy(model, batch, tuning)
    rows, length, device = len(batch), batch[0].numel(), batch.device
    labels = torch.zeros(rows, dtype=torch.long, device=device)
    margin = Losses([(losses.targeted_margin, rows)], labels, labels + 1)

    def gradient() -> Tensor:
        return gradient_pass(model, batch.detach(), margin)[2]()

    def summary(work: Callable[[], object]) -> tuple[float, float]:
        seconds = timings(work, device, repeats)
        low, _, high = quantiles(seconds, method="inclusive")
        return median(seconds) / rows, (high - low) / median(seconds)

    forward, both = summary(lambda: forward_pass(model, batch, margin)), summary(gradient)
    kernel = dispatch.load(dispatch.resolve(None, device, length))
    step, _ = summary(hs_workload(kernel, device, rows, length))
    memory = peak_bytes(gradient, device)
    if isinstance(model, FusedCopy):  # torch does not see its slopes, or the gradient
        memory += batch.element_size() * rows * (model.network.core.saved_size + length)
    return Cost(str(tuning), rows, *forward, *both, step / (step + both[0]), memory)


def as_attacked(judge: Judge) -> Model:
    """A random model, with its chain's checkpoints, and gradients where it switches them off."""
    adapter = judge.differentiable
    adapter.chain = chain_of(adapter, judge.probe)
    everywhere = Bridging({}, otherwise=WIDTHS[0])
    with suppress(*FAILURES), torch.enable_grad():
        adapter.bridged(judge.probe.pair[:1].clone().requires_grad_(), everywhere)
        return adapter.with_bridges(dict.fromkeys(everywhere.met, WIDTHS[0])).as_given()
    return judge.model


def usual_tunings(device: torch.device, compiled: bool) -> list[Tuning]:
    laid_out = Tuning.FROZEN | Tuning.CHANNELS_LAST
    extras = [Tuning.NATIVE if device.type == "cpu" else Tuning.GRAPHS, *reduced_precisions(device)]
    fast = [laid_out, *(laid_out | extra for extra in extras)]
    return [
        Tuning.OFF,
        Tuning.FROZEN,
        *fast,
        *([FUSED] if device.type == "cpu" else []),
        *(tuning | Tuning.COMPILE for tuning in fast if compiled),
    ]


@advising({PixelsOutOfRange: "only their shape matters here, so give torch.rand of that shape"})
def profile(
    model: Model,
    images: Tensor | ArrayLike,
    *,
    batch_sizes: Sequence[int] = (1, 16, 64),
    tunings: Sequence[str] | None = None,
    compiled: bool = False,
    repeats: int = 7,
    device: torch.device | str | None = None,
) -> Profile:
    """Time the model on `images`, which are repeated to fill each batch.

    `tunings` are as `evaluate`'s `tune`. By default they are all that suit the device, and
    `compiled` adds their compiled forms, each of which can take a minute.
    """
    pixels = as_tensor("images", images)
    source = TensorSource(pixels, torch.zeros(pixels.shape[:1], device="cpu"))
    sizes = [check_whole("a batch size", size, 1, 2**20) for size in batch_sizes]
    check_whole("repeats", repeats, 2, 10**6)
    place = parse_device(device or device_of(model) or pixels.device)
    chosen = usual_tunings(place, compiled) if tunings is None else list(map(parse_tuning, tunings))
    if None in chosen or not chosen or not sizes:
        raise InputError("give at least one batch size and one tuning, and no tuning of 'auto'")
    costs, skipped = [], []
    with open_model(model, source, place, has_labels=False, purpose=Purpose.INSPECT) as judge:
        pair = judge.probe.pair
        is_random = varies(judge.probe, pair, judge.probe.logits(pair), RANDOM_CHECKS)
        timed = as_attacked(judge.as_random()) if is_random else judge.model
        if is_random and tunings is None:
            chosen = [Tuning.OFF]
        for tuning in (tuning for tuning in chosen if tuning is not None):
            for size in sizes:
                try:
                    batch = source.read(row % len(source) for row in range(size)).to(place)
                    costs.append(measure(timed, batch, tuning, repeats))
                except Exception as error:  # one setting that fails must not lose the others
                    if isinstance(error, NotFusible) and tunings is None:
                        break
                    skipped.append(f"{tuning} at batch size {size}: {first_line(error)}")
    if not costs:
        raise InputError(f"nothing could be timed; {skipped[0]}")
    return Profile(str(place), torch.get_num_threads(), costs, skipped, is_random)

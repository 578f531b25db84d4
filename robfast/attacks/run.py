"""The vocabulary of attacks. An attack is a generator for one sample: it yields a list of `Run`s,
which go side by side, and is sent their `Outcome`s. It sees no tensor or batch, and is closed as
soon as the sample is broken."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from robfast import _core
from robfast._core import Boundary as Boundary
from robfast._core import Judge as Judge  # how a step looks for success; not model/judge.py's
from robfast._core import Move as Move
from robfast._core import Outcome as Outcome
from robfast._core import Rule as Rule
from robfast.core.errors import InputError
from robfast.core.losses import Loss
from robfast.core.norms import NORMS
from robfast.core.record import Note as Note

USUAL_DRAWS = 20


class Step(NamedTuple):
    """A gradient pass and the move after it. Lengths are in units of ε, in the job's norm. In
    L1, `size` and `noise` are one pixel's largest move, and ε counts as the pixel range at most."""

    size: float
    radius: float = 1.0  # of the ball that the move is clipped to
    shrink: float = 0.0  # before any noise, clip to a ball that is smaller by this much
    noise: float = 0.0  # after the move, add uniform noise up to this size, and clip again
    drop_below: float = -math.inf  # end the run if this pass's loss is lower
    judge: Judge = Judge.MARGIN  # how this pass looks for success and a best point
    probe: bool = False  # after the move, judge the point, clipped to ε, by a forward pass
    checkpoint: bool = False  # halve the sizes and restore the best point, if the loss has stalled
    soft: float = 0.0  # the width of this pass's soft slopes; 0 gives the true gradient
    track: float = 0.0  # move the run's radius towards a loss of 0, by up to this share of it
    grow: float = 0.0  # then add this share


class Switch(NamedTuple):
    """The rule and inertia of every step that is no longer than `size`, halvings counted."""

    size: float
    rule: Rule = Rule.PLAIN
    inertia: float = 0.0


NEVER = Switch(-math.inf)


@dataclass(frozen=True, eq=False)
class Plan:
    """What a run does on any sample. Build it once: it is compiled on first use."""

    steps: Sequence[Step]
    loss: Loss
    start: Move = Move.BALL
    rule: Rule = Rule.PLAIN  # direction = gradient + β · last direction
    beta_scale: float = 1.0  # β = max(beta_scale · the rule's value, beta_floor)
    beta_floor: float = -math.inf
    inertia: float = 0.0  # APGD's share of the last move
    squares: bool = False  # no gradients: a step tries a window with `size` of the image's area
    exact: bool = False  # from here on, this sample is searched in full precision
    switch: Switch = NEVER
    unsquashed: bool = False  # the loss is given the model's scores, in place of its outputs
    boundary: Boundary = Boundary.NONE  # FAB's steps in place of ascents; see attacks/fab.py
    sparse: bool = False  # APGD's steps in L1: a few pixels share `size`
    quiet: bool = False  # no point is offered for verification, so a success ends nothing

    @cached_property
    def is_soft(self) -> bool:
        return any(step.soft for step in self.steps)

    @cached_property
    def quietly(self) -> "Plan":
        return self if self.quiet else replace(self, quiet=True)

    @cached_property
    def compiled(self) -> _core.Plan:
        if any(a.radius > 1 and b.judge != Judge.NONE for a, b in pairwise(self.steps)):
            raise InputError("the pass after a relaxed step is outside the ball: use Judge.NONE")
        if any(step.checkpoint for step in self.steps) and self.steps[0].judge == Judge.NONE:
            raise InputError("checkpoints restore the best judged point: judge the first pass")
        steps = [_core.Step(*step) for step in self.steps]
        settings = (self.start, self.rule, self.beta_scale, self.beta_floor, self.inertia)
        try:
            kind = self.boundary, self.sparse, self.quiet
            return _core.Plan(
                steps, *settings, self.squares, self.exact, _core.Switch(*self.switch), *kind
            )
        except ValueError as error:
            raise InputError(str(error)) from None


class Run(NamedTuple):
    """A plan put to work. Its outcome has the best judged `loss`, the `logits` there, the lowest
    judged `margin` and the `last_logits` evaluated. Of the first step it has the rise in loss that
    the gradient `promised`, the rise `delivered`, and the `bend`: 1 − the cosine between the
    gradients before and after it, under any rule but PLAIN. A run that ends before a second pass
    does not learn these, and `has_promise` is false.

    If its steps `track`, the best `loss` is minus the distance at which it expects the loss to be
    0, and `radius` is that of the best point's ball."""

    plan: Plan
    target: int = 0  # for a targeted loss
    shelf: int = 0  # where the best point is kept for this sample's later runs
    origin: int = 0  # the shelf that Move.SHELF starts from
    beat: float = -math.inf  # leave the shelf as it is, unless the loss reaches this
    radius: float = 1.0  # the run takes so many times ε for its ε; above 1 it must be quiet
    place: int = 0  # of a patch: 1 + its top left pixel's number, or 0 for any
    corner: NDArray[np.int8] | None = None  # in L∞, signs that Move.SHELF starts from


class Sample(NamedTuple):
    id: int
    label: int
    logits: list[float]  # of the clean image
    seed: int
    notes: set[Note]
    # Calibration finds the rest. Without it, they are the logits, ones and False.
    scores: Sequence[float] = ()  # the logits, from before any last squash such as a sigmoid
    spreads: Sequence[float] = ()  # how far noise moves the margin to each class, on other images
    has_kinks: bool = False  # piecewise-linear activations, so a soft step differs from a true one
    norm: str = "Linf"
    typical_radius: float = 1.0  # in units of ε: the one that the calibration's noise stood for
    has_goal: bool = False  # the objective is not any wrong class; `logits` are then its scores
    is_obstructed: bool = False  # the gradient is bridged, a surrogate's, or partly masked
    noise: float | None = None  # how far the margin of a random model's scores varies by itself
    is_graded: bool = False  # how bad its worst point is matters, beyond any success
    eps: float = 1.0
    largest_radius: float = 1.0  # in units of ε: the one that holds every image
    length: int = 1  # its number of elements
    size: tuple[int, int] = (1, 1)  # its height and width
    has_counted_scores: bool = False  # shares of pixels, whose gradient promises no exact rise
    had_proxies: bool = False  # it has outlasted attacks on proxies of the model
    has_few_outcomes: bool = False  # a random model's draws repeat, as an ensemble's do
    passes: float = math.inf  # the most that its search may take, forward and backward
    doubt: float = 0.0  # the share of the largest score that reduced precision may be wrong by
    has_verdict: bool = True  # a margin of 0 means something, as it does not without a threshold

    def rivals(self, logits: Sequence[float]) -> list[int]:
        """The wrong classes, highest logit first, without those that are masked with −∞."""
        ranked = sorted(range(len(logits)), key=logits.__getitem__, reverse=True)
        ranked.remove(self.label)
        return ranked[: max(len(ranked) - logits.count(-math.inf), 1)]


Search: TypeAlias = Generator[list[Run], list[Outcome], None]


class Attack(ABC):
    @abstractmethod
    def search(self, sample: Sample) -> Search: ...

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def shelves(self, classes: int) -> int:
        """How many best points it keeps per sample. Runs that go side by side need one each."""
        return 1

    def shelves_in(self, norm: str, classes: int) -> int:
        """The same, for an attack whose need depends on the norm."""
        return self.shelves(classes)

    @property
    def usual_gradients(self) -> int:
        """Roughly how many gradient passes a sample takes, to judge what tuning will repay."""
        return 100

    @property
    def usual_steps(self) -> int:
        """Roughly how many engine steps its longest searches take, however few the samples."""
        return self.usual_gradients

    def usual_random_passes(self, has_few_outcomes: bool) -> float:
        """Roughly how many passes, forward and backward, a random model's sample takes."""
        return 2 * self.usual_gradients

    def for_proxy(self) -> "Attack | None":
        """What to run on each proxy of a defence, before this. None if it uses no proxies."""
        return None

    def dwells_on(self, seed: int, index: int) -> bool:
        """Whether it will search this sample far longer than most, if it is robust."""
        return False

    @property
    def revision(self) -> int:
        """Differs whenever the same settings would give other results. An unfinished folder of the
        caller's own attack is then refused, and one of robfast's says that it mixes the two."""
        return 1

    @property
    def needs_survey(self) -> bool:
        """Whether to calibrate the model first, in about 80 passes, for soft steps and scores."""
        return False

    @property
    def norms(self) -> Collection[str]:
        """Those in which its steps make sense. With all of them it takes any `Threat`."""
        return NORMS

    @property
    def has_one_loss(self) -> bool:
        """All its runs climb the same untargeted loss, and nothing else depends on what that is."""
        return False

    @property
    def draws(self) -> int:
        """Of a random model, that each pass averages over."""
        return USUAL_DRAWS

    @property
    def classes_needed(self) -> int:
        return 2


def judged_to_the_end(steps: Sequence[Step]) -> list[Step]:
    """The steps, with a forward pass on the last point, which needs no gradient."""
    return [*steps[:-1], steps[-1]._replace(probe=True)]

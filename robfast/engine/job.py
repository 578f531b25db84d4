"""What the engine is given, and what it gives back for each sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.attacks.run import Attack, Note
from robfast.engine.batching import BatchSize
from robfast.engine.passes import Model
from robfast.engine.tracer import Trace
from robfast.model.survey import Survey
from robfast.model.view import SearchModel
from robfast.verdict import Verdict

Logits: TypeAlias = Mapping[int, NDArray[np.float32]]  # of the clean images by id, as `View.run`


@dataclass(frozen=True)
class Job:
    attacks: Sequence[Attack]
    eps: float
    seed: int
    device: torch.device
    batch: BatchSize
    backend: str
    trace: list[Trace] | None = None  # if it is wanted, each tick adds its rows
    stops_at_success: bool = True


class Models(NamedTuple):
    own: Model  # the user's, which verifies
    exact: SearchModel  # the same, or a float32 copy for gradients
    search: SearchModel
    blur: float = 0  # a margin below this share of the largest logit needs `exact` to search
    survey: Survey | None = None  # if an attack needs one


@dataclass(slots=True)
class Record:
    id: int
    forwards: int = 0
    backwards: int = 0
    correct: bool = True  # on the clean image
    broken: bool = False
    thin: bool = False
    attack: str | None = None  # that broke it
    target: int | None = None  # the wrong class that the model then chose, or chose when clean
    margin: float = math.inf  # the lowest seen
    adversarial: Tensor | None = None  # verified, and on the CPU; a results folder takes it away
    had_slope: bool | None = None  # some run began with a usable gradient; None if none took any
    notes: set[Note] = field(default_factory=set)
    overhead: int = 0  # those of its passes that were for checks and tuning

    @property
    def verdict(self) -> str:
        if self.broken:
            return "thin" if self.thin else "broken"
        return "robust" if self.correct else "wrong"

    @property
    def search_passes(self) -> int:
        return self.forwards + self.backwards - self.overhead

    def offer(
        self, point: Tensor, verdict: int, logits: list[float], label: int, attack: str
    ) -> None:
        """Keep a point of the ball as the adversarial example, if the user's model got it wrong."""
        if verdict in (Verdict.THIN, Verdict.BROKEN):
            self.adversarial, self.broken, self.thin = point.clone(), True, verdict == Verdict.THIN
            self.attack, self.target = attack, logits.index(max(logits))
            self.margin = logits[label] - logits[self.target]
        elif verdict == Verdict.INVALID:
            self.notes.add(Note.NONFINITE_OUTPUT)

    def charge(self, forwards: int, backwards: int) -> None:
        """Add passes that served the whole job."""
        self.extend(Record(self.id, forwards, backwards, overhead=forwards + backwards))

    def extend(self, other: "Record") -> None:
        """Add what another stage of the job did to the same sample."""
        self.forwards += other.forwards
        self.backwards += other.backwards
        self.overhead += other.overhead
        self.margin = min(self.margin, other.margin)
        if other.had_slope is not None:
            self.had_slope = self.had_slope or other.had_slope
        self.notes |= other.notes
        if other.broken:
            self.adversarial, self.broken, self.thin = other.adversarial, True, other.thin
            self.attack, self.target, self.margin = other.attack, other.target, other.margin

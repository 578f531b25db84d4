"""What the engine is given, and what it gives back for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from robfast.attacks.run import Attack, Note
from robfast.engine.batching import BatchSize
from robfast.engine.passes import Model
from robfast.verdict import Verdict


@dataclass(frozen=True)
class Job:
    attacks: Sequence[Attack]
    eps: float
    seed: int
    device: torch.device
    batch: BatchSize
    backend: str


class Models(NamedTuple):
    own: Model  # the user's, which verifies
    search: Model
    blur: float = 0  # a margin below this share of the largest logit needs `own` to search too


@dataclass(slots=True)
class Record:
    id: int
    forwards: int = 0
    backwards: int = 0
    adversarial: Tensor | None = None  # verified, and on the CPU
    thin: bool = False
    had_slope: bool = False  # some run began with a usable gradient
    notes: set[Note] = field(default_factory=set)

    def offer(self, point: Tensor, verdict: int) -> None:
        """Keep a point of the ball as the adversarial example, if the user's model got it wrong."""
        if verdict in (Verdict.THIN, Verdict.BROKEN):
            self.adversarial, self.thin = point.clone(), verdict == Verdict.THIN

    def extend(self, later: "Record") -> None:
        """Add what a later stage of a cascade did to this survivor."""
        self.forwards += later.forwards
        self.backwards += later.backwards
        self.adversarial, self.thin = later.adversarial, later.thin
        self.had_slope |= later.had_slope
        self.notes |= later.notes

"""What is known of one sample. Each stage of a job adds to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import Tensor

from robfast.core.verdict import FOOLED, Verdict


class Note(Enum):
    """What an attack may say of a sample, for the result to count."""

    CLOSE = auto()  # the race gave up on it narrowly, so the audit draws it more often
    AUDITED = auto()
    AUDIT_SURVIVED = auto()
    NO_GRADIENT = auto()
    NONFINITE_GRADIENT = auto()
    MISLEADING_GRADIENT = auto()
    NONFINITE_OUTPUT = auto()
    CONSTANT_SCORES = auto()  # Square saw the same outputs throughout
    LABELS_ONLY = auto()  # so the race turned to RayS
    RANDOM_MODEL = auto()
    IN_DOUBT = auto()  # only in older folders


@dataclass
class Passes:
    """A running count."""

    forwards: int = 0
    backwards: int = 0

    def add(self, forwards: int, backwards: int = 0) -> None:
        self.forwards += forwards
        self.backwards += backwards

    def __iter__(self) -> Iterator[int]:
        return iter((self.forwards, self.backwards))


@dataclass(slots=True)
class Record:
    id: int
    label: int  # −1 in a folder of format 1, which has none
    forwards: int = 0
    backwards: int = 0
    verdict: str = "robust"  # so far; or "wrong" when clean, "broken", or "thin"
    attack: str | None = None  # that broke it
    proxy: int | None = None  # the number of the one through which it did, from 0
    target: int | None = None  # the wrong class that the model then chose, or chose when clean
    margin: float = math.inf  # the example's, or else the lowest seen
    adversarial: Tensor | None = None  # verified, and on the CPU; a store takes it away
    distance: float | None = None  # the example's, from the clean image; older folders have none
    had_slope: bool | None = None  # some run began with a usable gradient; None if none took any
    notes: set[Note] = field(default_factory=set)
    # Of a random model, a "1" for each fresh draw that was right: when clean, and on `adversarial`.
    # That is then the worst point found, whatever the verdict, which goes by the majority.
    hits: Sequence[str] | None = None
    # Of a task, what it measured when clean, and on `adversarial`, which is the worst point too.
    measured: Sequence[Any] | None = None

    @property
    def correct(self) -> bool:
        return self.verdict != "wrong"

    @property
    def robust(self) -> bool:
        return self.verdict == "robust"

    @property
    def broken(self) -> bool:
        return self.verdict in ("broken", "thin")

    @property
    def has_worst_point(self) -> bool:
        """Whether its example is the worst point found, which need not be a success."""
        return bool(self.hits or self.measured)

    @property
    def smallest_distance(self) -> float:
        """To a point that the model gets wrong, as far as is known."""
        if not self.correct:
            return 0
        return math.inf if self.distance is None else self.distance

    def take_outcome(self, other: "Record", point: Tensor | None) -> None:
        """Of another search of the same sample. The passes and notes stay this search's."""
        self.adversarial = point
        self.verdict = other.verdict
        self.attack = other.attack
        self.proxy = other.proxy
        self.target = other.target
        self.margin = other.margin
        self.distance = other.distance
        self.hits = other.hits
        self.measured = other.measured

    def offer(
        self,
        point: Tensor,
        verdict: int,
        scores: list[float],
        distance: float,
        chosen: int,
        attack: str,
    ) -> None:
        """Keep a point of the ball as the adversarial example, if it is a success on the user's
        model. `scores` are the objective's."""
        if verdict in FOOLED:
            self.adversarial = point.clone()
            self.verdict = Verdict(verdict).name.lower()
            self.attack = attack
            self.target = chosen
            self.distance = distance
            self.margin = scores[self.label] - max(scores)
        elif verdict == Verdict.INVALID:
            self.notes.add(Note.NONFINITE_OUTPUT)

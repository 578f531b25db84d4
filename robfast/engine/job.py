"""What the engine is given: what to do, and how to reach the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robfast.attacks.closest import Closest
from robfast.attacks.fab import FAB, UntargetedFAB
from robfast.attacks.run import Attack
from robfast.core.goal import UNTARGETED, Goal
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.kernels.network import Network
from robfast.model.batching import BatchSize
from robfast.model.precision import NO_TF32, Tf32
from robfast.model.survey import Survey
from robfast.model.view import SearchModel

Logits: TypeAlias = Mapping[int, NDArray[np.float32]]  # of the clean images by id, as `View.run`
OwnLoss: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of the model's own logits, and the ids


@dataclass(frozen=True)
class Job:
    threat: Threat
    attacks: tuple[Attack, ...]
    seed: int
    trace: bool | Literal["full"] = False  # with "full", a search goes on after its success
    goal: Goal = UNTARGETED
    perturbs: bool = False  # no success ends a search, and each sample's worst point is kept
    loss: OwnLoss | None = None  # in place of the attacks'

    @property
    def is_curve(self) -> bool:
        return isinstance(self.attacks[0], Closest)

    @property
    def draws(self) -> int:
        """Of a random model, in each pass."""
        return max(attack.draws for attack in self.attacks)

    @property
    def takes_thresholds(self) -> bool:
        has_fab = any(isinstance(attack, FAB | UntargetedFAB) for attack in self.attacks)
        return has_fab or self.threat.norm != "Linf"


class ModelRunner(NamedTuple):
    judge: Model  # the user's own, which gives every verdict
    exact: SearchModel  # the same, or a float32 copy for gradients
    search: SearchModel  # the fastest faithful copy
    device: torch.device
    batch: BatchSize
    backend: str
    exact_below: float = 0  # a margin below this share of the largest logit is searched on `exact`
    survey: Survey | None = None  # if an attack needs one
    is_obstructed: bool = False  # as in a `Sample`
    noise: Mapping[int, float] | None = None  # of a random model, by id, as in a `Sample`
    fused: Network | None = None  # what `search` is, if it is one
    tf32: Tf32 = NO_TF32  # for `search`

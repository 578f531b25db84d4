"""What the engine is to do. Nothing changes a job once it has begun."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from robfast.attacks.fab import FAB, UntargetedFAB
from robfast.attacks.rays import RayS
from robfast.attacks.run import Attack
from robfast.attacks.square import Square
from robfast.core.budget import UNLIMITED, Budget
from robfast.core.classification import WRONG_CLASS
from robfast.core.objective import Objective
from robfast.core.threat import Threat
from robfast.kernels import dispatch
from robfast.stop_rules import FIRST_SUCCESS, StopRule


@dataclass(frozen=True)
class Job:
    threat: Threat
    attacks: tuple[Attack, ...]
    seed: int
    objective: Objective = WRONG_CLASS
    stop_rule: StopRule = FIRST_SUCCESS
    radius_shares: NDArray[np.float32] | None = None  # of eps, if each sample has its own radius
    trace: bool | Literal["full"] = False  # with "full", a search goes on after its success
    budget: Budget = UNLIMITED  # for a random model

    @property
    def draws(self) -> int:
        """Of a random model, in each pass."""
        return max(attack.draws for attack in self.attacks)

    @property
    def needs_gradient(self) -> bool:
        only_queries = all(isinstance(attack, Square | RayS) for attack in self.attacks)
        return self.threat.allows_change and not only_queries

    def backend(self, wanted: str | None, device: torch.device, shape: torch.Size) -> str:
        """The name of the step kernel."""
        if self.threat.kernel is None:
            return "eager"
        has_fab = any(isinstance(attack, FAB | UntargetedFAB) for attack in self.attacks)
        takes_thresholds = has_fab or self.threat.kernel != "LINF"
        return dispatch.resolve(wanted, device, shape.numel(), takes_thresholds)

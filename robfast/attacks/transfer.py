"""The attack for a model that the attacker cannot ask at all. It climbs other models' scores.

A point that is tuned to the surrogates' last detail fools only them. So the steps have momentum
(Dong et al., CVPR 2018) and wide soft slopes, each sees the image zoomed and shifted at random
(after Xie et al., CVPR 2019), and the last point is kept. `engine/transfer.py` runs it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from robfast.attacks.run import Attack, Sample, Search
from robfast.core.errors import InputError
from robfast.core.objective import Objective
from robfast.core.settings import check_counts
from robfast.core.threat import Threat

FIRST_STEP = 1.0  # in units of ε
SOFT_WIDTH = 4.0
LARGEST_SHIFT = 1 / 16  # of an image's side; a zoom moves its edges as far


def moves_pictures(threat: Threat, objective: Objective, shape: Sequence[int]) -> bool:
    """Whether the steps zoom and shift. A picture's class stays when it moves, but a label map or
    a limit by element does not. And a change to a few pixels must find just the right ones."""
    is_by_element = threat.region and threat.region.is_by_element
    is_dense = threat.norm in ("Linf", "L2")
    return len(shape) == 3 and objective.has_classes and is_dense and not is_by_element


@dataclass(frozen=True, kw_only=True)
class Transfer(Attack):
    steps: int = 10

    def __post_init__(self) -> None:
        check_counts(steps=self.steps)

    @property
    def sizes(self) -> list[float]:
        """Of the steps, in units of ε."""
        angles = (math.pi * step / self.steps for step in range(self.steps))
        return [FIRST_STEP * (1 + math.cos(angle)) / 2 for angle in angles]

    @property
    def draws(self) -> int:
        return 1

    def search(self, sample: Sample) -> Search:
        raise InputError('the transfer attack sees no outcomes of runs; give it access="none"')

"""The attack for a model that the attacker cannot ask at all. It climbs other models' scores.

A point that is tuned to the surrogates' last detail fools only them. So the steps have momentum
(Dong et al., CVPR 2018) and soft slopes, each sees the image zoomed and shifted at random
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
# Wide soft slopes transfer best, until they lose the surrogate itself: early in a deep, undefended
# network, and late in a robust one. Each surrogate gets the widest whose first step gains nearly
# as much as any.
SOFT_WIDTHS = 0.5, 1.0, 2.0, 4.0
KEPT_GAIN = 0.95
LARGEST_SHIFT = 1 / 16  # of an image's side; a zoom moves its edges as far


def moves_pictures(threat: Threat, objective: Objective, shape: Sequence[int]) -> bool:
    """Whether the steps zoom and shift. A picture's class stays when it moves, but a label map or
    a limit by element does not. And a change to a few pixels must find just the right ones."""
    is_by_element = threat.region and threat.region.is_by_element
    is_dense = threat.norm in ("Linf", "L2")
    return len(shape) == 3 and objective.has_classes and is_dense and not is_by_element


@dataclass(frozen=True, kw_only=True)
class Transfer(Attack):
    steps: int = 16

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

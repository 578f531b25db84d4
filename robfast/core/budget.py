"""How the passes of a random model's sample are divided between its search and its final draws."""

import math
from typing import NamedTuple

from robfast.core.errors import InputError
from robfast.core.settings import MOST_STEPS, check_whole

FIRST_DRAWS = 6  # that show how far a margin varies
FEW_DRAWS = 4
MANY_DRAWS = 24
COMPARING_DRAWS = 8  # for each of a new point and an earlier result's
PASSES_PER_DRAW = 16  # so the draws at the clean image and at the worst point take an eighth
SET_UP_PASSES = 700  # about as many as the checks, BPDA and calibration take
SHORTEST_SEARCH = 9
FEWEST_PASSES = 1 + FIRST_DRAWS + 2 * FEW_DRAWS + SHORTEST_SEARCH


class Budget(NamedTuple):
    passes: int | None = None  # the most that a sample may take, forward and backward
    draws: int | None = None  # that measure its clean image, and as many its worst point
    goes_on: bool = False  # from an earlier result, whose points are compared with the new ones
    set_up: int = 0  # a sample's share of the passes that belong to none

    def shared_by(self, samples: int) -> "Budget":
        """So that the job's mean keeps to the limit too, unless the samples are few."""
        if self.passes is None:
            return self
        affordable = min(self.passes // 8, self.search_passes - SHORTEST_SEARCH)
        return self._replace(set_up=int(min(math.ceil(SET_UP_PASSES / samples), affordable)))

    @property
    def is_given(self) -> bool:
        return self.passes is not None or self.draws is not None

    @property
    def final_draws(self) -> int | None:
        """None gives most to the points whose outcome is in doubt."""
        if self.draws is None and self.passes is not None:
            return min(max(self.passes // PASSES_PER_DRAW, FEW_DRAWS), MANY_DRAWS)
        return self.draws

    @property
    def search_passes(self) -> float:
        """What the clean pass and all the draws leave."""
        if self.passes is None or self.final_draws is None:
            return math.inf
        comparing = 2 * COMPARING_DRAWS if self.goes_on else 0
        return self.passes - 1 - FIRST_DRAWS - 2 * self.final_draws - comparing - self.set_up

    def usual_passes(self, search: float) -> float:
        """Of a sample whose search would take so many. Say that half its points are in doubt."""
        draws = self.final_draws or FIRST_DRAWS + (FEW_DRAWS + MANY_DRAWS) / 2
        return FIRST_DRAWS + min(search, self.search_passes) + 2 * draws

    def check(self) -> None:
        if self.search_passes < SHORTEST_SEARCH:
            assert self.passes is not None
            raise InputError(
                f"the draws take {self.passes - self.search_passes} of the {self.passes} passes, "
                f"and the search needs {SHORTEST_SEARCH}; give more passes, or fewer draws"
            )

    def __str__(self) -> str:
        parts = []
        if self.passes is not None:
            parts.append(f"at most {self.passes:,} passes per image")
        if self.draws is not None:
            parts.append(f"{self.draws:,} final draws")
        return " and ".join(parts)


UNLIMITED = Budget()


def parse_budget(passes: int | None, draws: int | None) -> Budget:
    if passes is not None:
        passes = check_whole("passes", passes, FEWEST_PASSES, MOST_STEPS)
    if draws is not None:
        draws = check_whole("draws", draws, FEW_DRAWS, MOST_STEPS)
    budget = Budget(passes, draws)
    budget.check()
    return budget

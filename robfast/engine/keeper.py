"""Keeps each sample's worst point, in a job where no success ends a search."""

import math
from collections.abc import Sequence

from torch import Tensor

from robfast._core import Outcome
from robfast.attacks.run import Run, Sample
from robfast.engine.job import Job
from robfast.engine.pool import Pool

SURE = 3  # a mean margin so many times its noise below 0 leaves nothing to gain


class Keeper:
    """It takes the point that a run has left on its shelf, unless the run is quiet."""

    def __init__(self, pool: Pool, job: Job) -> None:
        self.pool = pool
        # Only one untargeted loss can rank the points of several runs. Otherwise the margin does.
        self.goes_by_loss = job.perturbs and len(job.attacks) == 1 and job.attacks[0].has_one_loss
        self.kept: dict[int, tuple[float, Tensor, str]] = {}  # by seat: margin, point and attack

    def offer(
        self, seat: int, sample: Sample, attack: str, runs: Sequence[Run], outcomes: list[Outcome]
    ) -> bool:
        """Whether the search may end."""
        lowest = self.kept[seat][0] if seat in self.kept else math.inf
        for run, outcome in zip(runs, outcomes, strict=True):
            if run.plan.quiet or not (logits := outcome.logits) or outcome.loss < run.beat:
                continue
            own = logits.pop(sample.label)
            if (margin := -outcome.loss if self.goes_by_loss else own - max(logits)) < lowest:
                lowest = margin
                self.kept[seat] = margin, self.pool.shelved(seat, run.shelf).clone(), attack
        return sample.noise is not None and lowest < -SURE * sample.noise

    def take(self, seat: int) -> tuple[Tensor, str | None]:
        """The point and its attack, or else the clean image."""
        if seat not in self.kept:
            return self.pool.images[seat].clone(), None
        return self.kept.pop(seat)[1:]

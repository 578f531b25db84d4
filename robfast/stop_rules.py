"""When a sample is done, and which point is kept. The entry points differ in little else."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from robfast.attacks import AttackSpec, cascade
from robfast.attacks.closest import Closest, Pilot
from robfast.attacks.run import Attack, Outcome, Sample
from robfast.core.budget import FIRST_DRAWS
from robfast.core.errors import InputError
from robfast.core.norms import is_by_element, parse_eps
from robfast.core.record import Note, Record
from robfast.core.tasks import Task
from robfast.core.threat import Threat, left_the_ball
from robfast.core.verdict import FOOLED, Verdict, size_of
from robfast.model.draws import accuracy_draws, mean_scores
from robfast.model.judge import Judge
from robfast.search.search_model import SearchModel

Finished: TypeAlias = Iterable[list[Record]]
ScoresById: TypeAlias = dict[int, NDArray[np.float32]]
PILOT_START = 1 / 32  # of the pixel range, as a root mean square
CLEAR = 0.01  # of the clean margin
LEAST_LEAD = 1e-3  # of the range of a sample's clean scores; TF32 seldom moves a margin so far
# Worst points are judged in at least so many groups, so that an interruption loses little work.
MEASURED_GROUPS = 32
DRAWN_GROUPS = 8  # each takes up to a hundred calls of a random model
SURE = 3  # a mean margin so many times its noise below 0 leaves nothing to gain


class StopRule:
    """First success: a sample is done when an example of it has been verified."""

    keeps_worst_point: ClassVar[bool] = False

    def attacks(self, spec: AttackSpec, effort: str | None, norm: str) -> list[Attack]:
        return cascade(spec, effort, norm)

    def searched_threat(self, given: Threat, shape: torch.Size) -> Threat:
        return given

    def for_model(self, judge: Judge, draws: int, final_draws: int | None) -> "StopRule":
        """A task measures every sample. No single success settles anything about a random model."""
        if isinstance(judge.objective, Task):
            if judge.is_random:
                raise InputError(
                    f"the model is random, and the {judge.objective.name} task needs one output "
                    "for each image; look for dropout that stays on in eval mode"
                )
            return WorstMeasured(task=judge.objective)
        return WorstOnAverage(draws, final_draws) if judge.is_random else self

    def stored(self) -> dict[str, Any]:
        """Its part of a job's identity."""
        return {"draws": None}

    def judge_clean(self, record: Record, is_correct: bool, chosen: int) -> None:
        if not is_correct:
            record.verdict = "wrong"
        # Under some objectives, the model may choose another class and still count as right.
        if chosen != record.label or not is_correct:
            record.target = chosen

    def first_threat(self, threat: Threat, shape: torch.Size) -> Threat:
        """At about the radius of an example, as far as is known before any search."""
        return threat

    def typical_threat(
        self, threat: Threat, shape: torch.Size, try_out: Callable[[Attack], None]
    ) -> Threat:
        """The one to calibrate the model at. `try_out` runs an attack on a few images."""
        return threat

    def search_start(
        self, search: SearchModel, records: Sequence[Record]
    ) -> tuple[SearchModel, ScoresById]:
        """The model to search, and the clean images' scores, if one pass does not tell them."""
        return search, {}

    def rank(self, sample: Sample, outcome: Outcome) -> float:
        """The point of lowest rank is kept. By default it is the margin."""
        scores = outcome.logits
        return scores.pop(sample.label) - max(scores)

    def verifies(self, sample: Sample) -> bool:
        """Whether its successes are verified as they are found."""
        return not self.keeps_worst_point

    def is_clear(self, margin: float, clean: NDArray[np.float32]) -> bool:
        """Whether a verified example ends the search. If not, it stays until one leads by more."""
        return True

    def is_done(self, sample: Sample, lowest_rank: float) -> bool:
        return False

    def is_settled(self, record: Record) -> bool:
        """Whether no search on another search model could better its outcome."""
        return record.verdict == "broken"

    def is_worse(self, record: Record, than: Record) -> bool:
        """For the model, of two searches of one sample."""
        return (not record.broken, record.margin) < (not than.broken, than.margin)

    def finish(self, judge: Judge, threat: Threat, searched: Finished) -> Finished:
        """Gives the records their last verdicts."""
        return searched


FIRST_SUCCESS = StopRule()


@dataclass(frozen=True)
class SmallestDistance(StopRule):
    """Its attack offers only its closest point for verification, within the largest radius."""

    max_eps: float | str | None = None

    def attacks(self, spec: AttackSpec, effort: str | None, norm: str) -> list[Attack]:
        return [Closest(effort=effort or "standard")]

    def searched_threat(self, given: Threat, shape: torch.Size) -> Threat:
        if given.region:
            raise InputError("a curve takes one pair of bounds for all pixels; use `evaluate`")
        eps = given.largest(shape)
        if is_by_element(self.max_eps):
            raise InputError("max_eps is one number; for a radius by element, use `evaluate`")
        if self.max_eps is not None and self.max_eps != math.inf:
            eps = min(parse_eps(self.max_eps, given.bounds, type(given)), eps)
        if eps == 0:
            raise InputError("max_eps must be above 0; leave it out to search every radius")
        return replace(given, eps=eps)

    def for_model(self, judge: Judge, draws: int, final_draws: int | None) -> StopRule:
        if judge.is_random:
            raise InputError(
                "the model is random, so no one distance fools it; run `evaluate` at each radius, "
                "or look for dropout that stays on in eval mode"
            )
        if isinstance(judge.objective, Task) and judge.objective.limit is None:
            raise InputError("a curve needs the task's threshold or tolerance, to know a success")
        return self

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"curve": True}

    def is_clear(self, margin: float, clean: NDArray[np.float32]) -> bool:
        """The closest point is on the boundary, where another device's rounding would undo it."""
        unmasked = clean[clean >= -size_of(clean.tolist())]
        return -margin >= LEAST_LEAD * float(np.ptp(unmasked))

    def is_settled(self, record: Record) -> bool:
        return False

    def is_worse(self, record: Record, than: Record) -> bool:
        return record.smallest_distance < than.smallest_distance

    def first_threat(self, threat: Threat, shape: torch.Size) -> Threat:
        if threat.is_discrete:
            return threat
        change = min(threat.typical_change(shape), PILOT_START * threat.bounds.span)
        return threat.with_typical_change(change, shape)

    def typical_threat(
        self, threat: Threat, shape: torch.Size, try_out: Callable[[Attack], None]
    ) -> Threat:
        if threat.is_discrete:  # its probes are the same at any radius
            return threat
        pilot = Pilot(min(self.first_threat(threat, shape).eps / threat.eps, 1))
        try_out(pilot)
        return replace(threat, eps=threat.eps * median_low(pilot.radii or [pilot.start]))


@dataclass(frozen=True)
class WorstPoint(StopRule):
    """Every sample is searched to the end, and its worst point is kept, unverified."""

    by_loss: bool = False  # which ranks several runs' points only if all climb the same one
    ends_at_success: bool = False  # for an attack that would otherwise take many times the passes
    keeps_worst_point = True

    def for_model(self, judge: Judge, draws: int, final_draws: int | None) -> StopRule:
        return self

    def judge_clean(self, record: Record, is_correct: bool, chosen: int) -> None:
        pass

    def rank(self, sample: Sample, outcome: Outcome) -> float:
        return -outcome.loss if self.by_loss else super().rank(sample, outcome)

    def verifies(self, sample: Sample) -> bool:
        """Not if the clean image is a success already, since it would then be the result."""
        is_correct = sample.logits[sample.label] == max(sample.logits)
        return self.ends_at_success and is_correct and not sample.is_graded

    def is_done(self, sample: Sample, lowest_rank: float) -> bool:
        return self.ends_at_success and not sample.is_graded and lowest_rank < 0

    def is_worse(self, record: Record, than: Record) -> bool:
        return than.adversarial is None or record.margin < than.margin


@dataclass(frozen=True)
class WorstOnAverage(StopRule):
    """For a random model. Each pass averages over `draws` (EOT). Fresh draws judge the worst point
    at the end, and the verdict goes by their majority."""

    draws: int
    final_draws: int | None  # None gives most to the points whose outcome is in doubt
    keeps_worst_point = True

    def stored(self) -> dict[str, Any]:
        return {"draws": self.draws}

    def judge_clean(self, record: Record, is_correct: bool, chosen: int) -> None:
        pass

    def search_start(
        self, search: SearchModel, records: Sequence[Record]
    ) -> tuple[SearchModel, ScoresById]:
        judge = search.judge
        scores: ScoresById = {}
        noise: dict[int, float] = {}
        repeating: set[int] = set()
        for ids, images in judge.source.batches([r.id for r in records], judge.batch.rows):
            batch_scores, margins = mean_scores(judge, search.unsquashed, images, ids)
            scores.update(zip(ids, batch_scores.numpy(), strict=True))
            noise.update(zip(ids, margins.std(0).tolist(), strict=True))
            for index, drawn in zip(ids, margins.T.tolist(), strict=True):
                if len(set(drawn)) < len(drawn):
                    repeating.add(index)
        for record in records:
            record.forwards += FIRST_DRAWS
        return replace(search, draws=self.draws, noise=noise, with_few_outcomes=repeating), scores

    def is_done(self, sample: Sample, lowest_rank: float) -> bool:
        return lowest_rank < -SURE * (sample.noise or 0)

    def finish(self, judge: Judge, threat: Threat, searched: Finished) -> Finished:
        for records in in_groups(searched, judge, DRAWN_GROUPS):
            if records:
                self.draw_verdicts(judge, threat, records)
            yield records

    def draw_verdicts(self, judge: Judge, threat: Threat, records: list[Record]) -> None:
        ids, clean, points = kept_points(judge, threat, records)
        before = accuracy_draws(judge, clean, ids, self.final_draws)
        after = accuracy_draws(judge, points, ids, self.final_draws) if threat.eps else before
        for row, record in enumerate(records):
            record.hits = [before.hits[row], after.hits[row]]
            record.adversarial = points[row].clone()
            record.margin = float(after.margins[row])
            record.forwards += before.passes(row)
            if threat.eps:
                record.forwards += after.passes(row)
            if not is_mostly_right(before.hits[row]):
                record.verdict = "wrong"
                record.target = int(before.rivals[row])
            elif not is_mostly_right(after.hits[row]):
                record.verdict = "broken"
                record.target = int(after.rivals[row])
            else:
                record.verdict = "robust"
            if not record.broken:
                record.attack = None


def is_mostly_right(hits: str) -> bool:
    return 2 * hits.count("1") >= len(hits)


@dataclass(frozen=True, kw_only=True)
class WorstMeasured(WorstPoint):
    """The user's model is measured at each sample's worst point, and at its clean image."""

    task: Task

    def is_done(self, sample: Sample, lowest_rank: float) -> bool:
        """Unless the task is graded, a success that rounding cannot undo is enough."""
        clean = sample.logits[sample.label] - max(sample.logits[1:])
        return not self.task.is_graded and lowest_rank < -CLEAR * abs(clean)

    def finish(self, judge: Judge, threat: Threat, searched: Finished) -> Finished:
        for records in in_groups(searched, judge, MEASURED_GROUPS):
            if records:
                self.measure(judge, threat, records)
            yield records

    def measure(self, judge: Judge, threat: Threat, records: list[Record]) -> None:
        ids, clean, points = kept_points(judge, threat, records)
        when_clean = judge.measured(self.task, clean, ids)
        when_attacked = judge.measured(self.task, points, ids)
        for row, record in enumerate(records):
            before = when_clean[row]
            after = when_attacked[row]
            point = points[row]
            if after.verdict == Verdict.INVALID:
                record.notes.add(Note.NONFINITE_OUTPUT)
            if after.verdict == Verdict.INVALID or not after.margin <= before.margin:
                point = clean[row]
                after = before
            record.adversarial = point.clone()
            record.margin = after.margin
            record.measured = [before.value, after.value]
            record.forwards += 2
            if self.task.limit is not None and after.verdict in FOOLED:
                is_wrong = before.verdict in FOOLED
                record.verdict = "wrong" if is_wrong else Verdict(after.verdict).name.lower()
            if not record.broken:
                record.attack = None


def in_groups(searched: Finished, judge: Judge, groups: int) -> Iterator[list[Record]]:
    """Of a batch at most. After each step comes an empty list too, for the progress bar."""
    waiting: list[Record] = []
    for records in searched:
        waiting += records
        rows = judge.batch.rows
        while waiting and len(waiting) >= min(rows, len(judge.source) // groups):
            yield waiting[:rows]
            waiting = waiting[rows:]
        yield []
    yield waiting


def kept_points(
    judge: Judge, threat: Threat, records: list[Record]
) -> tuple[list[int], torch.Tensor, torch.Tensor]:
    """The records' ids, clean images and worst points, on the CPU."""
    ids = [record.id for record in records]
    clean = judge.source.read(ids).cpu()
    points = clean.clone()
    for row, record in enumerate(records):
        if record.adversarial is not None:
            points[row] = record.adversarial
    if not threat.allows(points, clean).all():
        raise left_the_ball(threat)
    return ids, clean, points

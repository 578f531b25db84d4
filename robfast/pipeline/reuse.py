"""Going on from an earlier result, so that the new figure is never the weaker one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from robfast.core.budget import COMPARING_DRAWS
from robfast.core.errors import InputError
from robfast.core.job_spec import JobSpec
from robfast.core.notes import note
from robfast.core.record import Note, Record
from robfast.core.tasks import Task
from robfast.core.verdict import FOOLED, Verdict
from robfast.core.workers import Workers
from robfast.model.draws import drawn_margins
from robfast.model.judge import Judge
from robfast.results.identity import differences
from robfast.results.verification import check_records
from robfast.store.folder import Folder

NOTES_OF_ONE_ATTACK = {Note.CLOSE, Note.AUDITED, Note.AUDIT_SURVIVED}


def check_comparable(folder: Folder, spec: JobSpec, access: str) -> None:
    """Whether the folder's examples count for this job."""
    path = folder.path
    earlier = folder.spec
    if earlier.norm != spec.norm:
        raise InputError(
            f"{path} holds examples of the threat {earlier.norm}, which do not count for "
            f"{spec.norm}; evaluate each threat alone, and count the samples that "
            "survive both with `a.robust & b.robust`, or with `robfast paper --threats`"
        )
    if changes := differences(spec, earlier, ("goal", "region", "bounds")):
        raise InputError(
            f"{path} is of another goal or threat ({changes}); match it, or start afresh"
        )
    if changes := differences(spec, earlier, ("weights", "data", "mean", "std", "channels_last")):
        raise InputError(f"{path} is of another model or other data ({changes})")
    if folder.facts and (folder.latest.access == "labels") != (access == "labels"):
        raise InputError(
            f'only one of {path} and this job has access="labels", so their models cannot be '
            "compared; evaluate afresh, and combine the two with `a.robust & b.robust`"
        )
    if earlier.eps > spec.eps:
        raise InputError(
            f"{path} has the larger eps {earlier.eps:g}, so its successes do not count"
        )
    if spec.keeps_images and not earlier.keeps_images:
        raise InputError(f"{path} has no adversarial images, so leave them out here too")
    if isinstance(folder.objective, Task) and earlier.is_curve and not earlier.keeps_images:
        raise InputError(f"{path} has neither measurements nor images to measure; start afresh")


class EarlierResult:
    """A classifier's broken samples stand, once the present model has confirmed them. So do those
    of a task that only counts successes. Any other sample of a task or a random model is attacked
    again, and keeps the worse of its two points."""

    def __init__(self, folder: Folder, spec: JobSpec, judge: Judge, workers: Workers) -> None:
        check_comparable(folder, spec, judge.access)
        self.folder = folder
        self.keeps_images = spec.keeps_images
        self.judge = judge
        self.task = judge.objective if isinstance(judge.objective, Task) else None
        self.workers = workers
        self.flipped = self.check_records()
        if not folder.is_finished and workers.rank == 0:
            done = f"{len(folder.records)} of {folder.count}"
            note(f"{folder.path} has {done} samples; the rest start afresh")

    def check_records(self) -> set[int]:
        """Returns the ids whose verdicts rounding has flipped."""
        folder = self.folder
        ids = sorted(folder.records)
        if folder.fingerprints.model:  # so the survivors can wait for the clean pass
            ids = [index for index in ids if not folder.records[index].robust]
        share = self.workers.share(ids)
        flipped = self.workers.gather(lambda: check_records(folder, share, self.judge))
        return set[int]().union(*flipped)

    def stands(self, earlier: Record) -> bool:
        """Whether this job can go on with the record, or else must make a new one."""
        if earlier.id in self.flipped or self.judge.is_random:
            return False
        if self.task:
            return earlier.has_worst_point and not earlier.robust and not self.task.is_graded
        return True

    def take_over(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        """The first stage."""
        continued = [self.continued(record) for record in records]
        yield [record for record in continued if record.robust]
        for record in self.workers.share([record for record in continued if not record.robust]):
            if self.keeps_images and record.id in self.folder.examples:
                record.adversarial = self.folder.examples[record.id]
            yield [record]

    def continued(self, fresh: Record) -> Record:
        earlier = self.folder.records.get(fresh.id)
        if earlier is None:
            return fresh
        if self.stands(earlier):
            return replace(earlier, label=fresh.label, notes=earlier.notes - NOTES_OF_ONE_ATTACK)
        return replace(fresh, forwards=earlier.forwards, backwards=earlier.backwards)

    def keep_worse_points(self, finished: list[Record]) -> None:
        """Gives each record that was made anew its earlier point, if that is the worse one."""
        records = [
            record
            for record in finished
            if record.has_worst_point
            and record.id in self.folder.examples
            and not self.stands(self.folder.records[record.id])
        ]
        if not records:
            return
        if not self.folder.spec.keeps_images:
            self.compare_recorded_margins(records)
            return
        points = torch.stack([self.folder.examples[record.id] for record in records])
        if self.task:
            self.compare_measurements(self.task, records, points)
        else:
            self.compare_on_common_draws(records, points)

    def compare_recorded_margins(self, records: list[Record]) -> None:
        for record in records:
            earlier = self.folder.records[record.id]
            if earlier.margin <= record.margin:
                record.take_outcome(earlier, point=None)

    def compare_measurements(self, task: Task, records: list[Record], points: Tensor) -> None:
        """The present model measures the earlier points, as it did the new ones."""
        measurements = self.judge.measured(task, points, [record.id for record in records])
        for record, point, measured in zip(records, points, measurements, strict=True):
            record.forwards += 1
            if measured.verdict == Verdict.INVALID or measured.margin > record.margin:
                continue
            assert record.measured is not None
            record.measured = [record.measured[0], measured.value]
            record.adversarial = point.clone()
            record.margin = measured.margin
            if task.limit is not None and record.correct and measured.verdict in FOOLED:
                record.verdict = Verdict(measured.verdict).name.lower()
                record.attack = self.folder.records[record.id].attack

    def compare_on_common_draws(self, records: list[Record], points: Tensor) -> None:
        """To choose by the draws that give the figure would make it too low, so new ones choose."""
        ids = [record.id for record in records]
        new_points = torch.stack([r.adversarial for r in records if r.adversarial is not None])
        is_worse = self.mean_margins(points, ids) <= self.mean_margins(new_points, ids)
        for row, record in enumerate(records):
            record.forwards += 2 * COMPARING_DRAWS
            earlier = self.folder.records[record.id]
            if is_worse[row] and earlier.has_worst_point:
                record.take_outcome(earlier, points[row].clone())

    def mean_margins(self, points: Tensor, ids: list[int]) -> Tensor:
        """Every call has the same draws."""
        judge = self.judge
        forms = [judge.with_same_draws(judge.model, seed) for seed in range(COMPARING_DRAWS)]
        draws = [judge.outputs(points, form).float() for form in forms]
        return drawn_margins(judge, draws, ids).mean(0)

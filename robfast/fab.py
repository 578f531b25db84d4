"""FAB-T from the `pyautoattack` package. It works on whole batches, outside the engine."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from robfast import losses
from robfast.attacks.fab import FAB
from robfast.data.sources import Source
from robfast.engine.job import Job, Logits, Models, Record
from robfast.engine.passes import Model, Objective, gradient_pass
from robfast.verdict import Bounds, is_feasible, judge


def fab_run(
    model: Model, images: Tensor, labels: Tensor, rank: int, steps: int, bounds: Bounds
) -> tuple[Tensor, list[bool], int, int]:
    """For each image: the closest point found towards the class of this rank, whether any of its
    gradients was usable, and its passes."""
    from pyautoattack.fab_pt import FABAttack_PT

    forwards = backwards = 0
    had_slope = torch.zeros_like(labels, dtype=torch.bool)

    def predict(x: Tensor) -> Tensor:
        nonlocal forwards
        forwards += len(x)
        return model(bounds.low + bounds.span * x).float()  # the package works in [0, 1]

    # In place of the package's own, which would leave gradients on the model's weights.
    def gradient(x: Tensor, y: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal backwards
        backwards += len(x)
        goal = Objective([(losses.targeted_margin, len(x))], y, targets)
        _, margins, backward = gradient_pass(predict, x.detach(), goal)
        slopes = backward()
        usable = slopes.reshape(len(x), -1).abs().sum(1) > 0
        # If the package drops an image that it finds wrong, the rows no longer match.
        had_slope.logical_or_(usable if len(x) == len(images) else usable.any())
        return margins[:, None], slopes[:, None]

    attack = FABAttack_PT(predict, norm="Linf", n_iter=steps, device=images.device)
    attack.get_diff_logits_grads_batch_targeted = gradient
    attack.target_class = rank
    with torch.no_grad():
        points = attack.attack_single_run(
            (images - bounds.low) / bounds.span, labels, is_targeted=True
        )
    points = (bounds.low + bounds.span * points).clamp(*bounds.in_float32)
    return points, had_slope.tolist(), -(-forwards // len(images)), -(-backwards // len(images))


def fab_targeted(
    models: Models, source: Source, logits: Logits, ids: Iterable[int], job: Job
) -> Iterator[list[Record]]:
    fabs, bounds = [attack for attack in job.attacks if isinstance(attack, FAB)], source.bounds
    for batch, images in source.batches(ids, job.batch.rows):
        records = [Record(index) for index in batch]
        rivals = (models.survey.view.classes if models.survey else len(logits[batch[0]])) - 1
        for rank, steps in ((2 + i, a.steps) for a in fabs for i in range(min(a.targets, rivals))):
            if not (live := [row for row, record in enumerate(records) if not record.broken]):
                break
            clean, labels = images[live].to(job.device), source.labels[batch][live].to(job.device)
            points, had_slope, forwards, backwards = fab_run(
                models.exact, clean, labels, rank, steps, bounds
            )
            with torch.no_grad():
                outputs = models.own(points.clone())
            inside, verdicts = is_feasible(points, clean, job.eps, bounds), judge(outputs, labels)
            for i, record in enumerate(records[row] for row in live):
                record.extend(Record(record.id, forwards + 1, backwards, had_slope=had_slope[i]))
                if inside[i]:
                    found = points[i].cpu(), int(verdicts[i]), outputs[i].tolist(), int(labels[i])
                    record.offer(*found, "fab-t")
            yield []
        yield records

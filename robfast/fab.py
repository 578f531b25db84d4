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
) -> tuple[Tensor, int, int]:
    """The closest points found towards the class of this rank, and the passes for each image."""
    from pyautoattack.fab_pt import FABAttack_PT

    forwards = backwards = 0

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
        return margins[:, None], backward()[:, None]

    attack = FABAttack_PT(predict, norm="Linf", n_iter=steps, device=images.device)
    attack.get_diff_logits_grads_batch_targeted = gradient
    attack.target_class = rank
    with torch.no_grad():
        points = attack.attack_single_run(
            (images - bounds.low) / bounds.span, labels, is_targeted=True
        )
    points = (bounds.low + bounds.span * points).clamp(*bounds.in_float32)
    return points, -(-forwards // len(images)), -(-backwards // len(images))


def fab_targeted(
    models: Models, source: Source, logits: Logits, ids: Iterable[int], job: Job
) -> Iterator[list[Record]]:
    fabs, bounds = [attack for attack in job.attacks if isinstance(attack, FAB)], source.bounds
    for batch, images in source.batches(ids, job.batch.rows):
        records = [Record(index) for index in batch]
        rivals = len(logits[batch[0]]) - 1
        for rank, steps in ((2 + i, a.steps) for a in fabs for i in range(min(a.targets, rivals))):
            if not (live := [row for row, record in enumerate(records) if not record.broken]):
                break
            clean, labels = images[live].to(job.device), source.labels[batch][live].to(job.device)
            points, forwards, backwards = fab_run(models.exact, clean, labels, rank, steps, bounds)
            with torch.no_grad():
                outputs = models.own(points.clone())
            inside, verdicts = is_feasible(points, clean, job.eps, bounds), judge(outputs, labels)
            for i, record in enumerate(records[row] for row in live):
                record.forwards += forwards + 1
                record.backwards += backwards
                if inside[i]:
                    found = points[i].cpu(), int(verdicts[i]), outputs[i].tolist(), int(labels[i])
                    record.offer(*found, "fab-t")
            yield []
        yield records

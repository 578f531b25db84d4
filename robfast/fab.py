"""FAB-T from the `pyautoattack` package. It works on whole batches, outside the engine."""

from collections.abc import Iterator

import torch
from torch import Tensor

from robfast import losses
from robfast.engine.job import Job, Models, Record
from robfast.engine.passes import Model, Objective, gradient_pass
from robfast.verdict import is_feasible, judge

TARGETS = 9


def fab_run(model: Model, images: Tensor, labels: Tensor, rank: int) -> tuple[Tensor, int, int]:
    """The closest points found towards the class of this rank, and the passes for each image."""
    from pyautoattack.fab_pt import FABAttack_PT

    forwards = backwards = 0

    def predict(x: Tensor) -> Tensor:
        nonlocal forwards
        forwards += len(x)
        return model(x.clone())

    # In place of the package's own, which would leave gradients on the model's weights.
    def gradient(x: Tensor, y: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal backwards
        backwards += len(x)
        goal = Objective([(losses.targeted_margin, len(x))], y, targets)
        _, margins, backward = gradient_pass(predict, x.detach(), goal)
        return margins[:, None], backward()[:, None]

    attack = FABAttack_PT(predict, norm="Linf", n_iter=100, device=images.device)
    attack.get_diff_logits_grads_batch_targeted = gradient
    attack.target_class = rank
    with torch.no_grad():
        points = attack.attack_single_run(images, labels, is_targeted=True)
    return points, -(-forwards // len(images)), -(-backwards // len(images))


def fab_targeted(
    models: Models, images: Tensor, labels: Tensor, logits: Tensor, ids: list[int], job: Job
) -> Iterator[list[Record]]:
    model, size = models.own, job.batch.rows
    for start in range(0, len(ids), size):
        records = [Record(i) for i in ids[start : start + size]]
        for rank in range(2, 2 + min(TARGETS, logits.shape[1] - 1)):
            if not (live := [record for record in records if record.adversarial is None]):
                break
            rows = [record.id for record in live]
            clean, truth = images[rows].to(job.device), labels[rows].to(job.device)
            points, forwards, backwards = fab_run(model, clean, truth, rank)
            inside = is_feasible(points, clean, job.eps).tolist()
            with torch.no_grad():
                verdicts = judge(model(points.clone()), truth).tolist()
            for record, point, feasible, verdict in zip(
                live, points, inside, verdicts, strict=True
            ):
                record.forwards += forwards + 1
                record.backwards += backwards
                if feasible:
                    record.offer(point.cpu(), verdict)
        yield records

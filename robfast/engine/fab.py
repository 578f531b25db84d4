"""FAB-T from the `pyautoattack` package. It works on whole batches, outside the engine."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from robfast.attacks.fab import FAB
from robfast.core import losses
from robfast.core.record import Record
from robfast.core.threat import Bounds
from robfast.core.verdict import Model, judge
from robfast.data.sources import Source
from robfast.engine.job import Job, ModelRunner
from robfast.model.passes import Objective, gradient_pass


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
    job: Job, model: ModelRunner, source: Source, classes: int, records: Iterable[Record]
) -> Iterator[list[Record]]:
    fabs, by_id = [a for a in job.attacks if isinstance(a, FAB)], {r.id: r for r in records}
    runs = [(2 + i, fab.steps) for fab in fabs for i in range(min(fab.targets, classes - 1))]
    for ids, images in source.batches(by_id, model.batch.rows):
        for rank, steps in runs:
            if not (live := [row for row, index in enumerate(ids) if by_id[index].robust]):
                break
            clean, labels = (part[live].to(model.device) for part in (images, source.labels[ids]))
            points, had_slope, forwards, backwards = fab_run(
                model.exact, clean, labels, rank, steps, job.threat.bounds
            )
            with torch.no_grad():
                outputs = model.judge(points.clone())
            inside, verdicts = job.threat.allows(points, clean), judge(outputs, labels)
            for i, record in enumerate(by_id[ids[row]] for row in live):
                record.forwards += forwards + 1
                record.backwards += backwards
                record.had_slope = record.had_slope or had_slope[i]
                if inside[i]:
                    record.offer(points[i].cpu(), int(verdicts[i]), outputs[i].tolist(), "fab-t")
            yield []
        yield [by_id[index] for index in ids]

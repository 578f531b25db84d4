"""PGD on a whole batch at once. Its plan is fixed, so nothing here waits for the device."""

import numpy as np
import torch
from torch import Tensor

from robfast.attacks.pgd import PGD
from robfast.core.threat import per_row
from robfast.engine.ball import ball_of
from robfast.engine.job import Job
from robfast.kernels import Move, Plane, new_commands
from robfast.kernels.table import uninitialised_state, upload
from robfast.model.passes import Losses, forward_pass, gradient_pass
from robfast.search.search_model import SearchModel


def highest_points(
    job: Job, attack: PGD, search: SearchModel, clean: Tensor
) -> tuple[Tensor, Tensor]:
    """And for each image, whether NaN in its loss or its gradient held the attack up."""
    count = len(clean)
    shape = clean.shape[1:]
    device = clean.device
    rows = torch.arange(count, device=device)
    columns = upload(search.judge.source.labels.clone(), device)
    ball = ball_of(job.threat, count, shape, device, job.backend(None, device, shape))
    model = search.scorer(None, columns, rows, is_exact=False)
    losses = Losses([(job.objective.loss(attack.plan.loss), count)], columns, columns)
    state = uninitialised_state(count, shape.numel(), 1, device)
    state[Plane.CLEAN] = ball.load(rows, clean).flatten(1)
    commands = new_commands(count, norm=ball.norm, eps=ball.eps, low=ball.low, high=ball.high)
    if job.radius_shares is not None:
        commands["eps"] = commands["radius"] = ball.eps * job.radius_shares
    commands["sample"] = np.arange(count)
    commands["size"] = attack.relative_step * np.minimum(commands["eps"], ball.reach)
    best = clean
    highest = torch.full((count,), -torch.inf, device=device)

    def move(kind: Move, gradient: Tensor) -> Tensor:
        commands["move"] = kind
        ball.step(state, gradient, commands.copy(), job.seed)
        return ball.images(rows, state[Plane.POINT].view(clean.shape))

    def keep(points: Tensor, values: Tensor) -> None:
        nonlocal best, highest
        is_better = values >= highest
        best = torch.where(per_row(is_better, clean), points, best)
        highest = torch.where(is_better, values, highest)

    for run in range(attack.runs):
        commands["run"] = run
        points = move(attack.plan.start, state[0, :0])
        for _ in range(attack.steps):
            _, values, backward = gradient_pass(model, points.clone(), losses)
            gradient = ball.gradient(rows, backward())
            keep(points, values)
            points = move(Move.ASCEND, gradient.flatten(1).contiguous())
        keep(points, forward_pass(model, points.clone(), losses)[1])
    has_nan_gradient = gradient.flatten(1).sum(1).isnan()  # the last: such a point stays put
    return best, has_nan_gradient | (highest == -torch.inf)

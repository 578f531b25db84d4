"""PGD on a whole batch at once. Its plan is fixed, so nothing here waits for the device."""

import numpy as np
import torch
from torch import Tensor

from robfast.attacks.pgd import PGD
from robfast.core.threat import Threat, float32_below
from robfast.core.verdict import Model
from robfast.engine.chart import BALL, Chart
from robfast.kernels import Move, Norm, Plane, dispatch, new_commands, new_state
from robfast.model.passes import Objective, forward_pass, gradient_pass


def highest_points(
    model: Model,
    clean: Tensor,
    objective: Objective,
    attack: PGD,
    threat: Threat,
    seed: int,
    backend: str,
) -> Tensor:
    count, device, rows = len(clean), clean.device, torch.arange(len(clean), device=clean.device)
    chart = threat.region and Chart(threat, threat.region, count, clean.shape[1:], device)
    state, kernel = new_state(count, clean[0].numel(), 1, device), dispatch.load(backend)
    state[Plane.CLEAN] = (chart.load(rows, clean) if chart else clean).flatten(1)
    ball = BALL if chart else threat
    eps, (low, high) = float32_below(ball.eps), ball.bounds.in_float32
    reach = min(eps, high - low) if ball.norm == "L1" else eps
    fields: dict[str, float] = {
        "norm": Norm[ball.norm.upper()],
        "eps": eps,
        "low": low,
        "high": high,
    }
    commands = new_commands(
        count, sample=np.arange(count), size=attack.relative_step * reach, **fields
    )
    best, highest = clean, torch.full((count,), -torch.inf, device=device)

    def move(kind: Move, gradient: Tensor) -> Tensor:
        commands["move"] = kind
        kernel(state, gradient, commands.copy(), seed)
        points = state[Plane.POINT].view(clean.shape)
        return chart.images(rows, points) if chart else points

    def keep(points: Tensor, losses: Tensor) -> None:
        nonlocal best, highest
        is_better = losses >= highest
        best = torch.where(is_better.view(-1, *[1] * (clean.ndim - 1)), points, best)
        highest = torch.where(is_better, losses, highest)

    for run in range(attack.runs):
        commands["run"] = run
        points = move(attack.plan.start, state[0, :0])
        for _ in range(attack.steps):
            _, losses, backward = gradient_pass(model, points.clone(), objective)
            gradient = chart.gradient(rows, backward()) if chart else backward()
            keep(points, losses)
            points = move(Move.ASCEND, gradient.flatten(1).contiguous())
        keep(points, forward_pass(model, points.clone(), objective)[1])
    return best

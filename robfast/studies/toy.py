"""Both searches on the ACG paper's function of two variables, which has many local maxima."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robfast.evaluation import evaluate
from robfast.studies.findings import Findings, Rows, panels, step_rows
from robfast.studies.paths import PAIR

START, EPS = (0.3, -0.2), 2.0  # the box is the ball about the start
ABOVE_ALL = 3.0  # the label's logit, so that no search ends early


def height(points: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    waves = (torch.cos(math.tau * x) + torch.cos(math.tau * y)) / 2
    return -10 * torch.exp(-0.2 * torch.sqrt((x**4 + y**2) / 2)) + torch.exp(waves)


class Landscape:
    """A model whose margin loss is the height, and which remembers where it was asked."""

    def __init__(self) -> None:
        self.asked: list[Tensor] = []

    def __call__(self, points: Tensor) -> Tensor:
        self.asked.append(points.detach()[0].clone())
        heights = height(points)
        return torch.stack([torch.full_like(heights, ABOVE_ALL), heights], 1)


def toy() -> Findings:
    figure, axes = panels(2, lines=12, width=4.6)
    sides = [torch.linspace(centre - EPS, centre + EPS, 200) for centre in START]
    grid = torch.stack(torch.meshgrid(*sides, indexing="xy"), -1)
    table: Rows = []
    curves = {}
    for ax, (name, attack) in zip(axes, PAIR.items(), strict=True):
        model = Landscape()
        evaluate(model, torch.tensor([START]), [0], EPS, attack, bounds=(-5, 5), tune="off")
        path = torch.stack(model.asked[-attack.steps - 1 :])
        (x, y), heights = path.T.numpy(), height(path).numpy()
        curves[name], best = {"x": x, "y": y, "height": heights}, int(np.argmax(heights))
        table.append({"attack": name} | {k: float(v[best]) for k, v in curves[name].items()})
        filled = ax.contourf(
            *(side.numpy() for side in sides), height(grid).numpy(), 24, cmap="cividis"
        )
        ax.plot(x, y, ".-", color="C3", linewidth=0.8, clip_on=False, label="path")
        marks: dict[str, Any] = {"color": "white", "markeredgecolor": "black", "clip_on": False}
        ax.plot(*START, "o", markersize=8, label="start", **marks)
        ax.plot(x[best], y[best], "*", markersize=15, label="best point", **marks)
        ax.set(title=f"{name}: best {heights[best]:.2f}", xlabel="x", ylabel="y", aspect="equal")
    figure.colorbar(filled, ax=axes, label="f(x, y), which the search climbs")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"toy: from {START}, in the box of radius {EPS:g} about it")
    return Findings(table, figure, step_rows(curves))

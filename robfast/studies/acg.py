"""The ACG paper's analyses: how its search differs from APGD's, and which parts of it matter."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from torch import Tensor

from robfast.attacks import cascade
from robfast.attacks.acg import ACG, RULES
from robfast.engine.diversity import WINDOW
from robfast.evaluation import evaluate
from robfast.studies.figures import (
    Rows,
    StudyResult,
    draw_column,
    draw_curves,
    panels,
    step_rows,
    table_figure,
)
from robfast.studies.lab import Flags, Lab
from robfast.studies.variants import Baseline, ToACG, ToAPGD

PAIR = {"ACG": ACG(runs=1), "APGD": Baseline(runs=1)}


def mean_diversity(steps: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(steps["diversity"][:, WINDOW - 1 :].mean(1))


def target_changes(steps: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(np.count_nonzero(np.diff(steps["rival"]), axis=1))


def ends_apart(lab: Lab) -> dict[str, Flags]:
    """By who succeeded: for each such sample, whether the best points' wrong classes differ."""
    fooled, classes = [], []
    for attack in PAIR.values():
        steps = lab.steps(attack)
        result = lab.run(attack, traced=True)
        fooled.append(~result.robust[result.clean].numpy())
        classes.append(steps["rival"][np.arange(len(steps)), steps["best_loss"].argmax(1)])
    acg, apgd = fooled
    apart = classes[0] != classes[1]
    groups = {"both": acg & apgd, "only ACG": acg & ~apgd, "only APGD": apgd & ~acg}
    return {name: apart[group] for name, group in (groups | {"neither": ~acg & ~apgd}).items()}


def diversity(lab: Lab) -> StudyResult:
    curves: dict[str, dict[str, NDArray[Any]]] = {}
    for name, attack in PAIR.items():
        steps = lab.steps(attack)
        means = {key: steps[key].mean(0) for key in ("diversity", "best_loss", "moved", "cut")}
        # A ratio of means, since a search that is stuck in a corner moves by 0.
        cut, moved = means.pop("cut"), means["moved"]
        curves[name] = means | {"cut_share": cut / np.where(moved > 0, moved, np.nan)}
    figure, axes = panels(4, width=3.2)
    for ax, column in zip(axes, curves["ACG"], strict=True):
        draw_curves(ax, {name: curves[name][column] for name in PAIR}, column)
    losses = np.array([curve["best_loss"] for curve in curves.values()])
    if (early := losses[:, 2].min()) < losses.max():  # the first steps would dwarf the rest
        axes[1].set_ylim(early, early + 1.05 * (losses.max() - early))
    axes[0].legend()
    table = [
        {"attack": name}
        | {key: float(np.ma.masked_invalid(values).mean()) for key, values in curve.items()}
        | {"best_loss": float(curve["best_loss"][-1])}
        for name, curve in curves.items()
    ]
    return StudyResult(table, figure, step_rows(curves))


def targets(lab: Lab) -> StudyResult:
    changes: Rows = []
    for name, attack in PAIR.items():
        counts = target_changes(lab.steps(attack))
        figures = {"changed": 100 * float((counts > 0).mean()), "changes": float(counts.mean())}
        changes.append({"samples_of": name, "n": len(counts)} | figures)
    endings = [
        {"samples_of": f"{name} ({len(apart)})", "n": len(apart)}
        | {"ended_apart": 100 * float(apart.mean()) if len(apart) else None}
        for name, apart in ends_apart(lab).items()
    ]
    figure, axes = panels(3, lines=5)
    drawn = (
        (changes, "changed", "samples whose likeliest wrong class changes, %"),
        (changes, "changes", "changes per sample"),
        (endings, "ended_apart", "ACG and APGD end on different classes, %"),
    )
    for ax, (rows, column, title) in zip(axes, drawn, strict=True):
        draw_column(ax, rows, column, "samples_of")
        ax.set_xlabel(title)
    axes[2].set_ylabel("who succeeded (samples)")
    return StudyResult(changes + endings, figure)


BETAS = {rule.upper(): ACG(beta=rule) for rule in RULES} | {
    "HS, clamped": ACG(clamp=True),
    "−HS": ACG(released_sign=True),
    "−HS, clamped (released)": ACG(released_sign=True, clamp=True),
}
SIZES = {"ε": 1.0} | {f"ε/{2**i}": 0.5**i for i in range(1, 7)}


def clamped_share(lab: Lab, attack: ACG) -> np.typing.NDArray[np.float64]:
    """Per sample. The first step has no β, and the last point no step."""
    return np.asarray((lab.steps(replace(attack, runs=1))["beta"][:, 1:-1] == 0).mean(1))


def success_and_diversity(lab: Lab, attacks: dict[str, ACG]) -> Rows:
    """Success is of five runs, as in the paper, and the index is of the first."""
    return [
        {
            "attack": name,
            "success": lab.tally(attack).figures()["success"],
            "diversity": float(mean_diversity(lab.steps(replace(attack, runs=1))).mean()),
        }
        for name, attack in attacks.items()
    ]


def beta(lab: Lab) -> StudyResult:
    table = success_and_diversity(lab, BETAS)
    for row, attack in zip(table, BETAS.values(), strict=True):
        row["clamped"] = 100 * float(clamped_share(lab, attack).mean()) if attack.clamp else None
    return StudyResult(table, table_figure(table, "success", "diversity", "clamped"))


def switch(lab: Lab) -> StudyResult:
    ways = {"APGD → ACG": ToACG, "ACG → APGD": ToAPGD}
    attacks: dict[str, ACG] = {"APGD": Baseline(), "ACG": ACG()}
    attacks |= {f"{way} at {at}": ways[way](size=SIZES[at]) for way in ways for at in SIZES}
    table = success_and_diversity(lab, attacks)
    curves = {
        name: lab.steps(replace(attack, runs=1))["diversity"].mean(0)
        for name, attack in attacks.items()
    }
    figure, (first, *others) = panels(3, lines=14)
    draw_column(first, table, "success")
    colours = [*colormaps["viridis"](np.linspace(0, 0.9, len(SIZES))), "C3", "0.6"]
    for ax, way in zip(others, ways, strict=True):
        shown = {f"at {at}": curves[f"{way} at {at}"] for at in SIZES}
        draw_curves(ax, shown | {name: curves[name] for name in PAIR}, "diversity", colours)
        ax.set_title(way)
    others[0].legend()
    return StudyResult(table, figure, step_rows({k: {"diversity": v} for k, v in curves.items()}))


def restarts(lab: Lab) -> StudyResult:
    apgd_ce, *rest = cascade("autoattack")
    lab.run(ACG(steps=1, runs=1))  # so that no timed attack pays for warming up
    lengths = [("margin", 1, 100), ("margin", 5, 100), ("margin", 1, 500)]
    table: Rows = []
    for loss, runs, steps in [*lengths, ("ce", 5, 100), ("dlr", 5, 100)]:
        for name, kind in (("APGD", Baseline), ("ACG", ACG)):
            attack = kind(steps=steps, runs=runs, loss=loss)
            row = {"attack": f"{name}, {runs} × {steps} steps, {loss}"}
            table.append(row | lab.tally(attack).figures() | {"seconds": lab.run(attack).seconds})
    for name, first in (
        ("AutoAttack", apgd_ce),
        ("AutoAttack with ACG-CE", ACG(runs=1, loss="ce")),
    ):
        table.append({"attack": name} | lab.tally(first, *rest).figures())
    return StudyResult(table, table_figure(table, "success", "passes", "seconds"))


START, EPS = (0.3, -0.2), 2.0  # the box is the ball about the start
ABOVE_ALL = 3.0  # the label's logit, so that no search ends early


def height(points: Tensor) -> Tensor:
    x, y = points.unbind(-1)
    waves = (torch.cos(math.tau * x) + torch.cos(math.tau * y)) / 2
    return -10 * torch.exp(-0.2 * torch.sqrt((x**4 + y**2) / 2)) + torch.exp(waves)


class Landscape:
    """A model whose margin loss is the height, and which records its inputs."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.last_gradient = 0  # its place among the inputs

    def path(self, steps: int) -> Tensor:
        """A search's points: those with a gradient, and the one after them."""
        end = self.last_gradient + 2
        return torch.stack(self.inputs[end - steps - 1 : end])

    def __call__(self, points: Tensor) -> Tensor:
        if points.requires_grad:
            self.last_gradient = len(self.inputs)
        self.inputs.append(points.detach()[0].clone())
        heights = height(points)
        return torch.stack([torch.full_like(heights, ABOVE_ALL), heights], 1)


def toy() -> StudyResult:
    """Both searches on the paper's function of two variables, which has many local maxima."""
    figure, axes = panels(2, lines=12, width=4.6)
    sides = [torch.linspace(centre - EPS, centre + EPS, 200) for centre in START]
    grid = torch.stack(torch.meshgrid(*sides, indexing="xy"), -1)
    table: Rows = []
    curves = {}
    for ax, (name, attack) in zip(axes, PAIR.items(), strict=True):
        model = Landscape()
        evaluate(model, torch.tensor([START]), [0], EPS, attack, bounds=(-5, 5), tune="off")
        path = model.path(attack.steps)
        x, y = path.T.numpy()
        heights = height(path).numpy()
        curves[name] = {"x": x, "y": y, "height": heights}
        best = int(np.argmax(heights))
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
    return StudyResult(table, figure, step_rows(curves))

"""How ACG's search differs from APGD's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from robfast.attacks.acg import ACG
from robfast.engine.diversity import WINDOW
from robfast.studies.findings import Findings, Rows, draw_column, draw_curves, panels, step_rows
from robfast.studies.lab import Flags, Lab
from robfast.studies.variants import Baseline

PAIR = {"ACG": ACG(runs=1), "APGD": Baseline(runs=1)}


def mean_diversity(steps: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(steps["diversity"][:, WINDOW - 1 :].mean(1))


def target_changes(steps: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(np.count_nonzero(np.diff(steps["rival"]), axis=1))


def ends_apart(lab: Lab) -> dict[str, Flags]:
    """By who succeeded: for each such sample, whether the best points' wrong classes differ."""
    fell, classes = [], []
    for attack in PAIR.values():
        steps, result = lab.steps(attack), lab.run(attack, traced=True)
        fell.append(~result.robust[result.clean].numpy())
        classes.append(steps["rival"][np.arange(len(steps)), steps["best_loss"].argmax(1)])
    (acg, apgd), apart = fell, classes[0] != classes[1]
    groups = {"both": acg & apgd, "only ACG": acg & ~apgd, "only APGD": apgd & ~acg}
    return {name: apart[group] for name, group in (groups | {"neither": ~acg & ~apgd}).items()}


def diversity(lab: Lab) -> Findings:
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
    return Findings(table, figure, step_rows(curves))


def targets(lab: Lab) -> Findings:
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
    return Findings(changes + endings, figure)

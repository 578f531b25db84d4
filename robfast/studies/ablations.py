"""Which parts of ACG matter."""

from dataclasses import replace

import numpy as np
from matplotlib import colormaps

from robfast.attacks import cascade
from robfast.attacks.acg import ACG, RULES
from robfast.studies.findings import (
    Findings,
    Rows,
    draw_column,
    draw_curves,
    panels,
    step_rows,
    table_figure,
)
from robfast.studies.lab import Lab
from robfast.studies.paths import PAIR, mean_diversity
from robfast.studies.variants import Baseline, ToACG, ToAPGD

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


def beta(lab: Lab) -> Findings:
    table = success_and_diversity(lab, BETAS)
    for row, attack in zip(table, BETAS.values(), strict=True):
        row["clamped"] = 100 * float(clamped_share(lab, attack).mean()) if attack.clamp else None
    return Findings(table, table_figure(table, "success", "diversity", "clamped"))


def switch(lab: Lab) -> Findings:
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
    return Findings(table, figure, step_rows({k: {"diversity": v} for k, v in curves.items()}))


def restarts(lab: Lab) -> Findings:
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
    return Findings(table, table_figure(table, "success", "passes", "seconds"))

"""A paper's evaluation section: a table of models against threats, curves, and the methods."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib import rc_context

from robfast.core.errors import writing
from robfast.core.text import as_csv
from robfast.reports import plots
from robfast.reports.files import methods_files, rendered, tabular, write_texts
from robfast.reports.rows import Row
from robfast.results.curve import Curve
from robfast.results.methods import Paragraph, methods_of, span

MISSING = "–"


@dataclass
class Cell:
    """One model under one threat, with a run for each seed."""

    runs: list[Row]

    @property
    def accuracies(self) -> list[float]:
        return [100 * run.result.robust_accuracy for run in self.runs]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for run in self.runs for warning in run.warnings))

    def figures(self) -> dict[str, Any]:
        each = [run.figures() for run in self.runs]
        threat = self.runs[0].folder.threat
        means = (
            "clean",
            "robust",
            "robust_low",
            "robust_high",
            "forwards_per_image",
            "backwards_per_image",
        )
        found = {"norm": threat.norm, "eps": threat.eps, "n": each[0]["n"], "seeds": len(each)}
        found |= {key: round(fmean(figures[key] for figures in each), 4) for key in means}
        spread = round(stdev(self.accuracies), 4) if len(each) > 1 else None
        attack = "; ".join(dict.fromkeys(run.attack for run in self.runs))
        return found | {
            "spread": spread,
            "lowest": round(min(self.accuracies), 4),
            "attack": attack,
        }

    def __str__(self) -> str:
        spread = f" ± {stdev(self.accuracies):.2f}" if len(self.runs) > 1 else ""
        return f"{fmean(self.accuracies):.2f}{spread}" + "*" * bool(self.warnings)


@dataclass
class Paper:
    """Cells by model and threat, and curves by model and norm. Failed runs are left out."""

    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    threats: list[str] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)  # names and errors

    @property
    def all_cells(self) -> list[Cell]:
        return [cell for own in self.cells.values() for cell in own.values()]

    def grid(self) -> list[dict[str, str]]:
        rows = []
        for name, own in self.cells.items():
            clean = [100 * run.result.clean_accuracy for cell in own.values() for run in cell.runs]
            row = {"model": name, "clean": f"{fmean(clean):.2f}" if clean else MISSING}
            rows.append(row | {threat: str(own.get(threat, MISSING)) for threat in self.threats})
        return rows

    def remarks(self) -> list[str]:
        return [
            f"{name} at {threat}: {warning}"
            for name, own in self.cells.items()
            for threat, cell in own.items()
            for warning in cell.warnings
        ]

    def caption(self) -> str:
        figures = [cell.figures() for cell in self.all_cells]
        half_width = max(
            max(f["robust_high"] - f["robust"], f["robust"] - f["robust_low"]) for f in figures
        )
        seeds = [f["seeds"] for f in figures]
        attacks = {run.attack for cell in self.all_cells for run in cell.runs}
        spread = f", as the mean ± standard deviation over {span(seeds)} seeds of the attack"
        is_incomplete = any(len(own) < len(self.threats) for own in self.cells.values())
        return (
            f"Clean and robust accuracy in per cent{spread * (max(seeds) > 1)}. The uncertainty "
            "from the choice of test images is not shown: its 95% Wilson intervals reach up to "
            f"{half_width:.1f} points to either side."
            + " The attack was not the same in every run." * (len(attacks) > 1)
            + " A * marks a figure with a warning." * bool(self.remarks())
            + f" A {MISSING} marks one that was not measured." * is_incomplete
        )

    def methods(self) -> Paragraph:
        curves = "The curves are from one search for the closest adversarial example to each image."
        runs = [run.folder for cell in self.all_cells for run in cell.runs]
        spread = "A ± gives the standard deviation over the attack's seeds, not an interval."
        has_spread = any(len(cell.runs) > 1 for cell in self.all_cells)
        return methods_of(runs, [spread] * has_spread + [curves] * bool(self.curves))


def write_paper(paper: Paper, root: Path) -> list[Path]:
    rows: list[dict[str, Any]] = [
        {"model": name} | cell.figures() | {"warnings": " ".join(cell.warnings)}
        for name, own in paper.cells.items()
        for cell in own.values()
    ]
    texts = {
        "paper.tex": rendered("paper.tex", {}, paper=paper),
        "table.tex": tabular(paper.grid()),
        "table.md": rendered("table.md", {}, paper=paper),
        "table.csv": as_csv(rows),
        "table.json": json.dumps({"version": 1, "cells": rows}, indent=2),
    }
    paths = write_texts(root, texts | methods_files(paper.methods()))
    if not paper.curves:
        return paths
    points = {
        name: [(f["norm"], f["eps"], f["robust"]) for f in rows if f["model"] == name]
        for name in paper.curves
    }
    figure = plots.overlaid(paper.curves, points)
    for path in (pictures := [root / "curves.pdf", root / "curves.png"]):
        with (
            writing(path),
            plots.missing_glyphs_allowed(),
            rc_context({"pdf.fonttype": 42}),
        ):  # no Type 3 fonts
            figure.savefig(path, dpi=150)
    return paths + pictures

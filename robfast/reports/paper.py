"""A paper's evaluation section: a table of models against threats, curves, and the methods."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from matplotlib import rc_context

from robfast.core.errors import writing
from robfast.core.text import as_csv
from robfast.reports import plots
from robfast.reports.files import methods_files, rendered, tabular, write_texts
from robfast.reports.rows import Row
from robfast.results.curve import Curve
from robfast.results.methods import Paragraph, methods_of, span
from robfast.results.metrics import Headline
from robfast.results.work_done import THEN, in_words

MISSING = "–"
UNION = "The union counts the images that survive every threat."


@dataclass
class Cell:
    """One model under one threat, with a run for each seed."""

    runs: list[Row]

    @property
    def accuracies(self) -> list[float]:
        """Or a graded task's headline metric, under attack."""
        return [run.result._headline.attacked for run in self.runs]

    @property
    def headline(self) -> Headline:
        return self.runs[0].result._headline

    def rounded(self, value: float) -> float:
        return round(value, 4) if self.headline.is_share else value

    @property
    def warnings(self) -> list[str]:
        found = list(dict.fromkeys(warning for run in self.runs for warning in run.warnings))
        last_attacks = dict.fromkeys(in_words(run.attack.split(THEN)[-1]) for run in self.runs)
        if len(last_attacks) > 1:
            found.append(f"Its seeds had different attacks: {'; '.join(last_attacks)}.")
        return found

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
        found |= {"metric": self.headline.name} if self.runs[0].folder.is_graded else {}
        for key in means:
            values = [figures[key] for figures in each]
            found[key] = None if None in values else self.rounded(fmean(values))
        spread = self.rounded(stdev(self.accuracies)) if len(each) > 1 else None
        attack = "; ".join(dict.fromkeys(run.attack for run in self.runs))
        return found | {
            "spread": spread,
            "lowest": self.rounded(min(self.accuracies)),
            "attack": attack,
        }

    def text(self, values: list[float]) -> str:
        form = ".2f" if self.headline.is_share else ".2g"
        spread = f" ± {stdev(values):{form}}" if len(values) > 1 else ""
        return self.headline.text(fmean(values)) + spread

    def __str__(self) -> str:
        return self.text(self.accuracies) + "*" * bool(self.warnings)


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

    def union(self, name: str) -> list[float] | None:
        """For each seed that every threat has, the per cent of samples that survive them all."""
        runs = [cell.runs for cell in self.cells[name].values()]
        each = [{run.folder.identity["seed"]: run.result for run in own} for own in runs]
        seeds = set.intersection(*map(set, each)) if len(each) == len(self.threats) else ()
        survived = ([own[seed].robust for own in each] for seed in sorted(seeds))
        return [100 * float(torch.stack(s).all(0).double().mean()) for s in survived] or None

    @property
    def has_union(self) -> bool:
        """Within one norm it would repeat the largest radius. It needs verdicts, and no draws."""
        runs = [run for cell in self.all_cells for run in cell.runs]
        are_counts = not any(run.folder.is_graded or run.result.expected for run in runs)
        return are_counts and len({run.folder.threat.norm for run in runs}) > 1

    def grid(self) -> list[dict[str, str]]:
        rows = []
        for name, own in self.cells.items():
            found = [run.result._headline for cell in own.values() for run in cell.runs]
            clean = found[0].text(fmean(one.clean for one in found)) if found else MISSING
            row = {"model": name, "clean": clean}
            row |= {threat: str(own.get(threat, MISSING)) for threat in self.threats}
            if self.has_union:
                shares, cells = self.union(name), list(own.values())
                row["union"] = cells[0].text(shares) if shares else MISSING
            rows.append(row)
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
        seeds = [f["seeds"] for f in figures]
        attacks = {run.attack for cell in self.all_cells for run in cell.runs}
        spread = f", as the mean ± standard deviation over {span(seeds)} seeds of the attack"
        is_incomplete = any(len(own) < len(self.threats) for own in self.cells.values())
        what, reach = "Clean and robust accuracy in per cent", ""
        if "metric" in figures[0]:
            what = f"The {self.all_cells[0].headline.caption}, clean and under attack"
        else:
            ends = "robust_low", "robust_high"
            half_width = max(abs(f[end] - f["robust"]) for f in figures for end in ends)
            reach = f": its 95% Wilson intervals reach up to {half_width:.1f} points to either side"
        return (
            f"{what}{spread * (max(seeds) > 1)}. The uncertainty from the choice of test images is "
            f"not shown{reach}."
            + f" {UNION}" * self.has_union
            + " The attack was not the same in every run." * (len(attacks) > 1)
            + " A * marks a figure with a warning." * bool(self.remarks())
            + f" A {MISSING} marks a figure that was not measured." * is_incomplete
        )

    def methods(self) -> Paragraph:
        curves = "The curves are from one search for the closest adversarial example to each image."
        runs = [run.folder for cell in self.all_cells for run in cell.runs]
        spread = "A ± gives the standard deviation over the attack's seeds, not an interval."
        has_spread = any(len(cell.runs) > 1 for cell in self.all_cells)
        more = {spread: has_spread, UNION: self.has_union, curves: bool(self.curves)}
        return methods_of(runs, [sentence for sentence, applies in more.items() if applies])


def write_paper(paper: Paper, root: Path) -> list[Path]:
    rows: list[dict[str, Any]] = [
        {"model": name} | cell.figures() | {"warnings": " ".join(cell.warnings)}
        for name, own in paper.cells.items()
        for cell in own.values()
    ]
    unions = {name: paper.union(name) for name in paper.cells} if paper.has_union else {}
    union = {name: round(fmean(shares), 4) for name, shares in unions.items() if shares}
    if union:
        rows = [row | {"union": union.get(row["model"])} for row in rows]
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
        name: [
            (f["norm"], f["eps"], f["robust"])
            for f in rows
            if f["model"] == name and "metric" not in f  # which is no accuracy
        ]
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

"""A paper's evaluation section: a table of models against threats, curves, and the methods."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from matplotlib import rc_context

from robfast.core.errors import writing
from robfast.core.quantities import ACCURACY
from robfast.core.text import as_csv
from robfast.reports import plots
from robfast.reports.files import methods_files, rendered, tabular, write_texts
from robfast.reports.rows import AttackRow
from robfast.results import audit_text
from robfast.results.curve import Curve
from robfast.results.methods import Paragraph, methods_of, span
from robfast.results.summary import Summary
from robfast.store.audits import StoredAudit

MISSING = "–"
UNION = "The union counts the images that survive every threat."
MEANS = "clean", "robust", "robust_low", "robust_high", "forwards_per_image", "backwards_per_image"


@dataclass
class Cell:
    """One model under one threat, with a run for each seed."""

    runs: list[AttackRow]

    @property
    def summary(self) -> Summary:
        """The first run's, for what they all share."""
        return self.runs[0].summary

    @property
    def audit(self) -> StoredAudit | None:
        """A failed one, or else the first seed's."""
        stored = [run.folder.audit for run in self.runs]
        audits = [audit for audit in stored if audit and audit_text.has_run(audit)]
        return next(filter(audit_text.failed_rows, audits), audits[0] if audits else None)

    @property
    def headlines(self) -> list[float]:
        return [run.summary.headline.number for run in self.runs]

    @property
    def success_rates(self) -> list[float]:
        """Only a transfer attack has them."""
        columns = [run.summary.columns for run in self.runs]
        return [figures["success"].number for figures in columns if "success" in figures]

    @property
    def warnings(self) -> list[str]:
        warnings = list(dict.fromkeys(text for run in self.runs for text in run.summary.warnings))
        last_attacks = dict.fromkeys(run.attacks_in_words[-1] for run in self.runs)
        if len(last_attacks) > 1:
            warnings.append(f"Its seeds had different attacks: {'; '.join(last_attacks)}.")
        return warnings

    def fields(self) -> dict[str, Any]:
        rounded = self.summary.headline.quantity.rounded
        by_seed = [run.summary.fields() for run in self.runs]
        row = self.summary.labels | {"n": self.summary.n, "seeds": len(by_seed)}
        for key in [*MEANS, "success"] if self.success_rates else MEANS:
            values = [fields[key] for fields in by_seed]
            row[key] = None if None in values else rounded(fmean(values))
        row["spread"] = rounded(stdev(self.headlines)) if len(by_seed) > 1 else None
        row["lowest"] = rounded(min(self.headlines))
        row["attack"] = "; ".join(dict.fromkeys(run.attack for run in self.runs))
        return row | audit_text.audit_fields(self.audit)

    def mean_and_spread(self, numbers: list[float]) -> str:
        quantity = self.summary.headline.quantity
        mean = quantity.cell(fmean(numbers))
        if len(numbers) == 1:
            return mean
        form = ".2f" if quantity.is_share else ".2g"
        return f"{mean} ± {stdev(numbers):{form}}"

    def __str__(self) -> str:
        text = self.mean_and_spread(self.headlines)
        if self.success_rates:
            text += f" ({fmean(self.success_rates):.1f})"
        return f"{text}*" if self.warnings else text


@dataclass
class Paper:
    """Cells by model and threat, and curves by model and norm. Failed runs are left out."""

    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    threats: list[str] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)  # names and errors

    @property
    def all_cells(self) -> list[Cell]:
        return [cell for by_threat in self.cells.values() for cell in by_threat.values()]

    @property
    def runs(self) -> list[AttackRow]:
        return [run for cell in self.all_cells for run in cell.runs]

    @property
    def shows_accuracy(self) -> bool:
        """As the curves do."""
        return all(run.summary.headline.quantity == ACCURACY for run in self.runs)

    def union(self, name: str) -> list[float]:
        """For each seed that every threat has, the per cent of samples that survive them all."""
        by_seed: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for threat, cell in self.cells[name].items():
            for run in cell.runs:
                if run.summary.survivors is not None:
                    by_seed[run.seed][threat] = run.summary.survivors
        return [
            100 * float(torch.stack(list(survivors.values())).all(0).double().mean())
            for _, survivors in sorted(by_seed.items())
            if len(survivors) == len(self.threats)
        ]

    @property
    def has_union(self) -> bool:
        """Within one norm it would repeat the largest radius."""
        summaries = [run.summary for run in self.runs]
        norms = {summary.conditions.norm for summary in summaries}
        return len(norms) > 1 and all(summary.survivors is not None for summary in summaries)

    def grid(self) -> list[dict[str, str]]:
        rows = []
        for name, by_threat in self.cells.items():
            cells = list(by_threat.values())
            clean = [run.summary.columns["clean"].number for cell in cells for run in cell.runs]
            row = {"model": name}
            row["clean"] = cells[0].mean_and_spread([fmean(clean)]) if cells else MISSING
            row |= {threat: str(by_threat.get(threat, MISSING)) for threat in self.threats}
            if self.has_union:
                shares = self.union(name)
                row["union"] = cells[0].mean_and_spread(shares) if shares else MISSING
            rows.append(row)
        return rows

    def audit_grid(self) -> list[dict[str, str]]:
        return [
            {"model": name, "threat": threat} | audit_text.audit_cells(cell.audit)
            for name, by_threat in self.cells.items()
            for threat, cell in by_threat.items()
            if cell.audit
        ]

    def audit_caption(self) -> str:
        sentences = ["The audit of one seed of each figure.", audit_text.BOUND_LEGEND]
        sentences.append(audit_text.CHECKS_LEGEND)
        if any(audit_text.NOT_APPLIED in row.values() for row in self.audit_grid()):
            sentences.append(f"A {audit_text.NOT_APPLIED} marks a check that does not apply.")
        return " ".join(sentences)

    def remarks(self) -> list[str]:
        return [
            f"{name} at {threat}: {warning}"
            for name, by_threat in self.cells.items()
            for threat, cell in by_threat.items()
            for warning in cell.warnings
        ]

    def uncertainty(self) -> str:
        reaches = [
            abs(fields[end] - fields["robust"])
            for fields in map(Cell.fields, self.all_cells)
            for end in ("robust_low", "robust_high")
            if fields[end] is not None
        ]
        is_random = any(run.folder.is_random for run in self.runs)
        draws = " and a random model's draws" if is_random else ""
        text = f"The uncertainty from the choice of test images{draws} is not shown"
        if reaches:
            text += (
                f": its 95% Wilson intervals reach up to {max(reaches):.1f} points to either side"
            )
        return f"{text}."

    def caption(self) -> str:
        opening = self.runs[0].summary.caption
        seeds = [len(cell.runs) for cell in self.all_cells]
        if max(seeds) > 1:
            opening += f", as the mean ± standard deviation over {span(seeds)} seeds of the attack"
        sentences = [f"{opening}.", self.uncertainty()]
        if any(cell.success_rates for cell in self.all_cells):
            sentences.append("In brackets is the success rate on the correctly classified images.")
        if self.has_union:
            sentences.append(UNION)
        if len({run.attack for run in self.runs}) > 1:
            sentences.append("The attack was not the same in every run.")
        if self.remarks():
            sentences.append("A * marks a figure with a warning.")
        if any(len(by_threat) < len(self.threats) for by_threat in self.cells.values()):
            sentences.append(f"A {MISSING} marks a figure that was not measured.")
        return " ".join(sentences)

    def methods(self) -> Paragraph:
        sentences = []
        if any(len(cell.runs) > 1 for cell in self.all_cells):
            sentences.append(
                "A ± gives the standard deviation over the attack's seeds, not an interval."
            )
        if self.has_union:
            sentences.append(UNION)
        if self.curves:
            sentences.append(
                "The curves are from one search for the closest adversarial example to each image."
            )
        return methods_of([run.folder for run in self.runs], sentences)


def write_curves(paper: Paper, rows: list[dict[str, Any]], root: Path) -> list[Path]:
    points = defaultdict(list)
    if paper.shows_accuracy:
        for row in rows:
            points[row["model"]].append((row["norm"], row["eps"], row["robust"]))
    figure = plots.overlaid(paper.curves, points)
    paths = [root / "curves.pdf", root / "curves.png"]
    for path in paths:
        no_type_3_fonts = rc_context({"pdf.fonttype": 42})
        with writing(path), plots.missing_glyphs_allowed(), no_type_3_fonts:
            figure.savefig(path, dpi=150)
    return paths


def write_paper(paper: Paper, root: Path) -> list[Path]:
    rows: list[dict[str, Any]] = []
    for name, by_threat in paper.cells.items():
        for cell in by_threat.values():
            row = {"model": name} | cell.fields() | {"warnings": " ".join(cell.warnings)}
            if paper.has_union:
                shares = paper.union(name)
                row["union"] = round(fmean(shares), 4) if shares else None
            rows.append(row)
    texts = {
        "paper.tex": rendered("paper.tex", {}, paper=paper),
        "table.tex": tabular(paper.grid()),
        "table.md": rendered("table.md", {}, paper=paper),
        "table.csv": as_csv(rows),
        "table.json": json.dumps({"version": 1, "cells": rows}, indent=2),
    }
    if paper.audit_grid():
        texts["audit.tex"] = rendered("audit.tex", {}, rows=paper.audit_grid())
    paths = write_texts(root, texts | methods_files(paper.methods()))
    if paper.curves:
        paths += write_curves(paper, rows, root)
    return paths

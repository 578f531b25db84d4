"""Reads a paper from all the runs in its folder, whichever command made them."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

from robfast.catalog.entry import FILE, Entry, read_entry
from robfast.core.errors import RobfastError
from robfast.model.fingerprint import agree
from robfast.reports.efforts import level_of
from robfast.reports.leaderboard import entries_in
from robfast.reports.paper import Cell, Paper
from robfast.reports.rows import Row, read_report
from robfast.results.curve import Curve
from robfast.results.folder import HEADER, Folder
from robfast.results.identity import PIXEL_KEYS
from robfast.results.stored import load

CURVES = "*-curve-to-*"


def boards(root: Path) -> list[Path]:
    found = {header.parents[1] for header in root.glob(f"runs/*-seed-*/*/{HEADER}")}
    return sorted(board for board in found if not board.match(CURVES))


def stored_entries(root: Path) -> list[Entry]:
    return [entry for board in boards(root) for entry in entries_in(board)]


def have_one_subject(one: Folder, other: Folder) -> bool:
    """Whether they are of the same images and model, by its weights and by its outputs."""
    keys = "weights", "data", *PIXEL_KEYS
    if any(one.identity.get(key) != other.identity.get(key) for key in keys):
        return False
    return not (one.fingerprint and other.fingerprint) or agree(one.fingerprint, other.fingerprint)


class RowNames:
    """Other weights, code or images under one name get a row of their own."""

    def __init__(self, runs: list[Row]) -> None:
        self.subjects: dict[str, list[Folder]] = defaultdict(list)
        for run in runs:
            if not any(have_one_subject(run.folder, known) for known in self.subjects[run.name]):
                self.subjects[run.name].append(run.folder)

    def shown(self, name: str, folder: Folder) -> str:
        """Empty if the table has no such row."""

        def label(own: Folder) -> str:
            weights, data = own.identity["weights"] or "", own.identity["data"]
            return f"weights {weights[:6]}, {own.count:,} images {data[:6]}"

        known = self.subjects[name]
        if not (own := next((k for k in known if have_one_subject(folder, k)), None)):
            return ""
        alike = [other for other in known if label(other) == label(own)]
        parts = [label(own)] * (len(alike) < len(known))
        parts += [f"variant {alike.index(own) + 1}"] * (len(alike) > 1)
        return f"{name} ({', '.join(parts)})" if parts else name


def ordered(found: Iterable[str], asked: list[str], before: list[str]) -> list[str]:
    """As the command has them if it names them all, and else as the table had them."""
    names = dict.fromkeys([*asked, *found])
    kept = [name for name in before if name in names and len(names) > len(asked)]
    return list(dict.fromkeys([*kept, *names]))


def read_curves(root: Path, names: RowNames) -> dict[str, dict[str, Curve]]:
    """Of a model's curves in one norm, the longest, and then the one of the highest effort."""
    found = []
    for file in sorted(root.glob(f"runs/{CURVES}/*/{FILE}")):
        with suppress(RobfastError):  # it failed, and its run said why
            entry, folder = read_entry(file.parent), Folder(file.parent)
            if entry and folder.is_finished and (name := names.shown(entry.name, folder)):
                level = level_of(folder.identity["attacks"]) or 0
                found.append((entry.eps, level, name, entry.norm, folder.path))
    curves: dict[str, dict[str, Curve]] = {}
    for (name, norm), path in {(name, norm): p for *_, name, norm, p in sorted(found)}.items():
        curves.setdefault(name, {})[norm] = cast(Curve, load(path))
    return curves


def read_paper(root: Path, models: list[str], threats: list[str]) -> Paper:
    """`models` and `threats` have a row or a column even where nothing has finished."""
    reports = [read_report(board) for board in boards(root)]
    rows = [row for report in reports for table in report.tables for row in table.rows]
    names = RowNames(rows)
    cells: dict[str, dict[str, Cell]] = {}
    for row in sorted(rows, key=lambda row: row.folder.identity["seed"]):
        own = cells.setdefault(names.shown(row.name, row.folder), {})
        own.setdefault(str(row.folder.threat), Cell([])).runs.append(row)
    titles = {(r.folder.threat.norm, r.folder.threat.eps): str(r.folder.threat) for r in rows}
    before = []
    with suppress(OSError, ValueError, LookupError, TypeError):  # it only gives the order
        table = json.loads((root / "table.json").read_bytes())["cells"]
        before = [(cell["model"], titles.get((cell["norm"], cell["eps"]), "")) for cell in table]
    renamed = {name for name, subjects in names.subjects.items() if len(subjects) > 1}
    models = ordered(cells, [m for m in models if m not in renamed], [m for m, _ in before])
    threats = ordered(titles.values(), threats, [threat for _, threat in before])
    curves = read_curves(root, names)
    return Paper(
        {m: {t: cells[m][t] for t in threats if t in cells.get(m, ())} for m in models},
        {m: curves[m] for m in models if m in curves},
        threats,
        [failure for report in reports for failure in report.failures],
    )

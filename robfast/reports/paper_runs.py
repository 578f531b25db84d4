"""Reads a paper from all the runs in its folder, whichever command made them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from robfast.catalog.entry import FILE, Entry, read_entry
from robfast.core.errors import RobfastError
from robfast.core.job_spec import JobSpec
from robfast.model.fingerprint import agree
from robfast.reports.efforts import level_of
from robfast.reports.leaderboard import entries_in
from robfast.reports.paper import Cell, Paper
from robfast.reports.rows import AttackRow
from robfast.reports.tables import read_report
from robfast.results.curve import Curve
from robfast.results.stored import load
from robfast.store.folder import Folder
from robfast.store.formats import HEADER

CURVES = "*-curve-to-*"


def boards(root: Path) -> list[Path]:
    begun = {header.parents[1] for header in root.glob(f"runs/*-seed-*/*/{HEADER}")}
    return sorted(board for board in begun if not board.match(CURVES))


def stored_entries(root: Path) -> list[Entry]:
    return [entry for board in boards(root) for entry in entries_in(board)]


def stored_folders(root: Path) -> Iterator[Folder]:
    for board in boards(root):
        for header in board.glob(f"*/{HEADER}"):
            with suppress(RobfastError):  # it is damaged, and its run will say so
                yield Folder(header.parent)


def stored_specs(root: Path) -> list[JobSpec]:
    return [folder.spec for folder in stored_folders(root)]


def random_models(root: Path) -> set[str]:
    """The names of those that a stored run found to be random."""
    names = set()
    for folder in stored_folders(root):
        with suppress(RobfastError):  # as for a damaged folder
            entry = read_entry(folder.path) if folder.is_random else None
            if entry:
                names.add(entry.name)
    return names


def have_one_subject(one: Folder, other: Folder) -> bool:
    """Whether they are of the same images, goal, surrogates and model, whatever its name."""
    if one.objective.stored() != other.objective.stored():
        return False
    fields = "weights", "data", "mean", "std", "bounds", "surrogate"
    if any(getattr(one.spec, field) != getattr(other.spec, field) for field in fields):
        return False
    first, second = one.fingerprints.model, other.fingerprints.model
    return not (first and second) or agree(first, second)


def weights_and_images(folder: Folder) -> str:
    weights = folder.spec.weights or ""
    return f"weights {weights[:6]}, {folder.count:,} images {folder.spec.data[:6]}"


def goal_in_words(folder: Folder) -> str:
    return str(folder.objective)


def surrogates_in_words(folder: Folder) -> str:
    digests = folder.spec.surrogate
    return f"from {' + '.join(digest[:6] for digest in digests.split(','))}" if digests else ""


class RowNames:
    """Other weights, code, images or goals under one name get a row of their own."""

    def __init__(self, runs: list[AttackRow]) -> None:
        self.subjects: dict[str, list[Folder]] = defaultdict(list)
        for run in runs:
            if not any(have_one_subject(run.folder, known) for known in self.subjects[run.name]):
                self.subjects[run.name].append(run.folder)

    def shown(self, name: str, folder: Folder) -> str:
        """Empty if the table has no such row."""
        subjects = self.subjects[name]
        subject = next((known for known in subjects if have_one_subject(folder, known)), None)
        if subject is None:
            return ""
        parts = []
        alike = subjects
        for label in (weights_and_images, goal_in_words, surrogates_in_words):
            same = [other for other in alike if label(other) == label(subject)]
            if len(same) < len(alike) and label(subject):
                parts.append(label(subject))
            alike = same
        if len(alike) > 1:
            number = next(i for i, other in enumerate(alike, 1) if other is subject)
            parts.append(f"variant {number}")
        return f"{name} ({', '.join(parts)})" if parts else name


def ordered(finished: Iterable[str], asked: list[str], before: list[str]) -> list[str]:
    """As the command has them if it names them all, and else as the table had them."""
    names = dict.fromkeys([*asked, *finished])
    kept = [name for name in before if name in names and len(names) > len(asked)]
    return list(dict.fromkeys([*kept, *names]))


def read_curves(root: Path, names: RowNames) -> dict[str, dict[str, Curve]]:
    """Of a model's curves in one norm, the longest, and then the one of the highest effort."""
    finished = []
    for file in sorted(root.glob(f"runs/{CURVES}/*/{FILE}")):
        with suppress(RobfastError):  # it failed, and its run said why
            entry = read_entry(file.parent)
            folder = Folder(file.parent)
            name = names.shown(entry.name, folder) if entry else ""
            if entry and name and folder.is_finished:
                level = level_of(folder.spec.attacks) or 0
                finished.append((entry.eps, level, name, entry.norm, folder.path))
    curves: dict[str, dict[str, Curve]] = {}
    best = {(name, norm): path for _, _, name, norm, path in sorted(finished)}
    for (name, norm), path in best.items():
        curves.setdefault(name, {})[norm] = cast(Curve, load(path))
    return curves


def read_paper(root: Path, models: list[str], threats: list[str]) -> Paper:
    """`models` and `threats` have a row or a column even where nothing has finished."""
    reports = [read_report(board) for board in boards(root)]
    rows = [row for report in reports for row in report.rows if isinstance(row, AttackRow)]
    names = RowNames(rows)
    cells: dict[str, dict[str, Cell]] = {}
    titles = {}
    for row in sorted(rows, key=lambda row: row.seed):
        conditions = row.summary.conditions
        by_threat = cells.setdefault(names.shown(row.name, row.folder), {})
        by_threat.setdefault(conditions.threat, Cell([])).runs.append(row)
        titles[conditions.norm, conditions.eps] = conditions.threat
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

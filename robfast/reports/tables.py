"""Reads results folders into ranked tables. Only figures that can be compared share a table."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from robfast.catalog.entry import FILE, Entry, read_entry
from robfast.core.errors import InputError, RobfastError
from robfast.data.sources import Source
from robfast.reports.corruptions import board_file_row, corruption_row
from robfast.reports.efforts import begun, first_of
from robfast.reports.rows import PUBLISHED_HEADINGS, AttackRow, Row, read_attack_row, strongest
from robfast.results.audit_text import BOUND_LEGEND, audit_cell
from robfast.results.corruptions import load_corruptions
from robfast.results.work_done import THEN
from robfast.store.corruptions import holds_corruptions
from robfast.store.formats import HEADER
from robfast.store.migrations import corruption_board_files


@dataclass
class Table:
    rows: list[Row]  # the best first

    @property
    def title(self) -> str:
        row = self.rows[0]
        title = f"{row.data}, {row.summary.n:,} images, {row.summary.conditions.title}"
        return f"{title}: {row.summary.subtitle}" if row.summary.subtitle else title

    @property
    def has_published(self) -> bool:
        return any(row.published for row in self.rows)

    @property
    def has_audits(self) -> bool:
        return any(row.summary.audit for row in self.rows)

    def published_columns(self) -> dict[str, str]:
        """The headings of those that some row has, by name."""
        return {
            name: heading
            for name, heading in PUBLISHED_HEADINGS.items()
            if any(name in row.published for row in self.rows)
        }

    def grid(self) -> list[dict[str, str]]:
        published_columns = self.published_columns()
        grid = [row.cells(published_columns) for row in self.rows]
        if self.has_audits:
            for cells, row in zip(grid, self.rows, strict=True):
                cells["audit"] = audit_cell(row.summary.audit)
        return grid

    def attacks_line(self) -> str:
        """The commonest attack, and the models that had another. Empty if there was no attack."""
        attacks = [THEN.join(row.attacks_in_words) for row in self.rows]
        usual = max(attacks, key=attacks.count)
        pairs = zip(self.rows, attacks, strict=True)
        others = [f" For {row.name}: {attack}." for row, attack in pairs if attack != usual]
        return f"Attack: {usual}.{''.join(others)}" if usual else ""

    def remarks(self) -> list[tuple[str, str]]:
        return [(row.name, warning) for row in self.rows for warning in row.summary.warnings]


def ranked(rows: list[Row]) -> Table:
    """Equal figures share a rank."""
    rows = sorted(rows, key=lambda row: (-row.summary.merit, row.name))
    for row in rows:
        row.rank = 1 + sum(other.summary.merit > row.summary.merit for other in rows)
    published = [(row, row.published_headline) for row in rows]
    known = [(row, theirs) for row, theirs in published if theirs is not None]
    for row, theirs in known:
        ahead_then = sum(others > theirs for _, others in known)
        ahead_now = sum(other.rank < row.rank for other, _ in known)
        row.rank_change = ahead_then - ahead_now
    return Table(rows)


def tables_of(rows: list[Row]) -> list[Table]:
    groups = defaultdict(list)
    for row in rows:
        conditions = row.summary.conditions
        key = row.data, row.samples, row.summary.n, conditions.norm, conditions.eps, conditions
        groups[key].append(row)
    return [ranked(groups[key]) for key in sorted(groups)]


@dataclass
class Report:
    tables: list[Table]
    failures: list[tuple[str, str]]  # names and errors

    @property
    def rows(self) -> list[Row]:
        return [row for table in self.tables for row in table.rows]

    def legend(self) -> str:
        """Explains only the columns and marks that the tables have."""
        if not self.tables:
            return ""
        sentences = sorted({row.summary.legend for row in self.rows})
        if any(table.has_published for table in self.tables):
            sentences.append("After a published figure, in brackets, is ours minus it.")
            sentences.append("Change is the places gained against the order of published figures.")
        sentences.append("Passes are forward + backward, per image.")
        if any(table.has_audits for table in self.tables):
            sentences.append(BOUND_LEGEND)
        if any(table.remarks() for table in self.tables):
            sentences.append("A * marks a model with a warning.")
        return " ".join(sentences)


def read_row(path: Path, entry: Entry | None, sources: dict[str, Source]) -> Row:
    if entry and entry.error:
        raise InputError(entry.error)
    if holds_corruptions(path):
        return corruption_row(load_corruptions(path), entry, path)
    return read_attack_row(path, entry, sources)


def read_report(root: Path) -> Report:
    """`root` is a results folder, or holds several."""
    is_single = (root / HEADER).is_file()
    marks = [root / HEADER] if is_single else [*root.glob(f"*/{HEADER}"), *root.glob(f"*/{FILE}")]
    older_files = corruption_board_files(root)
    if not (marks or older_files):
        fix = "give the --out of an evaluation or a leaderboard, or a folder in paper/runs"
        raise InputError(f"{root} holds no results; {fix}")
    rows: dict[Path, Row] = {}
    failures = {}
    for file in older_files:
        try:
            older = board_file_row(file)
            rows[older.path] = older
        except RobfastError as error:
            failures[file] = (file.name, str(error))
    sources: dict[str, Source] = {}
    for path in sorted({mark.parent for mark in marks}):
        entry = None
        try:
            entry = read_entry(path)
            rows[path] = read_row(path, entry, sources)
        except RobfastError as error:
            if is_single:
                raise
            failures[path] = (entry.name if entry else path.name, str(error))
    attacks = [row for row in rows.values() if isinstance(row, AttackRow)]
    others = [row for row in rows.values() if not isinstance(row, AttackRow)]
    for row in attacks:  # a higher effort has finished what a lower one left
        for path in takewhile(row.path.__ne__, begun(first_of(row.path))):
            failures.pop(path, None)
    return Report(tables_of([*strongest(attacks), *others]), list(failures.values()))

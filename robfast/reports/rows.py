"""Reads results folders into ranked tables, one for each set of samples and threat."""

from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from robfast.catalog.entry import FILE, Entry, Published, read_entry
from robfast.catalog.guards import weakness_warnings
from robfast.core.errors import InputError, RobfastError
from robfast.core.tasks import Embedding, Regression
from robfast.core.text import duration
from robfast.data.sources import Source
from robfast.reports.efforts import begun, first_of
from robfast.results.folder import Folder, at_one_radius
from robfast.results.result import Result, result_of
from robfast.results.stored import source_of
from robfast.results.work_done import THEN, cascade_of, in_words

HEADINGS = {"autoattack": "AutoAttack", "best_known": "best known"}


@dataclass
class Row:
    name: str
    path: Path
    data: str
    folder: Folder
    result: Result
    entry: Entry | None
    attack: str
    rank: int = 0
    rank_change: int | None = None  # places gained, among the models with a published figure

    @property
    def published(self) -> Published:
        return self.entry.published if self.entry else Published()

    @property
    def warnings(self) -> list[str]:
        images = self.folder.identity["images"]
        weak = weakness_warnings(self.entry, self.result, self.path, images) if self.entry else []
        return weak + self.result.warnings

    @property
    def merit(self) -> float:
        """Higher is better."""
        task, attacked = self.folder.task, self.result._headline.attacked
        is_raised = isinstance(task, Embedding) and not task.match.any()
        return -attacked if is_raised or isinstance(task, Regression) else attacked

    def figures(self) -> dict[str, Any]:
        """Accuracies are in per cent, as leaderboards have them. For a graded task, "clean" and
        "robust" are its headline metric, which has no interval."""
        summary, n = self.result.summary(), self.folder.count
        found = {"name": self.name, "data": self.data, "n": n, "eps": self.result.eps}
        found |= {"rank": self.rank, "rank_change": self.rank_change}
        if self.folder.is_graded:
            name, clean, attacked = self.result._headline
            found |= {"metric": name, "clean": clean, "clean_low": None, "clean_high": None}
            found |= {"robust": attacked, "robust_low": None, "robust_high": None}
        for kind in () if self.folder.is_graded else ("clean", "robust"):
            shares = summary[f"{kind}_accuracy"], *summary[f"{kind}_interval"]
            names = kind, f"{kind}_low", f"{kind}_high"
            found |= {name: round(100 * s, 4) for name, s in zip(names, shares, strict=True)}
        found["published_clean"] = self.published.clean
        for kind, figure in zip(Published._fields[1:], self.published[1:], strict=True):
            ours = self.result._headline.attacked
            found[kind] = figure
            found[f"minus_{kind}"] = None if figure is None else round(ours - figure, 4) + 0.0
        for key in ("forwards_per_image", "backwards_per_image", "seconds"):
            found[key] = round(summary[key], 2)
        return found | {
            "attack": self.attack,
            "warnings": self.warnings,
            "norm": self.folder.threat.norm,
        }

    def cells(self, published: list[str]) -> dict[str, str]:
        """The figures as text, the same in every format."""
        figures = self.figures()
        cells = {"rank": str(self.rank), "model": self.name + (" *" if figures["warnings"] else "")}
        for kind in ("clean", "robust"):
            low, high = figures[f"{kind}_low"], figures[f"{kind}_high"]
            interval = "" if low is None else f" [{low:.1f}, {high:.1f}]"
            cells[kind] = self.result._headline.text(figures[kind]) + interval
        for kind in published:
            theirs, difference = figures[kind], figures[f"minus_{kind}"]
            cells[HEADINGS[kind]] = "" if theirs is None else f"{theirs:.2f} ({difference:+z.2f})"
        if published:
            change = self.rank_change
            cells["change"] = "" if change is None else f"{change:+d}" if change else "0"
        passes = f"{figures['forwards_per_image']:.1f} + {figures['backwards_per_image']:.1f}"
        return cells | {"passes": passes, "time": duration(figures["seconds"])}


@dataclass
class Table:
    title: str
    rows: list[Row] = field(default_factory=list)

    @property
    def has_published(self) -> bool:
        return any(f is not None for row in self.rows for f in row.published[1:])

    def rank(self) -> None:
        """Equal figures share a rank."""
        self.rows.sort(key=lambda row: (-row.merit, row.name))
        ours = [row.merit for row in self.rows]
        known = [(o, r.published.lowest) for o, r in zip(ours, self.rows, strict=True)]
        both = [(own, theirs) for own, theirs in known if theirs is not None]
        for row, (own, theirs) in zip(self.rows, known, strict=True):
            row.rank = 1 + sum(other > own for other in ours)
            if theirs is not None:
                row.rank_change = sum((t > theirs) - (o > own) for o, t in both)

    def grid(self) -> list[dict[str, str]]:
        given = [k for k in HEADINGS if any(getattr(r.published, k) is not None for r in self.rows)]
        return [row.cells(given) for row in self.rows]

    def attacks_line(self) -> str:
        """The commonest attack, and the models that had another."""
        attacks = [THEN.join(map(in_words, row.attack.split(THEN))) for row in self.rows]
        usual = max(attacks, key=attacks.count)
        pairs = zip(self.rows, attacks, strict=True)
        others = [f" For {row.name}: {attack}." for row, attack in pairs if attack != usual]
        return f"Attack: {usual}.{''.join(others)}"

    def remarks(self) -> list[tuple[str, str]]:
        return [(row.name, warning) for row in self.rows for warning in row.warnings]


@dataclass
class Report:
    tables: list[Table]
    failures: list[tuple[str, str]]  # names and errors

    def legend(self) -> str:
        """Explains only the columns and marks that the tables have."""
        has_published = any(table.has_published for table in self.tables)
        graded = [table.rows[0].folder.is_graded for table in self.tables]
        sentences = {
            "Accuracies are in per cent, with 95% Wilson intervals for the choice of images.": (
                not all(graded)
            ),
            "Where a title names a metric, robust is that metric under attack.": any(graded),
            "After a published figure, in brackets, is ours minus it.": has_published,
            "Change is the places gained against the order of published figures.": has_published,
            "Passes are forward + backward, per image.": True,
            "A * marks a model with a warning.": any(table.remarks() for table in self.tables),
        }
        return " ".join(text for text, applies in sentences.items() if applies and self.tables)


def read_row(path: Path, entry: Entry | None, sources: dict[str, Source]) -> Row:
    if entry and entry.error:
        raise InputError(entry.error)
    folder = at_one_radius(path)

    def source() -> Source:
        """Models share their data, and checking its digest reads every image."""
        if (key := f"{folder.identity['data']} {folder.identity.get('bounds')}") not in sources:
            sources[key] = source_of(folder, None)
        return sources[key]

    result = result_of(folder, source)
    name = entry.name if entry else path.resolve().name
    data = entry.data.title if entry else f"data {folder.identity['data'][:8]}"
    return Row(name, path, data, folder, result, entry, THEN.join(cascade_of(folder.identity)))


def strongest(rows: list[Row]) -> list[Row]:
    """A result made `--from` another at the same radius replaces it, under the same name."""
    replaced: list[Row] = []
    for row in sorted(rows, key=lambda row: len(row.attack)):
        # Two entries may be one model, and so have one identity.
        for earlier in sorted(rows, key=lambda other: first_of(other.path) != first_of(row.path)):
            is_source = earlier.folder.identity == row.folder.identity["survivors_of"]
            is_same_model = earlier.folder.fingerprint in (None, row.folder.fingerprint)
            if is_source and is_same_model and earlier.result.eps == row.result.eps:
                row.name, row.entry, row.data = earlier.name, earlier.entry, earlier.data
                seconds = row.result.seconds + earlier.result.seconds
                row.result = result_of(row.folder, row.result._source, seconds=seconds)
                replaced.append(earlier)
                break
    return [row for row in rows if not any(row is earlier for earlier in replaced)]


def read_report(root: Path) -> Report:
    """`root` is a results folder, or holds several."""
    is_single = (root / "job.json").is_file()
    marks = [] if is_single else [*root.glob("*/job.json"), *root.glob(f"*/{FILE}")]
    if not (paths := [root] if is_single else sorted({mark.parent for mark in marks})):
        fix = (
            "give the --out of an evaluation or an attack's leaderboard, or a folder in paper/runs"
        )
        raise InputError(f"{root} holds no results; {fix}")
    rows, unread = [], {}
    sources: dict[str, Source] = {}
    for path in paths:
        entry = None
        try:
            rows.append(read_row(path, entry := read_entry(path), sources))
        except RobfastError as error:
            if is_single:
                raise
            unread[path] = entry.name if entry else path.name, str(error)
    for row in rows:  # a higher effort has finished what a lower one left
        for path in takewhile(row.path.__ne__, begun(first_of(row.path))):
            unread.pop(path, None)
    tables: dict[tuple[str, str, int, str, float, str], Table] = {}
    for row in strongest(rows):
        # ImageNet's models scale the same pictures differently, so there the name decides.
        is_named = row.entry and row.entry.data.dataset
        samples = "" if is_named else row.folder.identity["data"]
        n, threat = row.folder.count, row.folder.threat
        metric = f": {row.result._headline.caption}" * row.folder.is_graded
        table = Table(f"{row.data}, {n:,} images, {row.folder.title}{metric}")
        key = row.data, samples, n, threat.norm, threat.eps, table.title
        tables.setdefault(key, table).rows.append(row)
    for table in tables.values():
        table.rank()
    return Report([tables[key] for key in sorted(tables)], list(unread.values()))

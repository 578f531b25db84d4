"""A leaderboard's rows: each is a model's `Summary`, beside what was published for that model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from robfast.catalog.entry import Entry, Published
from robfast.catalog.guards import weakness_warnings
from robfast.core.text import duration
from robfast.data.sources import Source
from robfast.reports.efforts import first_of
from robfast.results.result import Result, result_of
from robfast.results.stored import source_of
from robfast.results.summary import Summary
from robfast.results.work_done import THEN, cascade_of, in_words
from robfast.store.folder import Folder, at_one_radius

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# By their names in CSV and JSON. Where several are of one column, the last is the best known.
PUBLISHED_HEADINGS = {
    "autoattack": "AutoAttack",
    "best_known": "best known",
    "published_accuracy": "published",
    "published_mce": "published mCE",
}


class PublishedFigure(NamedTuple):
    column: str  # the heading of ours
    number: float


@dataclass(kw_only=True)
class Row:
    name: str
    path: Path
    data: str  # its title
    samples: str  # what tells data with one title apart
    summary: Summary
    published: dict[str, PublishedFigure]
    labels: dict[str, Any] = field(default_factory=dict)  # further fields for CSV and JSON
    attacks_in_words: list[str] = field(default_factory=list)
    plot: "Callable[[], Figure] | None" = None
    rank: int = 0
    rank_change: int | None = None  # places gained, among the models with a published figure

    @property
    def published_headline(self) -> float | None:
        """The best known."""
        ranked_by = self.summary.ranked_by
        numbers = [number for column, number in self.published.values() if column == ranked_by]
        return numbers[-1] if numbers else None

    def difference(self, name: str) -> float:
        """Ours minus a published figure."""
        column, theirs = self.published[name]
        return round(self.summary.columns[column].number - theirs, 4) + 0.0  # never −0

    def fields(self) -> dict[str, Any]:
        """For CSV and JSON. Shares are in per cent, as leaderboards have them."""
        row: dict[str, Any] = {
            "name": self.name,
            "data": self.data,
            "rank": self.rank,
            "rank_change": self.rank_change,
        }
        row |= self.summary.fields() | self.labels
        for name, theirs in self.published.items():
            row[name] = theirs.number
            row[f"minus_{name}"] = self.difference(name)
        return row | {"warnings": self.summary.warnings}

    def cells(self, published_columns: dict[str, str]) -> dict[str, str]:
        """The figures as text, the same in every format."""
        summary = self.summary
        cells = {"rank": str(self.rank)}
        cells["model"] = f"{self.name} *" if summary.warnings else self.name
        cells |= {heading: figure.cell for heading, figure in summary.columns.items()}
        for name, heading in published_columns.items():
            theirs = self.published.get(name)
            cells[heading] = (
                f"{theirs.number:.2f} ({self.difference(name):+z.2f})" if theirs else ""
            )
        if published_columns:
            cells["change"] = signed(self.rank_change)
        cost = summary.cost
        cells["passes"] = f"{cost.forwards_per_image:.1f} + {cost.backwards_per_image:.1f}"
        cells["time"] = "" if cost.seconds is None else duration(cost.seconds)
        return cells


def signed(change: int | None) -> str:
    if change is None:
        return ""
    return f"{change:+d}" if change else "0"


@dataclass(kw_only=True)
class AttackRow(Row):
    """With what a methods paragraph and a later, stronger attack need."""

    folder: Folder
    result: Result
    entry: Entry | None
    attack: str  # the cascade, as it is stored

    @property
    def seed(self) -> int:
        return self.folder.spec.seed


def attack_row(folder: Folder, result: Result, entry: Entry | None, name: str) -> AttackRow:
    warnings = result.warnings
    if entry:
        has_images = folder.spec.keeps_images
        warnings = weakness_warnings(entry, result, folder.path, has_images) + warnings
    published = entry.published if entry else Published()
    if folder.spec.is_transfer:  # the published robust accuracies are white-box figures
        published = Published(published.clean)
    robust = {"autoattack": published.autoattack, "best_known": published.best_known}
    cascade = cascade_of(folder.spec)
    budget = f" with {folder.spec.budget()}" if folder.spec.budget().is_given else ""
    attack = THEN.join(one.text for one in cascade) + budget
    attacks_in_words = [in_words(one) for one in cascade]
    attacks_in_words[-1] += budget
    unknown = dict.fromkeys(("autoattack", "minus_autoattack", "best_known", "minus_best_known"))
    digest = folder.spec.data
    return AttackRow(
        name=name,
        path=folder.path,
        data=entry.data.title if entry else f"data {digest[:8]}",
        # ImageNet's models scale the same pictures differently, so there the name decides.
        samples="" if entry and entry.data.dataset else digest,
        summary=replace(result._summary, warnings=warnings),
        published={
            key: PublishedFigure("robust", number)
            for key, number in robust.items()
            if number is not None
        },
        labels={"published_clean": published.clean, **unknown, "attack": attack},
        attacks_in_words=attacks_in_words,
        plot=result.plot,
        folder=folder,
        result=result,
        entry=entry,
        attack=attack,
    )


def read_attack_row(path: Path, entry: Entry | None, sources: dict[str, Source]) -> AttackRow:
    folder = at_one_radius(path)

    def source() -> Source:
        """Models share their data, and checking its digest reads every image."""
        key = f"{folder.spec.data} {folder.threat.bounds}"
        if key not in sources:
            sources[key] = source_of(folder, None)
        return sources[key]

    name = entry.name if entry else path.resolve().name
    return attack_row(folder, result_of(folder, source), entry, name)


def goes_on_from(row: AttackRow, earlier: AttackRow) -> bool:
    is_source = earlier.folder.spec == row.folder.spec.survivors_of
    is_same_model = earlier.folder.fingerprints.model in (None, row.folder.fingerprints.model)
    return is_source and is_same_model and earlier.result.eps == row.result.eps


def strongest(rows: list[AttackRow]) -> list[AttackRow]:
    """A result made `--from` another at the same radius replaces it, under the same name."""
    by_path = {row.path: row for row in rows}
    replaced = set()
    for row in sorted(rows, key=lambda row: len(row.attack)):
        origins = [earlier for earlier in by_path.values() if goes_on_from(row, earlier)]
        if not origins:
            continue
        # Two entries may be one model, and so have one identity.
        siblings = [origin for origin in origins if first_of(origin.path) == first_of(row.path)]
        earlier = (siblings or origins)[0]
        seconds = row.result.seconds + earlier.result.seconds
        result = result_of(row.folder, row.result._source, seconds=seconds)
        by_path[row.path] = attack_row(row.folder, result, earlier.entry, earlier.name)
        replaced.add(earlier.path)
    return [row for path, row in by_path.items() if path not in replaced]

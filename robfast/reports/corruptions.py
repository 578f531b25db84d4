"""A corruption job's row in a leaderboard."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robfast.catalog import published
from robfast.catalog.entry import Entry, entry_of
from robfast.data.corrupted import SUITE_3D
from robfast.reports.names import folder_name
from robfast.reports.rows import PublishedFigure, Row
from robfast.results.corruptions import Corruptions, corruptions_of
from robfast.store.corruptions import read_board_file
from robfast.store.formats import reading


def published_figures(entry: Entry | None, data: str) -> dict[str, PublishedFigure]:
    """Only if they are for these weights and samples."""
    if entry is None or entry.published.clean is None:
        return {}
    figures = published.corruption_figures().get(entry.model.name)
    has_other_weights = entry.model.title != Path(entry.model.name).name
    if figures is None or has_other_weights:
        return {}
    numbers = zip(("accuracy", "mCE"), figures.of(three_d=data == SUITE_3D.name), strict=True)
    return {
        f"published_{column.lower()}": PublishedFigure(column, number)
        for column, number in numbers
        if number is not None
    }


@dataclass(kw_only=True)
class CorruptionRow(Row):
    result: Corruptions

    def shares(self) -> dict[str, Any]:
        """With every kind and severity, and with figures from 0 to 1."""
        row = self.result.summary() | {"model": self.name, "scope": self.result.scope}
        for name in ("published_accuracy", "published_mce"):
            theirs = self.published.get(name)
            row[name] = round(theirs.number / 100, 4) if theirs else None
        return row


def corruption_row(result: Corruptions, entry: Entry | None, path: Path) -> CorruptionRow:
    return CorruptionRow(
        name=entry.name if entry else path.resolve().name,
        path=path,
        data=result.data,
        samples=result._own_images,
        summary=result._summary,
        published={} if result.scope else published_figures(entry, result.data),
        result=result,
    )


def board_file_row(file: Path) -> CorruptionRow:
    """Of a board of version 1. Its path is that of the folder that would replace it."""
    fields, store = read_board_file(file)
    with reading(file):
        entry = entry_of(fields)
        result = corruptions_of(store)
    return corruption_row(result, entry, file.with_name(folder_name(entry, result.data)))

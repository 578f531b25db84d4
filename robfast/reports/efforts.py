"""A model's folders in a leaderboard: the first, and one beside it for each higher effort."""

from collections.abc import Iterable
from pathlib import Path

from robfast.attacks.race.efforts import EFFORTS
from robfast.core.job_spec import StoredAttack
from robfast.store.folder import Folder
from robfast.store.formats import HEADER

LEVELS = list(EFFORTS)  # the lowest first
MARK = "@"  # no entry's own folder has it


def level_of(attacks: Iterable[StoredAttack]) -> int | None:
    """Their place in `LEVELS`. None if they have no effort."""
    efforts = (attack.settings.get("effort") for attack in attacks)
    return next((LEVELS.index(effort) for effort in efforts if effort in LEVELS), None)


def folder_at(first: Path, effort: str) -> Path:
    return first.with_name(f"{first.name}{MARK}{effort}")


def first_of(folder: Path) -> Path:
    name, _, effort = folder.name.rpartition(MARK)
    return folder.with_name(name) if name and effort in LEVELS else folder


def begun(first: Path) -> list[Path]:
    """From the lowest effort to the highest."""
    folders = first, *(folder_at(first, effort) for effort in LEVELS)
    return [folder for folder in folders if (folder / HEADER).exists()]


def next_run(first: Path, eps: float, level: int | None) -> tuple[Path, Path | None, int | None]:
    """Its folder, the folder that it goes on from, and its level, which never falls."""
    folders = begun(first)
    if not folders:
        return first, None, level
    last = folders[-1]
    before = folders[-2] if len(folders) > 1 else None
    spec = Folder(last).spec
    reached = level_of(spec.attacks)
    if level is None or reached is None or eps > spec.eps:  # resumed as it is, or refused
        return last, before, level
    if level > reached:
        return folder_at(first, LEVELS[level]), last, level
    return last, before, reached

"""The names of a leaderboard's entries, and of their folders."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from robfast.catalog.entry import Entry
from robfast.core.errors import InputError


def folder_name(entry: Entry, corrupted_set: str = "") -> str:
    """Safe on any file system, and different for different names."""
    parts = entry.data.dataset, entry.norm.replace("Linf", ""), entry.name
    name = "-".join(filter(None, parts))
    safe = re.sub(r"[^A-Za-z0-9_.-]+|^[.-]", "_", name)[:100]
    if safe != name:
        safe += f"-{sha256(name.encode()).hexdigest()[:8]}"
    return f"{safe}+{corrupted_set}" if corrupted_set else safe


def with_unique_name(entry: Entry, entries: list[Entry]) -> Entry:
    """runs/s0/best.pt beside runs/s1/best.pt is called s0/best."""
    namesakes = [other for other in entries if other.name.lower() == entry.name.lower()]
    files = {other.model.weights for other in namesakes if other.model.weights}
    weights = entry.model.weights
    if weights is None or entry.name != entry.model.title or len(files) < 2:
        return entry
    path = Path(weights).relative_to(os.path.commonpath(list(files)))
    shares_folder = sum(Path(file).parent == Path(weights).parent for file in files) > 1
    return replace(entry, name=str(path if shares_folder else path.with_name(entry.name)))


def stored_name(entry: Entry, entries: list[Entry], stored: list[Entry]) -> str | None:
    """A name such as s0/best depends on the other models in the command that first had it."""

    def is_same(other: Entry) -> bool:
        return other.model == entry.model and other.data == entry.data

    names = {other.name for other in stored if is_same(other)}
    is_alone = sum(map(is_same, entries)) == 1
    is_automatic = entry.name.endswith(entry.model.title)
    return names.pop() if len(names) == 1 and is_alone and is_automatic else None


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    unique = list(dict.fromkeys(entries))
    unique = [with_unique_name(entry, unique) for entry in unique]
    counts = Counter(folder_name(entry).lower() for entry in unique)
    for entry in unique:
        if counts[folder_name(entry).lower()] > 1:
            raise InputError(
                f"two entries are called {entry.name!r}; give them different names in a TOML list"
            )
    return unique

"""Evaluates entries into a folder each. A worker takes whole models, so a failure stays its own."""

import gc
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from robfast.errors import InputError, one_line
from robfast.leaderboard.entry import Entry, read_entry
from robfast.leaderboard.guards import check_clean
from robfast.text import printable
from robfast.workers import Workers


def folder_name(entry: Entry) -> str:
    """Safe on any file system, and different for different names."""
    name = f"{entry.data.dataset}-{entry.name}" if entry.data.dataset else entry.name
    safe = re.sub(r"[^A-Za-z0-9_.-]+|^[.-]", "_", name)[:100]
    return safe if safe == name else f"{safe}-{sha256(name.encode()).hexdigest()[:8]}"


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    unique = list(dict.fromkeys(entries))
    counts = Counter(folder_name(entry).lower() for entry in unique)
    if twice := [entry.name for entry in unique if counts[folder_name(entry).lower()] > 1]:
        raise InputError(f"two entries are called {twice[0]!r}; give each a name in a TOML list")
    return unique


@dataclass(frozen=True)
class Board:
    root: Path
    settings: dict[str, Any]  # for an `Evaluator`
    device: torch.device
    keeps_images: bool
    clean_tolerance: float

    def evaluate(self, entry: Entry, folder: Path) -> float:
        model, source = entry.load(self.device, Workers())
        before = read_entry(folder)
        if not (before == entry and (folder / "job.json").exists()):  # or else it passed then
            check_clean(entry, model, source, self.device, Workers(), self.clean_tolerance)
        if before is None:  # so that a report on an interrupted board has its name
            entry.save(folder)
        evaluator = entry.evaluator(source, device=self.device, **self.settings)
        stored = {"keep_images": self.keeps_images, "provenance": entry.provenance()}
        return evaluator(model, out=folder, **stored).robust_accuracy  # type: ignore[arg-type]

    def run(self, entries: list[Entry], workers: Workers) -> list[Entry]:
        """The entries, each with its error if it failed."""

        def work() -> list[Entry]:
            done = []
            for number in numbers:
                entry = entries[number]
                folder = self.root / folder_name(entry)
                heading = f"[{number + 1}/{len(entries)}] {printable(entry.name)}"
                print(heading, file=sys.stderr)
                try:
                    outcome = f"{self.evaluate(entry, folder):.2%} robust"
                except (Exception, SystemExit) as error:  # the model's own code can do anything
                    entry = replace(entry, error=one_line(error))
                    outcome = f"failed: {entry.error}"
                print(f"{heading}: {outcome}", file=sys.stderr)
                entry.save(folder)
                done.append(entry)
                gc.collect()  # hooks and tuned copies leave cycles that hold a model's memory
            return done

        numbers = workers.hand_out(range(len(entries)), 1)
        return [entry for share in workers.gather(work) for entry in share]

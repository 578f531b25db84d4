"""Evaluates each entry into its own folder. A worker takes whole models, so one can fail alone."""

import gc
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robfast.attacks import cascade
from robfast.attacks.description import described
from robfast.catalog.entry import Entry, read_entry
from robfast.catalog.guards import check_clean
from robfast.core.errors import InputError, RobfastError, one_line
from robfast.core.text import printable
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.curves import CurveEvaluator
from robfast.data.sources import Source
from robfast.model.onnx_model import implied_access
from robfast.reports import efforts
from robfast.store.formats import HEADER


def folder_name(entry: Entry) -> str:
    """Safe on any file system, and different for different names."""
    name = "-".join(filter(None, (entry.data.dataset, entry.norm.replace("Linf", ""), entry.name)))
    safe = re.sub(r"[^A-Za-z0-9_.-]+|^[.-]", "_", name)[:100]
    return safe if safe == name else f"{safe}-{sha256(name.encode()).hexdigest()[:8]}"


def with_unique_name(entry: Entry, entries: list[Entry]) -> Entry:
    """runs/s0/best.pt beside runs/s1/best.pt is called s0/best."""
    name = entry.name.lower()
    weights = entry.model.weights
    files = {e.model.weights for e in entries if e.model.weights and e.name.lower() == name}
    if weights is None or entry.name != entry.model.title or len(files) < 2:
        return entry
    path = Path(weights).relative_to(os.path.commonpath(list(files)))
    shares_folder = sum(Path(file).parent == Path(weights).parent for file in files) > 1
    return replace(entry, name=str(path if shares_folder else path.with_name(entry.name)))


def stored_name(entry: Entry, entries: list[Entry], stored: list[Entry]) -> str | None:
    """A name such as s0/best depends on the other models in the command that first had it."""
    same = [e.name for e in stored if (e.model, e.data) == (entry.model, entry.data)]
    is_alone = sum((e.model, e.data) == (entry.model, entry.data) for e in entries) == 1
    is_automatic = entry.name.endswith(entry.model.title)
    return same[0] if len(set(same)) == 1 and is_alone and is_automatic else None


def entries_in(board: Path) -> list[Entry]:
    """Those that have begun. A report names any that cannot be read."""
    entries = []
    for header in sorted(board.glob(f"*/{HEADER}")):
        with suppress(RobfastError):
            entries.append(read_entry(header.parent))
    return [entry for entry in entries if entry]


def distinct(entries: Iterable[Entry]) -> list[Entry]:
    unique = list(dict.fromkeys(entries))
    unique = [with_unique_name(entry, unique) for entry in unique]
    counts = Counter(folder_name(entry).lower() for entry in unique)
    if twice := [entry.name for entry in unique if counts[folder_name(entry).lower()] > 1]:
        raise InputError(
            f"two entries are called {twice[0]!r}; give them different names in a TOML list"
        )
    return unique


class Outcome(NamedTuple):
    error: str | None
    is_saved: bool  # False if it failed in a folder with earlier work, which is left unchanged


@dataclass(frozen=True)
class Leaderboard:
    root: Path
    settings: dict[str, Any]  # for an `Evaluator`
    arguments: list[str]  # the same, for a command line
    device: torch.device
    keeps_images: bool
    clean_tolerance: float

    def level(self) -> int | None:
        attacks = cascade(self.settings.get("attack", "race"), self.settings.get("effort"))
        return efforts.level_of(map(described, attacks))

    def evaluate(self, entry: Entry, first: Path, was_begun: bool) -> str:
        folder, earlier, level = efforts.next_run(first, entry.eps, asked := self.level())
        model, source = entry.load(self.device, Workers(), self.settings.get("task"))
        if not (was_begun and read_entry(first) == entry):  # a resumed entry has passed
            check_clean(entry, model, source, self.device, Workers(), self.clean_tolerance)
        if not was_begun:  # so that a report can name the entry after an interruption
            entry.save(first)
        if level is None or level == asked:
            return self.search(entry, model, source, folder, earlier)
        effort = efforts.LEVELS[level]
        settings, arguments = (
            self.settings | {"effort": effort},
            [*self.arguments, "--effort", effort],
        )
        board = replace(self, settings=settings, arguments=arguments)
        return (
            f"{board.search(entry, model, source, folder, earlier)}, at the earlier {effort} effort"
        )

    def search(
        self, entry: Entry, model: Model, source: Source, folder: Path, earlier: Path | None
    ) -> str:
        """Returns its result in a few words."""
        settings = {"access": implied_access(model)} | self.settings
        evaluator = entry.evaluator(source, device=self.device, **settings)
        origin = ["--from", str(earlier.resolve())] if earlier else []
        provenance = entry.provenance(self.arguments + origin)
        result = evaluator(
            model,
            out=folder,
            keep_images=self.keeps_images,
            survivors_of=earlier,
            provenance=provenance,
        )
        return result._summary.verdict

    def attempt(self, entry: Entry, heading: str) -> Outcome:
        first = self.root / folder_name(entry)
        was_begun = (first / HEADER).exists()
        print(heading, file=sys.stderr)
        try:
            line = self.evaluate(entry, first, was_begun)
        except (Exception, SystemExit) as error:  # the model's own code can do anything
            entry = replace(entry, error=one_line(error))
            line = f"failed: {printable(one_line(error))}"
        print(f"{heading}: {line}", file=sys.stderr)
        if is_saved := not (entry.error and was_begun):
            for folder in efforts.begun(first) or [first]:
                entry.save(folder)
        gc.collect()  # hooks and tuned copies leave cycles that hold a model's memory
        return Outcome(entry.error, is_saved)

    def run(self, entries: list[Entry], workers: Workers) -> list[Outcome]:
        headings = [f"[{i}/{len(entries)}] {printable(e.name)}" for i, e in enumerate(entries, 1)]
        mine = workers.hand_out(range(len(entries)), 1)
        shares = workers.gather(lambda: [(i, self.attempt(entries[i], headings[i])) for i in mine])
        return [outcome for _, outcome in sorted(chain(*shares))]


class CurveLeaderboard(Leaderboard):
    """Finds each entry's curve, up to its radius. A higher effort starts afresh."""

    def search(
        self, entry: Entry, model: Model, source: Source, folder: Path, earlier: Path | None
    ) -> str:
        settings: dict[str, Any] = self.settings | entry.settings | {"device": self.device}
        provenance = entry.curve_provenance(["--max-eps", repr(entry.eps), *self.arguments])
        found = CurveEvaluator(source, None, entry.eps, **settings).curve(
            model, out=folder, keep_images=self.keeps_images, provenance=provenance
        )
        return f"{found.robust_accuracy(entry.eps):.2%} robust at the curve's end"

"""Entries under corruptions: one model's figures beside the published ones, and a ranking."""

import csv
import json
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec import convert, to_builtins

from robfast.catalog import published
from robfast.catalog.entry import Entry
from robfast.core.errors import InputError, one_line, writing
from robfast.core.text import printable
from robfast.core.verdict import Model
from robfast.corruption import measure
from robfast.data import vision
from robfast.data.corrupted import SEVERITIES, Corrupted, open_corrupted
from robfast.model.fingerprint import Fingerprint, agree, fingerprint_of, weights_digest
from robfast.model.opening import Purpose, open_model
from robfast.reports.leaderboard import folder_name
from robfast.store.writers import write_json

FILE = "corruptions.json"
COLUMNS = "rank", "model", "data", "n", "accuracy", "published_accuracy", "mce", "published_mce"


@dataclass(frozen=True)
class CorruptionBoard:
    three_d: bool
    device: torch.device
    batch_size: int | None

    def data_of(self, entry: Entry) -> Corrupted:
        recipe = entry.data
        if not (recipe.dataset and recipe.path):
            raise InputError("corruptions are of a data set; name one with --dataset")
        if recipe.bounds or recipe.grey or recipe.layout:
            raise InputError("corruptions take no --bounds, --grey or --layout; leave them out")
        data = open_corrupted(recipe.dataset, Path(recipe.path), recipe.n, self.three_d)
        if recipe.classes:  # only the clean set names the classes
            names = vision.cifar(recipe.dataset, Path(recipe.path)).classes
            if own := vision.by_model_names(names, recipe.classes):
                data.labels = data.labels.new_tensor([own[name] for name in names])[data.labels]
        return data

    def summary(self, entry: Entry, model: Model, data: Corrupted) -> dict[str, Any]:
        """With the published figures, if they are for these weights and samples."""
        result = measure(model, data, self.device, entry.model.normalisation, self.batch_size, True)
        figures = published.corruption_figures().get(entry.model.name)
        is_own = entry.model.title != Path(entry.model.name).name  # weights in a zoo's architecture
        is_same = entry.published.clean is not None and not is_own
        theirs = figures.of(self.three_d) if figures and is_same else (None, None)
        shares = [figure and round(figure / 100, 4) for figure in theirs]
        known = dict(zip(("published_accuracy", "published_mce"), shares, strict=True))
        return result.summary() | {"model": entry.name} | known

    def resumed(self, entry: Entry, data: Corrupted, root: Path) -> dict[str, Any]:
        """An earlier run's summary stands if it is of the same weights, outputs and data."""
        model = entry.model.load()
        path = root / f"{folder_name(entry)}{'-3d' * self.three_d}.json"
        job = json.loads(json.dumps(asdict(entry) | {"digest": weights_digest(model)}))
        source = data.source(next(iter(data.suite.kinds)), SEVERITIES[0])
        with open_model(
            model, source, self.device, entry.model.normalisation, purpose=Purpose.MEASURE
        ) as judge:
            outputs = fingerprint_of(judge, judge.probe.threat)
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads(path.read_bytes())
            if (
                stored["job"] == job
                and job["digest"]
                and agree(outputs, convert(stored["outputs"], Fingerprint))
            ):
                return dict(stored["summary"])
        summary = self.summary(entry, model, data)
        write_json(
            path, {"version": 1, "job": job, "outputs": to_builtins(outputs), "summary": summary}
        )
        return summary

    def run(self, entries: list[Entry], root: Path) -> tuple[list[dict[str, Any]], dict[str, str]]:
        """Writes and returns the ranked summaries, and the errors of the models that failed."""
        sets = {data: self.data_of(entry) for data, entry in {e.data: e for e in entries}.items()}
        rows, failures = [], {}
        for number, entry in enumerate(entries, 1):
            try:
                rows.append(self.resumed(entry, sets[entry.data], root))
                line = f"{rows[-1]['accuracy']:.2%}"
            except (Exception, SystemExit) as error:  # the model's own code can do anything
                failures[folder_name(entry)] = one_line(error)
                line = f"failed: {one_line(error)}"
            print(printable(f"[{number}/{len(entries)}] {entry.name}: {line}"), file=sys.stderr)
        rows.sort(key=lambda row: (row["data"], row["n"], -row["accuracy"], row["model"]))
        for row in rows:
            rivals = (r for r in rows if (r["data"], r["n"]) == (row["data"], row["n"]))
            row["rank"] = 1 + sum(rival["accuracy"] > row["accuracy"] for rival in rivals)
        write_json(root / FILE, {"version": 1, "models": rows, "failures": failures})
        table = (root / FILE).with_suffix(".csv")
        with writing(table), table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([COLUMNS, *([row[key] for key in COLUMNS] for row in rows)])
        return rows, failures

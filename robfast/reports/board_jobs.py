"""What a leaderboard may do with each of its entries."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from robfast.attacks import cascade
from robfast.attacks.description import described
from robfast.auditing import AuditSize, audit
from robfast.catalog.entry import Entry, read_entry
from robfast.catalog.guards import check_clean
from robfast.catalog.recipe import ModelRecipe, surrogate_arguments
from robfast.core.errors import InputError
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.corruption import measure
from robfast.curves import CurveEvaluator
from robfast.data import vision
from robfast.data.corrupted import EVERYTHING, Choice, Corrupted, open_corrupted
from robfast.data.own_corrupted import open_own
from robfast.data.recipe import DataRecipe
from robfast.data.sources import Source
from robfast.model.onnx_model import implied_access
from robfast.reports import efforts
from robfast.reports.names import folder_name
from robfast.results.audit_text import audit_cell
from robfast.results.corruptions import Corruptions


class BoardJob(ABC):
    def folder_name(self, entry: Entry) -> str:
        return folder_name(entry)

    @abstractmethod
    def run(self, entry: Entry, folder: Path, was_begun: bool) -> str:
        """Returns its result in a few words."""


@dataclass(frozen=True)
class AttackJob(BoardJob):
    settings: dict[str, Any]  # for an `Evaluator`
    arguments: list[str]  # the same, for a command line
    device: torch.device
    keeps_images: bool
    clean_tolerance: float
    surrogates: Callable[[Entry], list[ModelRecipe]] = lambda entry: []
    audit_size: AuditSize | None = None  # None for no audit

    def level(self) -> int | None:
        attacks = cascade(self.settings.get("attack", "race"), self.settings.get("effort"))
        return efforts.level_of(map(described, attacks))

    def run(self, entry: Entry, folder: Path, was_begun: bool) -> str:
        out, earlier, level = efforts.next_run(folder, entry.eps, self.level())
        model, source = entry.load(self.device, Workers(), self.settings.get("task"))
        if not (was_begun and read_entry(folder) == entry):  # a resumed entry has passed
            check_clean(entry, model, source, self.device, Workers(), self.clean_tolerance)
        if not was_begun:  # so that a report can name the entry after an interruption
            entry.save(folder)
        if level is None or level == self.level():
            return self.search(entry, model, source, out, earlier)
        effort = efforts.LEVELS[level]
        as_before = replace(
            self,
            settings=self.settings | {"effort": effort},
            arguments=[*self.arguments, "--effort", effort],
        )
        verdict = as_before.search(entry, model, source, out, earlier)
        return f"{verdict}, at the earlier {effort} effort"

    def search(
        self, entry: Entry, model: Model, source: Source, folder: Path, earlier: Path | None
    ) -> str:
        settings = {"access": implied_access(model)} | self.settings
        evaluator = entry.evaluator(source, device=self.device, **settings)
        origin = ["--from", str(earlier.resolve())] if earlier else []
        surrogates = self.surrogates(entry)
        origin += surrogate_arguments(surrogates)
        result = evaluator(
            model,
            surrogate=[recipe.load() for recipe in surrogates],
            out=folder,
            keep_images=self.keeps_images,
            survivors_of=earlier,
            provenance=entry.provenance(self.arguments + origin),
        )
        if self.audit_size is None:
            return result._summary.verdict
        report = audit(
            result,
            model,
            width=self.audit_size.width,
            budget=self.audit_size.budget,
            device=self.device,
            batch_size=self.settings.get("batch_size"),
            progress=self.settings["progress"],
        )
        return f"{report.add_examples()._summary.verdict}; audit {audit_cell(report._audit)}"


class CurveJob(AttackJob):
    """Finds each entry's curve, up to its radius. A higher effort starts afresh."""

    def search(
        self, entry: Entry, model: Model, source: Source, folder: Path, earlier: Path | None
    ) -> str:
        settings: dict[str, Any] = self.settings | entry.settings | {"device": self.device}
        provenance = entry.curve_provenance(["--max-eps", repr(entry.eps), *self.arguments])
        curve = CurveEvaluator(source, None, entry.eps, **settings).curve(
            model, out=folder, keep_images=self.keeps_images, provenance=provenance
        )
        return f"{curve.robust_accuracy(entry.eps):.2%} robust at the curve's end"


@dataclass(frozen=True)
class CorruptionJob(BoardJob):
    three_d: bool
    device: torch.device
    batch_size: int | None
    choice: Choice = EVERYTHING
    sets: dict[DataRecipe, Corrupted] = field(default_factory=dict)  # the models share them

    def open(self, recipe: DataRecipe) -> Corrupted:
        """It checks all the set's files."""
        if recipe in self.sets:
            return self.sets[recipe]
        if not recipe.path:
            raise InputError("name a corrupted set with --dataset, or your own with --data")
        if recipe.bounds or recipe.grey or recipe.layout:
            raise InputError("corruptions take no --bounds, --grey or --layout; leave them out")
        folder = Path(recipe.path)
        if not recipe.dataset:
            if self.three_d:
                raise InputError("the 3D corruptions are of --dataset imagenet; leave out --data")
            own = open_own(folder, recipe.n, self.choice, recipe.classes, recipe.logits)
            return self.sets.setdefault(recipe, own)
        if recipe.logits:
            raise InputError("--logits is for class folders as --data; leave it out")
        data = open_corrupted(recipe.dataset, folder, recipe.n, self.three_d, self.choice)
        if recipe.classes and recipe.dataset != "imagenet":  # only the clean set names the classes
            names = vision.cifar(recipe.dataset, Path(recipe.path)).classes
            numbers = vision.by_model_names(names, recipe.classes)
            if numbers:
                data.labels = data.labels.new_tensor([numbers[name] for name in names])[data.labels]
        self.sets[recipe] = data
        return data

    def folder_name(self, entry: Entry) -> str:
        suite = self.open(entry.data).suite
        if suite.is_published:
            return folder_name(entry, suite.name)
        digest = sha256(f"{suite.name} {suite.scope}".encode()).hexdigest()[:8]
        return folder_name(entry, f"{'own' if suite.is_own else suite.name}-{digest}")

    def measure(self, entry: Entry, out: Path | None) -> Corruptions:
        data = self.open(entry.data)
        first_part = data.source(*data.suite.parts[0])
        recipe = entry.model
        if not first_part.has_pictures:
            recipe = recipe.for_arrays(recipe.resize)
            recipe.check_array_size(first_part.shape)
        model = recipe.load()
        if entry.data.class_names:
            entry.check_class_names(model, first_part, self.device, None)
        return measure(
            model,
            data,
            self.device,
            entry.model.normalisation,
            self.batch_size,
            progress=True,
            out=out,
            layout=entry.data.model_layout,
        )

    def run(self, entry: Entry, folder: Path, was_begun: bool) -> str:
        if not was_begun:  # so that a report can name the entry after an interruption
            entry.save(folder)
        return self.measure(entry, folder)._summary.verdict

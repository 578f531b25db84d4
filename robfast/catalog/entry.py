"""One line of a leaderboard: a model, its data, its radius, and what was published for those."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robfast import bundled
from robfast.catalog.published import CORRUPTIONS, SAMPLES
from robfast.catalog.recipe import BUNDLED, ModelRecipe
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError, first_line
from robfast.core.norms import THREATS, parse_eps
from robfast.core.objective import Objective
from robfast.core.settings import Normalisation
from robfast.core.tasks import Segmentation
from robfast.core.text import radius_text
from robfast.core.threat import Threat
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.class_folders import fitting_numbering
from robfast.data.layouts import (
    FIRST,
    LAST,
    for_channels_last_model,
    may_be_channels_last,
    with_likely_layout,
)
from robfast.data.recipe import DataRecipe
from robfast.data.sources import Source
from robfast.evaluation import Evaluator
from robfast.model.independence import differ
from robfast.model.onnx_model import implied_layout
from robfast.model.opening import Purpose, open_model
from robfast.model.widths import logit_widths
from robfast.store.writers import write_json

VERSION = 1
FILE = "entry.json"


class Published(NamedTuple):
    """Accuracies in per cent. Each is None unless it is for the entry's own samples and radius."""

    clean: float | None = None
    autoattack: float | None = None
    best_known: float | None = None

    @property
    def lowest(self) -> float | None:
        """Of the robust accuracies."""
        return self.autoattack if self.best_known is None else self.best_known


@dataclass(frozen=True)
class Entry:
    name: str
    model: ModelRecipe
    data: DataRecipe
    eps: float
    published: Published
    error: str | None = None  # why its last evaluation stopped
    norm: str = "Linf"

    def at(self, eps: float | str | None, n: int | None = None, norm: str | None = None) -> "Entry":
        """With another threat or sample count. Published figures that no longer apply go."""
        entry = self
        if norm is None and self.norm == CORRUPTIONS:
            raise InputError(
                f"{self.name} is a corruption model; use `robfast corruptions` or a leaderboard's "
                "--norm corruptions, or attack it with --norm and --eps"
            )
        norm = norm or self.norm
        if eps is None and norm != self.norm:
            raise InputError(f"{self.name} has no radius of its own in {norm}; give eps (--eps)")
        radius = self.eps if eps is None else parse_eps(eps, self.data.pixel_range, norm)
        if (radius, norm) != (self.eps, self.norm):
            entry = replace(entry, eps=radius, norm=norm, published=Published(self.published.clean))
        return entry.with_samples(n)

    def with_samples(self, n: int | None) -> "Entry":
        if n is None or n == (self.data.n or SAMPLES.get(self.data.dataset or "")):
            return self
        return replace(self, data=replace(self.data, n=n), published=Published())

    def load(
        self, device: torch.device, workers: Workers, task: Objective | None = None
    ) -> tuple[Model, Source]:
        readings = self.data.readings(workers)
        model = workers.first_then_all(self.model.load)  # which may download it
        readings = self.laid_out(readings, self.data.model_layout or implied_layout(model))
        source = fitting_source(readings, model, device, self.model.normalisation, task)
        if not self.data.has_pictures:
            self.model.check_array_size(source.shape)
        if self.data.class_names:
            self.check_class_names(model, source, device, task)
        return model, source

    def check_class_names(
        self, model: Model, source: Source, device: torch.device, task: Objective | None
    ) -> None:
        """A stray or missing line would shift every later name."""
        normalisation = self.model.normalisation
        if task is None:
            widths = logit_widths(model, source, device, normalisation)
        elif isinstance(task, Segmentation):
            with open_model(
                model, source, device, normalisation, objective=task, purpose=Purpose.INSPECT
            ) as judge:
                widths = {max(judge.probe.output_shape[0], 2)}
        else:
            raise InputError("--class-names is for classifiers and segmentation; leave it out")
        if source.class_folders and source.class_folders.are_named:
            raise InputError(
                f"{self.data.class_names} does not name every class folder; --class-names takes "
                "one name on each line, spelled as its folder is"
            )
        count = len(self.data.classes or ())
        if widths and count not in widths:
            raise InputError(
                f"{self.data.class_names} has {count} names and the model {max(widths)} classes; "
                "--class-names takes one name on each line, and nothing else"
            )

    def laid_out(self, readings: dict[str, Source], model_layout: str | None) -> dict[str, Source]:
        """The data's readings, for a model with this order of axes or with an unknown one."""
        if FIRST in readings and LAST in readings and may_be_channels_last(readings[FIRST].shape):
            if model_layout is None:  # if the model takes the file as it is, it has them last too
                as_stored = with_likely_layout(readings[FIRST], self.model.normalisation)
                return readings | {FIRST: as_stored}
            if model_layout == LAST:
                readings = {LAST: readings[LAST]}
        if model_layout != LAST:
            return readings
        images = {name: source for name, source in readings.items() if len(source.shape) >= 3}
        return {
            name: for_channels_last_model(source) for name, source in (images or readings).items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        return {"norm": self.norm, "mean": self.model.mean, "std": self.model.std}

    def evaluator(self, source: Source, **settings: Any) -> Evaluator:
        return Evaluator(source, eps=self.eps, **self.settings, **settings)

    @property
    def threat(self) -> Threat:
        return THREATS[self.norm](self.eps, self.data.pixel_range)

    def command(self, arguments: list[str]) -> str:
        """The command line that evaluates this entry."""
        radius = radius_text(self.eps, exact=True) if self.norm == "Linf" else repr(self.eps)
        return shlex.join(["robfast", "evaluate", *self.arguments(), "--eps", radius, *arguments])

    def arguments(self) -> list[str]:
        """The command-line arguments that name its model, data and norm."""
        words = [*self.model.arguments(self.norm), *self.data.arguments()]
        is_implied = self.norm == "Linf" and (not (own := self.model.member) or own.norm == "Linf")
        return words if is_implied else [*words, "--norm", self.norm]

    def provenance(self, arguments: list[str]) -> dict[str, Any]:
        model = asdict(self.model)
        command = self.command(arguments)
        return {"model": model.pop("name"), **model, "data": asdict(self.data), "command": command}

    def curve_provenance(self, arguments: list[str]) -> dict[str, Any]:
        command = shlex.join(["robfast", "curve", *self.arguments(), *arguments])
        return self.provenance([]) | {"command": command}

    def save(self, folder: Path) -> None:
        fields = asdict(self) | {"published": self.published._asdict()}
        write_json(folder / FILE, {"version": VERSION, **fields})


def entry_of(fields: dict[str, Any]) -> Entry:
    parts = {"model": ModelRecipe, "data": DataRecipe, "published": Published}
    return Entry(**fields | {key: kind(**fields[key]) for key, kind in parts.items()})


def read_entry(folder: Path) -> Entry | None:
    if not (path := folder / FILE).is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("version")) != VERSION:
            raise ValueError(f"it has format {version}; upgrade robfast")
        return entry_of(fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from None


def new_entry(model: ModelRecipe, data: DataRecipe, data_dir: str) -> Entry:
    """Fills in what the model's name implies. Zoo weights in a file of another name are the
    user's own, and have no published figures."""
    member, data = model.member, replace(data, task=model.task)
    if member and model.task:
        raise InputError(f"{member.full_name} is a classifier; leave out --task")
    if member and data.dataset not in (None, member.dataset):
        raise InputError(f"{member.full_name} is not a {data.dataset} model; leave out --dataset")
    if model.takes_plain_pixels and (model.normalisation or data.bounds):
        raise InputError(f"{model.title} normalises pixels itself; leave out mean, std and bounds")
    if member and not data.path:
        data = replace(data, dataset=member.dataset, path=data_dir)
    if not data.path and model.name != BUNDLED:
        raise InputError(f"give {model.title}'s test images with --data or --dataset")
    if model.is_from_hub and not data.has_pictures:
        if data.interpolation != "bilinear":
            raise InputError(
                f"{model.title} scales arrays in its own way; leave out --interpolation"
            )
        model = model.for_arrays(data.resize)
        data = replace(data, resize=None)
    if data.has_pictures and model.is_grey():
        data = replace(data, grey=True)
    has_named_classes = data.has_pictures != bool(data.dataset)  # class folders, or CIFAR
    if data.task == Segmentation.name:
        data = replace(data, reduces_labels=model.reduces_labels())
    if data.task == Segmentation.name or (has_named_classes and not data.task):
        data = replace(data, classes=data.classes or model.class_names())
    if data.has_pictures and not (data.resize or data.crop):
        data = replace(data, **model.sizing()._asdict())
    if member is None:
        eps = bundled.EPS if model.name == BUNDLED else 8 * data.pixel_range.span / 255
        return Entry(model.title, model, data, eps, Published())
    is_same = data.dataset and data.n in (None, SAMPLES[member.dataset]) and not data.grey
    is_same = is_same and model.title == member.name and data.sizing == model.sizing()
    figures = (
        Published(member.clean, member.autoattack, member.best_known) if is_same else Published()
    )
    eps = parse_eps(member.eps) if member.eps else 0
    return Entry(model.title, model, data, eps, figures, norm=member.norm)


def fitting_source(
    readings: Mapping[str, Source],
    model: Model,
    device: torch.device,
    normalisation: Normalisation | None,
    task: Objective | None = None,
) -> Source:
    """Chooses the axis order or class numbering that fits the model.

    Among a file's `readings`, the likeliest comes last.
    """
    if numberings := {name: s.class_folders for name, s in readings.items() if s.class_folders}:
        widths = logit_widths(model, next(iter(readings.values())), device, normalisation)
        return readings[fitting_numbering(numberings, widths)]
    if len(readings) == 1:
        return next(iter(readings.values()))
    logits = {}
    for name, source in readings.items():
        try:
            with open_model(
                model,
                source,
                device,
                normalisation,
                objective=task or WRONG_CLASS,
                purpose=Purpose.INSPECT,
            ) as judge:
                logits[name] = judge.outputs(judge.probe.pair)
        except InputError as error:
            failure = error
    if not logits:
        raise failure
    first, last = next(iter(logits)), next(reversed(logits))
    if logits[first].shape != logits[last].shape or differ(logits[first], logits[last]):
        raise InputError(
            f"the model takes these images both as stored and with their channels first; "
            f"say which they are with --layout {first} or --layout {last}, "
            "or give --model-layout nhwc if the model takes its channels last"
        )
    return readings[last]

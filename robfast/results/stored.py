"""A finished folder as a `Result`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from robfast.core.errors import InputError
from robfast.core.tasks import name_of
from robfast.core.workers import Workers
from robfast.data.layouts import as_channels_last, for_channels_last_model
from robfast.data.recipe import DataRecipe
from robfast.data.sources import Source, as_source
from robfast.results.corruptions import Corruptions, load_corruptions
from robfast.results.curve import Curve, curve_of
from robfast.results.result import Result, result_of
from robfast.store.corruptions import holds_corruptions
from robfast.store.folder import Folder, finished_folder

# The fields that say how a folder is labelled. They hold wherever it has moved.
READING = "split", "label_map", "palette", "reduces_labels", "logits", "classes"


def stored_recipe(folder: Folder) -> DataRecipe | None:
    """None if Python made the folder. Any `data` in it is then the caller's own provenance."""
    if folder.origin.data is None:
        return None
    try:
        return DataRecipe.stored(folder.origin.data)
    except TypeError:
        return None


def recipe_of(folder: Folder, named: DataRecipe) -> DataRecipe:
    """What the folder's command named, read from the place that is `named` now, if there is one."""
    stored = stored_recipe(folder)
    before = stored or DataRecipe()
    reading = {name: getattr(named, name) or getattr(before, name) for name in READING}
    if named.path:
        stored = before
        named = replace(named, **reading)
        if not named.has_pictures:
            named = replace(named, split=None, palette=None, logits=None)
        if named.has_pictures and not (named.resize or named.crop):
            named = replace(named, grey=named.grey or stored.grey, **stored.sizing._asdict())
        return replace(
            named,
            n=folder.count,
            bounds=folder.threat.bounds if folder.spec.bounds else None,
            task=name_of(folder.objective),
        )
    if stored is None:
        raise InputError(
            f"{folder.path} does not say where its clean images are; "
            "give them with --data, or to robfast.load"
        )
    if stored.path and not Path(stored.path).exists():
        option = f"--dataset {stored.dataset} --data-dir" if stored.dataset else "--data"
        raise InputError(
            f"{folder.path}'s clean images are no longer at {stored.path}; "
            f"give their new place with {option}, or give them to robfast.load"
        )
    return replace(stored, labels=named.labels or stored.labels, **reading)


def channels_last_readings(readings: Iterable[Source]) -> Iterator[Source]:
    for source in readings:
        if len(source.shape) >= 3:
            yield for_channels_last_model(source)
            yield as_channels_last(source)


def source_of(folder: Folder, data: Source | DataRecipe | None) -> Source:
    """The folder's clean images: this data, or else that which its command named."""
    readings: Iterable[Source]
    if isinstance(data, Source):
        readings = [data]
    else:
        readings = recipe_of(folder, data or DataRecipe()).readings(Workers()).values()
    if folder.spec.channels_last:
        readings = channels_last_readings(readings)
    for source in readings:
        if source.shape == folder.shape and source.digest() == folder.spec.data:
            folder.check_examples(source, folder.examples)
            return source
    raise InputError(
        f"these are not the images and labels that {folder.path} was made from; "
        "if those have moved, give them with --data"
    )


def load(
    folder: str | PathLike[str], images: Any = None, labels: Any = None
) -> Result | Curve | Corruptions:
    """Read a results folder, of `evaluate`, `curve` or `corruptions`.

    `adversarial` needs the clean data: give it here, as to `evaluate`, unless the command line
    made the folder."""
    if holds_corruptions(Path(folder)):
        return load_corruptions(Path(folder))
    opened = finished_folder(Path(folder))
    source = None
    if images is not None:
        has_classes = opened.objective.has_classes
        source = as_source(images, labels, Workers(), opened.threat.bounds, has_classes)
    result = result_of(opened, partial(source_of, opened, source))
    return curve_of(result, opened.shape) if opened.is_curve else result

"""A finished folder as a `Result`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from robfast.core.errors import InputError
from robfast.core.tasks import name_of
from robfast.core.workers import Workers
from robfast.data.recipe import DataRecipe
from robfast.data.sources import Source, as_source
from robfast.results.curve import Curve, curve_of
from robfast.results.folder import Folder, finished_folder
from robfast.results.result import Result, result_of


def recipe_of(folder: Folder, given: DataRecipe) -> DataRecipe:
    """What the folder's command named, read from the given place if there is one."""
    try:
        stored = DataRecipe(**folder.fact("data"))
    except TypeError:  # Python made it, and any `data` in it is the caller's own provenance
        if not given.path:
            raise InputError(
                f"{folder.path} does not say where its clean images are; "
                "give them with --data, or to robfast.load"
            ) from None
        stored = DataRecipe()
    if not given.path:
        if stored.path and not Path(stored.path).exists():
            option = f"--dataset {stored.dataset} --data-dir" if stored.dataset else "--data"
            raise InputError(
                f"{folder.path}'s clean images are no longer at {stored.path}; "
                f"give their new place with {option}, or give them to robfast.load"
            )
        return replace(stored, labels=given.labels or stored.labels)
    if given.has_pictures and not (given.resize or given.crop):
        given = replace(given, grey=given.grey or stored.grey, **stored.sizing._asdict())
    return replace(
        given,
        n=folder.count,
        bounds=folder.identity.get("bounds"),
        classes=stored.classes,
        task=name_of(folder.objective),
    )


def source_of(folder: Folder, given: Source | DataRecipe | None) -> Source:
    """The folder's clean images: those given, or else those that its command named."""
    readings: Iterable[Source] = (
        [given]
        if isinstance(given, Source)
        else recipe_of(folder, given or DataRecipe()).readings(Workers()).values()
    )
    for source in readings:
        if source.shape == folder.shape and source.digest() == folder.identity["data"]:
            folder.check_examples(source, folder.examples)
            return source
    raise InputError(
        f"these are not the images and labels that {folder.path} was made from; "
        "if those have moved, give them with --data"
    )


def load(folder: str | PathLike[str], images: Any = None, labels: Any = None) -> Result | Curve:
    """Read a results folder, of `evaluate` or of `curve`.

    `adversarial` needs the clean data: give it here, as to `evaluate`, unless the command line
    made the folder."""
    opened = finished_folder(Path(folder))
    given = (
        None
        if images is None
        else as_source(
            images, labels, Workers(), opened.threat.bounds, opened.objective.has_classes
        )
    )
    result = result_of(opened, partial(source_of, opened, given))
    return curve_of(result, opened.shape) if opened.is_curve else result

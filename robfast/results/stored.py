"""A finished folder as a `Result`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from robfast.checks.settings import Normalisation, parse_bounds, parse_normalisation
from robfast.data.recipe import DataRecipe
from robfast.data.sources import Source, as_source
from robfast.errors import InputError
from robfast.results.folder import Folder
from robfast.results.identity import PIXEL_KEYS
from robfast.results.ledger import finished_folder
from robfast.results.result import Result, collect
from robfast.workers import Workers


def result_of(folder: Folder, source: Callable[[], Source]) -> Result:
    last, seconds = folder.sittings[-1], dict[str, float]()
    for sitting in folder.sittings:  # a sitting's workers ran at the same time
        seconds[sitting["sitting"]] = max(seconds.get(sitting["sitting"], 0), sitting["seconds"])
    settings = {key: folder.identity.get(key) for key in ("eps", "attacks", "seed", *PIXEL_KEYS)}
    settings |= {
        key: last.get(key) for key in ("classes", "device", "backend", "batch_size", "tuning")
    }
    records = [folder.records[index] for index in range(folder.count)]
    return collect(records, settings, sum(seconds.values()), source, folder)


def recorded(folder: Folder, key: str) -> Any:
    """What the command line noted under this key in the latest sitting that has it, or None."""
    return next((sitting[key] for sitting in reversed(folder.sittings) if key in sitting), None)


def recipe_of(folder: Folder, given: DataRecipe) -> DataRecipe:
    """What the folder's command named, read from the given place if there is one."""
    if (fields := recorded(folder, "data")) is None and not given.path:
        raise InputError(
            f"{folder.path} does not say where its clean images are; "
            "give them with --data, or to robfast.load"
        )
    stored = DataRecipe(**fields or {})
    if not given.path:
        return stored
    if given.has_pictures and not (given.resize or given.crop):
        given = replace(given, grey=given.grey or stored.grey, **stored.sizing._asdict())
    return replace(given, n=folder.count, bounds=folder.identity.get("bounds"))


def normalisation_of(folder: Folder) -> Normalisation | None:
    return parse_normalisation(folder.identity.get("mean"), folder.identity.get("std"))


def source_of(folder: Folder, given: Source | DataRecipe | None) -> Source:
    """The folder's clean images: those given, or else those that its command named."""
    readings: Iterable[Source] = (
        [given]
        if isinstance(given, Source)
        else recipe_of(folder, given or DataRecipe()).readings(Workers()).values()
    )
    for source in readings:
        if source.shape == folder.shape and source.digest == folder.identity["data"]:
            return source
    raise InputError(f"these are not the images and labels that {folder.path} was made from")


def load(folder: str | PathLike[str], images: Any = None, labels: Any = None) -> Result:
    """Read a results folder. `adversarial` needs the clean data: give it here, as to `evaluate`,
    unless the command line made the folder."""
    opened = finished_folder(Path(folder))
    bounds = parse_bounds(opened.identity.get("bounds"))
    given = None if images is None else as_source(images, labels, Workers(), bounds)
    return result_of(opened, lambda: source_of(opened, given))

"""A finished folder as a `Result`."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from robfast.data.recipe import DataRecipe
from robfast.data.sources import Source, as_source
from robfast.errors import InputError
from robfast.results.folder import Folder
from robfast.results.ledger import finished_folder
from robfast.results.result import Result, collect
from robfast.workers import Workers


def result_of(folder: Folder, source: Callable[[], Source]) -> Result:
    last, seconds = folder.sittings[-1], dict[str, float]()
    for sitting in folder.sittings:  # a sitting's workers ran at the same time
        seconds[sitting["sitting"]] = max(seconds.get(sitting["sitting"], 0), sitting["seconds"])
    settings = {key: folder.identity[key] for key in ("eps", "attacks", "seed")}
    settings |= {key: last[key] for key in ("device", "backend", "batch_size", "tuning")}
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
    return replace(given, n=folder.count)


def source_of(folder: Folder, given: Source | DataRecipe | None) -> Source:
    """The folder's clean images: those given, or else those that its command named."""
    if not isinstance(given, Source):
        given = recipe_of(folder, given or DataRecipe()).open(Workers())
    if given.digest != folder.identity["data"]:
        raise InputError(f"these are not the images and labels that {folder.path} was made from")
    return given


def load(folder: str | PathLike[str], images: Any = None, labels: Any = None) -> Result:
    """Read a results folder. `adversarial` needs the clean data: give it here, as to `evaluate`,
    unless the command line made the folder."""
    opened = finished_folder(Path(folder))
    given = None if images is None else as_source(images, labels, Workers())
    return result_of(opened, lambda: source_of(opened, given))

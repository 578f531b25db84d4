"""Turns names, patterns, folders of checkpoints and TOML files into entries."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robfast.catalog import published
from robfast.catalog.entry import Entry, Published, new_entry
from robfast.catalog.recipe import ModelRecipe, absolute, full_name
from robfast.core.errors import InputError
from robfast.core.norms import parse_norm
from robfast.core.notes import note
from robfast.core.settings import check_whole, choose
from robfast.core.text import printable
from robfast.data.class_folders import LOGITS
from robfast.data.label_maps import name_or_file
from robfast.data.layouts import parse_layout
from robfast.data.recipe import DATASETS, LAYOUTS, DataRecipe
from robfast.data.vision import INTERPOLATIONS

CHECKPOINTS = (".pt", ".pth", ".safetensors", ".ckpt", ".tar")
PATHS = ("weights", "data", "data_dir", "model_dir")
TEXTS = (
    "name",
    "model",
    "weights_key",
    "dataset",
    "norm",
    "interpolation",
    "logits",
    "label_map",
    *PATHS,
)
COUNTS = ("n", "resize", "crop")
KEYS = (
    *TEXTS,
    *COUNTS,
    "grey",
    "layout",
    "model_layout",
    "eps",
    "mean",
    "std",
    "bounds",
    *Published._fields,
)


@dataclass(frozen=True)
class Defaults:
    """The command line's settings, which apply to every model."""

    model: ModelRecipe
    data: DataRecipe  # without -n, which overrides a list's own
    data_dir: str
    architecture: str | None
    norm: str | None = None
    eps: str | None = None

    def keys_in_command(self) -> set[str]:
        """The keys of a list that would override what the command gave."""
        values = vars(self.data) | vars(self.model)
        values |= {"data": self.data.path, "dataset": self.data.path}
        keys = (
            "data",
            "dataset",
            "resize",
            "crop",
            "layout",
            "model_layout",
            "bounds",
            "mean",
            "std",
            "weights_key",
        )
        return {key for key in keys if values[key]}

    def entry(self, name: str, weights: str | None = None, base: Path = Path()) -> Entry:
        name = full_name(name, self.data.dataset, base, self.norm)
        model = replace(self.model, name=name, weights=weights)
        return new_entry(model, self.data, self.data_dir)

    def named(self, name: str, weights: str | None = None, base: Path = Path()) -> list[Entry]:
        if ":" in name or not any(wildcard in name for wildcard in "*?["):
            return [self.entry(name, weights, base)]
        members = published.matching(name, self.data.dataset, self.norm)
        return [self.entry(member.exact_name, weights) for member in members]


def on_board(entry: Entry, eps: str | float | None, board: str | None) -> Entry:
    """`board` is what --norm names: a norm, or RobustBench's board of corruptions."""
    if board != published.CORRUPTIONS:
        return entry.at(eps, norm=board)
    if eps is not None:
        raise InputError("corruptions have no radius; leave out eps (--eps)")
    return entry


def from_checkpoint(path: Path, defaults: Defaults) -> Iterator[Entry]:
    if defaults.architecture:
        yield defaults.entry(defaults.architecture, absolute(path))
        return
    name, is_part, part = path.name.partition(".pt_m")  # how the zoo stores an ensemble
    name = name if is_part else path.stem
    folders = Path(absolute(path)).parents
    is_laid_out = (
        folders[0].name in ("Linf", "L2", published.CORRUPTIONS) and folders[1].name in DATASETS
    )
    name = f"{folders[1].name}/{folders[0].name}/{name}" if is_laid_out else name
    try:
        member = published.member(name, defaults.data.dataset, defaults.norm)
    except InputError as error:
        raise InputError(f"{error} (for checkpoints of your own, give --architecture)") from None
    if not is_laid_out or path.suffix != ".pt":
        yield defaults.entry(member.exact_name, absolute(path))
    elif part in ("", "0.pt"):
        model = replace(defaults.model, model_dir=str(folders[2]))
        yield replace(defaults, model=model).entry(member.exact_name)


def from_folder(folder: Path, defaults: Defaults) -> list[Entry]:
    """Its own checkpoints, or else those of a zoo's folder below it."""
    zoos = dict.fromkeys([defaults.norm or "Linf", "Linf", "L2"])
    dataset = defaults.data.dataset
    for pattern in ("*", *(f"{up}{zoo}/*" for zoo in zoos for up in ("", f"{dataset or '*'}/"))):
        files = (path for path in folder.glob(pattern) if not path.name.startswith("."))
        checkpoints = sorted(path for path in files if path.suffix.lower() in CHECKPOINTS)
        if checkpoints:
            nested = folder.glob("*/*") if pattern == "*" else ()
            below = [path for path in nested if path.suffix.lower() in CHECKPOINTS]
            if below:
                note(f"skipped checkpoints in subfolders, such as {min(below)}")
            return [entry for path in checkpoints for entry in from_checkpoint(path, defaults)]
    raise InputError(f"{folder} has no checkpoint ({', '.join(CHECKPOINTS)})")


def checked(table: Any) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        table = {"model": table}
    names = {key: key for key in KEYS}
    fields = {}
    for spelling, value in table.items():
        key = choose("key", spelling.replace("-", "_"), names)
        if key in fields:
            raise InputError(f"{key} is given twice")
        if key in TEXTS and not (isinstance(value, str) and value.strip()):
            raise InputError(f"{key} must be text in quotes, not {value!r}")
        if key in COUNTS:
            check_whole(key, value, 1, 10**9)
        if key == "grey" and not isinstance(value, bool):
            raise InputError(f"grey must be true or false, not {value!r}")
        if key in Published._fields and not (type(value) in (int, float) and 0 <= value <= 100):
            raise InputError(f"{key} must be a number in per cent, such as 67.31, not {value!r}")
        fields[key] = value
    return fields


def from_table(shared: dict[str, Any], table: Any, base: Path, defaults: Defaults) -> list[Entry]:
    of_the_model = checked(table)
    if of_the_model.keys() & {"data", "dataset"}:
        shared = {key: value for key, value in shared.items() if key not in ("data", "dataset")}
    fields = shared | of_the_model
    if "model" not in fields:
        raise InputError("it needs a `model`")
    if fields.keys() >= {"data", "dataset"}:
        raise InputError("give data or dataset, not both")
    paths = {key: absolute(fields[key], base) for key in fields if key.endswith(("data", "_dir"))}
    data = defaults.data
    data_dir = paths.get("data_dir", defaults.data_dir)
    dataset = fields.get("dataset", data.dataset)
    if "data" in fields:
        data = replace(data, dataset=None, path=paths["data"])
    elif dataset:
        data = replace(data, dataset=choose("dataset", dataset, DATASETS), path=data_dir)
    data = replace(
        data, **{key: fields[key] for key in (*COUNTS, "grey", "bounds") if key in fields}
    )
    if "layout" in fields:
        data = replace(data, layout=choose("layout", fields["layout"], LAYOUTS))
    if "interpolation" in fields:
        kind = choose("interpolation", fields["interpolation"], INTERPOLATIONS)
        if not data.resize:
            raise InputError("interpolation needs resize")
        data = replace(data, interpolation=kind)
    if "logits" in fields:
        data = replace(data, logits=choose("choice of logits", fields["logits"], LOGITS))
    if "label_map" in fields:
        data = replace(data, label_map=name_or_file(fields["label_map"], base))
    if "model_layout" in fields:
        data = replace(data, model_layout=parse_layout("model_layout", fields["model_layout"]))
    model = replace(defaults.model, model_dir=paths.get("model_dir", defaults.model.model_dir))
    model = replace(
        model, **{key: fields[key] for key in ("mean", "std", "weights_key") if key in fields}
    )
    weights = absolute(fields["weights"], base) if "weights" in fields else None
    figures = {key: float(fields[key]) for key in Published._fields if key in fields}
    norm = parse_norm(fields["norm"]) if "norm" in fields else defaults.norm
    entries = []
    for entry in Defaults(model, data, data_dir, None, norm).named(fields["model"], weights, base):
        eps = fields.get("eps", None if norm in (None, entry.norm) else defaults.eps)
        entry = on_board(entry, eps, norm)
        name = fields.get("name", entry.name)
        entries.append(replace(entry, name=name, published=entry.published._replace(**figures)))
    return entries


def from_toml(path: Path, defaults: Defaults) -> list[Entry]:
    where = str(path)
    entries = []
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
        top = {key.lower(): value for key, value in document.items()}
        if len(top) < len(document):
            raise InputError("it spells one key in two ways, as in [[models]] and [[Models]]")
        version = top.pop("version", 1)
        if version != 1:
            raise InputError(f"it has format {version!r}; upgrade robfast to read it")
        tables = top.pop("models", None)
        if not (isinstance(tables, list) and tables):
            raise InputError("it needs a [[models]] table for each model")
        shared = checked(top)
        for number, table in enumerate(tables, 1):
            where = f"{path}, model {number}"
            entries += from_table(shared, table, path.parent, defaults)
        listed = {key for table in tables for key in checked(table)} | shared.keys()
        both = ", ".join(sorted(listed & defaults.keys_in_command()))
        if both:
            note(f"where {printable(str(path))} sets {both}, the command's own is not used")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it so") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'text needs quotes, as in "8/255", and pasted quotes and spaces must be plain ones'
        raise InputError(f"{path} is not TOML: {error}; {hint}") from None
    except (InputError, OSError) as error:
        raise InputError(f"{where}: {error}") from None
    return entries


def entries_of(word: str, defaults: Defaults) -> list[Entry]:
    path = Path(word).expanduser()
    if path.suffix.lower() == ".toml":
        return from_toml(path, defaults)
    if path.is_dir():
        return from_folder(path, defaults)
    if path.is_file() and path.suffix.lower() in CHECKPOINTS:
        return list(from_checkpoint(path, defaults))
    return defaults.named(word)

"""RobustBench's zoos and their published figures, from the tables beside this file."""

import csv
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from robfast.core.errors import InputError

TABLE = Path(__file__).with_suffix(".csv")
CORRUPTION_TABLE = TABLE.with_name("corruptions.csv")
CORRUPTIONS, CORRUPTIONS_3D = "corruptions", "corruptions_3d"  # the first names the zoo of both
SAMPLES = {"cifar10": 10_000, "cifar100": 10_000, "imagenet": 5_000}  # images per published figure
ZOOS = ["linf", "l2"]


class Member(NamedTuple):
    """Accuracies are in per cent. The corruption zoo has no radius and no attack's figures."""

    dataset: str
    name: str
    architecture: str
    eps: str
    clean: float
    autoattack: float | None
    best_known: float | None
    norm: str = "Linf"

    @property
    def full_name(self) -> str:
        return f"{self.dataset}/{self.name}" if self.norm == "Linf" else self.exact_name

    @property
    def exact_name(self) -> str:
        """Means this member whatever norm is asked for: some names are in both zoos."""
        return f"{self.dataset}/{self.norm}/{self.name}"


@cache
def zoo() -> dict[str, Member]:
    _, *rows = csv.reader(TABLE.read_text("utf-8").splitlines())
    members = (Member._make([*row[:4], *map(float, row[4:7]), row[7]]) for row in rows)
    return {member.full_name: member for member in members}


class CorruptionFigures(NamedTuple):
    """In per cent. Only ImageNet has more than the first."""

    accuracy: float | None
    mce: float | None
    accuracy_3d: float | None
    mce_3d: float | None

    def of(self, three_d: bool) -> tuple[float | None, float | None]:
        return (self.accuracy_3d, self.mce_3d) if three_d else (self.accuracy, self.mce)


@cache
def corruption_table() -> dict[Member, CorruptionFigures]:
    _, *rows = csv.reader(CORRUPTION_TABLE.read_text("utf-8").splitlines())
    return {
        Member(dataset, name, architecture, "", float(clean), None, None, CORRUPTIONS): (
            CorruptionFigures._make(float(figure) if figure else None for figure in figures)
        )
        for dataset, name, architecture, clean, *figures in rows
    }


def corruption_figures() -> dict[str, CorruptionFigures]:
    return {member.full_name: figures for member, figures in corruption_table().items()}


def all_zoos() -> dict[str, Member]:
    return zoo() | {member.full_name: member for member in corruption_table()}


def matching(pattern: str, dataset: str | None, norm: str | None = None) -> list[Member]:
    """By [DATASET/][NORM/]NAME, in any letter case, with a shell's wildcards. Without a NORM, those
    of `norm` come first, then those of L∞. The corruption zoo counts only if it is asked for."""
    *folders, name = pattern.strip().lower().split("/")
    is_named = bool(folders) and folders[-1] in (*ZOOS, CORRUPTIONS)
    norms = [folders.pop()] if is_named else ZOOS + [CORRUPTIONS] * (norm == CORRUPTIONS)
    members = all_zoos().values()
    where = "/".join(folders) or dataset or "*"
    near = [m for m in members if fnmatchcase(m.dataset, where) and m.norm.lower() in norms]
    if found := [member for member in near if fnmatchcase(member.name.lower(), name)]:
        own, usual = ([m for m in found if m.norm == wanted] for wanted in (norm, "Linf"))
        return own or usual or found
    if elsewhere := [m.full_name for m in members if m.name.lower() == name]:
        kind = "/".join([where] * (where != "*") + norms * is_named) or "Linf or L2"
        raise InputError(f"{pattern} is not a {kind} model; the zoo has {', '.join(elsewhere)}")
    names = {member.name.lower(): member.name for member in near}
    close = [key for key in names if key.startswith(name)] or get_close_matches(name, names)
    if close:
        raise InputError(
            f"the zoo has no {pattern}; did you mean {' or '.join(names[c] for c in close[:3])}?"
        )
    if pattern.lower().endswith((".pt", ".pth", ".safetensors", ".ckpt")):
        raise InputError(
            f"{pattern} looks like a checkpoint, and no model; name the function that builds its "
            "network as file.py:callable, and give this file as --weights"
        )
    raise InputError(
        f"unknown model {pattern!r}; use file.py:callable, package.module:callable, hf:NAME, "
        "timm:NAME, a .pt2 or .onnx file, or a name from `robfast models`"
    )


def member(name: str, dataset: str | None, norm: str | None = None) -> Member:
    first, *others = matching(name, dataset, norm)
    if others:
        raise InputError(f"{name} may be {first.full_name} or {others[0].full_name}; name one")
    return first

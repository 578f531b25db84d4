"""Reads the folders of earlier releases as if they had the present format. None is ever rewritten:
resuming one adds logs of the present version."""

import ast
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import convert

from robfast.store.facts import Facts
from robfast.store.formats import Commit

# Version 2 knew an attack by its repr alone, had the caller's provenance among the facts, and had
# no checksums of its header and lines.

BUILT_IN_ATTACKS = {
    "ACG",
    "APGD",
    "CR",
    "Closest",
    "FAB",
    "FGSM",
    "PGD",
    "PacedSquare",
    "Race",
    "RayS",
    "Square",
    "UntargetedFAB",
}
IMPLIED_BEFORE_REGIONS = {
    "norm": "Linf",
    "goal": "untargeted",
    "mean": None,
    "std": None,
    "bounds": None,
    "region": None,
}
IMPLIED_IF_ABSENT = {"curve": False, "draws": None, "surrogate": None}


def migrated_attack(text: str) -> dict[str, Any]:
    kind = text.partition("(")[0]
    if kind not in BUILT_IN_ATTACKS:
        return {"text": text}
    try:
        call: Any = ast.parse(text, mode="eval").body
        settings = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):  # the caller's own, with such a name
        return {"text": text}
    return {"text": text, "kind": kind, "settings": settings}


def migrated_identity(identity: dict[str, Any]) -> dict[str, Any]:
    # In a later folder a missing key is damage, which these values would hide.
    implied = {} if "region" in identity else IMPLIED_BEFORE_REGIONS
    earlier = identity["survivors_of"]
    changed = {
        "attacks": [migrated_attack(text) for text in identity["attacks"]],
        "survivors_of": migrated_identity(earlier) if earlier else None,
    }
    return implied | IMPLIED_IF_ABSENT | identity | changed


def migrated_header(header: dict[str, Any]) -> dict[str, Any]:
    fingerprints = {
        "model": header.get("fingerprint"),
        "surrogate": header.get("surrogate"),
        "slopes": header.get("slopes"),
        "margins": header.get("margins"),
        "attributes": header.get("attributes") or {},
    }
    return {"identity": migrated_identity(header["identity"]), "fingerprints": fingerprints}


def is_old_line(line: dict[str, Any], folder_version: int) -> bool:
    return folder_version < 3 and line.keys() == {"facts", "records"}


def migrated_facts(old: dict[str, Any]) -> dict[str, Any]:
    names = set(Facts.__struct_fields__) - {"provenance", "revision"}
    facts = {key: value for key, value in old.items() if key in names}
    provenance = {key: value for key, value in old.items() if key not in names}
    return facts | {"provenance": provenance} if provenance else facts


def migrated_line(line: dict[str, Any]) -> dict[str, Any]:
    return {"facts": migrated_facts(line["facts"]), "records": line["records"]}


# Version 1 had the same header, and an SQLite file for each worker.


@contextmanager
def opened_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Without locks, which some file systems lack, unless a cut-off commit must be undone."""
    mode = "mode=rw" if Path(f"{path}-journal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", 60, uri=True)) as db:
            db.execute("PRAGMA trusted_schema = OFF")
            db.row_factory = sqlite3.Row
            yield db
    except sqlite3.Error as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            raise ValueError(error) from None
        raise OSError(error) from None


class ExampleInDatabase(NamedTuple):
    log: Path
    id: int
    checksum: None = None

    @property
    def file(self) -> Path:
        return self.log

    def read(self, size: int) -> bytes:
        with opened_database(self.log) as db:
            row = db.execute("SELECT pixels FROM images WHERE id = ?", (self.id,)).fetchone()
        return bytes(row["pixels"]) if row else b""


def migrated_row(row: sqlite3.Row) -> dict[str, Any]:
    return dict(row) | {
        "label": -1,
        "had_slope": None if row["had_slope"] is None else bool(row["had_slope"]),
        "notes": [name for name in row["notes"].split(",") if name],
    }


def read_database(path: Path) -> Iterator[Commit]:
    with opened_database(path) as db:
        if db.execute("PRAGMA user_version").fetchone()["user_version"] == 0:
            return  # its worker was killed before it had made the tables
        records = [migrated_row(row) for row in db.execute("SELECT * FROM samples")]
        sitting = db.execute("SELECT provenance FROM sitting").fetchone()
    if sitting is None:  # nothing was committed
        return
    facts = json.loads(sitting["provenance"])
    facts["invocation"] = facts.pop("sitting")
    facts["overhead"] = [0, 0]  # the records include it
    facts["random_model"] = any("random_model" in record["notes"] for record in records)
    yield convert({"facts": migrated_facts(facts), "records": records}, Commit)


# Version 1 of a corruption board had one file for each model, with no digest of the images.

CORRUPTION_BOARD_FILES = "cifar10-*.json", "cifar100-*.json", "imagenet-*.json"
CORRUPTED_CLASSES = {
    "CIFAR-10-C": 10,
    "CIFAR-100-C": 100,
    "ImageNet-C": 1000,
    "ImageNet-3DCC": 1000,
}


def corruption_board_files(board: Path) -> list[Path]:
    paths = (path for pattern in CORRUPTION_BOARD_FILES for path in board.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def migrated_corruptions(
    content: dict[str, Any],
) -> tuple[dict[str, Any], dict[str, Any], list[dict[str, Any]]]:
    """Its entry, header and records."""
    entry = dict(content["job"])
    summary = content["summary"]
    identity = {
        "data": summary["data"],
        "n": summary["n"],
        "weights": entry.pop("digest"),
        "mean": entry["model"]["mean"],
        "std": entry["model"]["std"],
    }
    published = zip(("clean", "autoattack", "best_known"), entry["published"], strict=True)
    entry["published"] = dict(published)
    header = {
        "identity": identity,
        "classes": CORRUPTED_CLASSES[summary["data"]],
        "random_model": content["outputs"] is None,
        "fingerprint": content["outputs"],
    }
    records = [
        {
            "kind": kind,
            "severity": severity,
            "correct": round(share * summary["n"]),
            "seconds": None,
        }
        for kind, shares in summary["accuracies"].items()
        for severity, share in enumerate(shares, 1)
    ]
    return entry, header, records

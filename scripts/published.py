"""Writes the tables in robfast/catalog: python -m scripts.published CLONE_OF_ROBUSTBENCH"""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from robfast.catalog import zoo
from robfast.catalog.published import (
    CORRUPTION_TABLE,
    CORRUPTIONS,
    SAMPLES,
    TABLE,
    CorruptionFigures,
    Member,
)


def member(dataset: str, norm: str, file: Path) -> Member:
    info = json.loads(file.read_bytes())
    best_known = info.get("external") or info["autoattack_acc"]
    figures = map(float, (info["clean_acc"], info["autoattack_acc"], best_known))
    # Some entries say 8/255, and give the radius of their figures in a footnote.
    noted = re.search(r"infty.*?= *([\d.]+).* instead of", info.get("footnote") or "")
    eps = noted[1] if noted else info["eps"]
    return Member._make([dataset, file.stem, info["architecture"].strip(), eps, *figures, norm])


def corruption_rows(clone: Path) -> Iterator[list[str]]:
    utils = zoo.package()
    keys = "architecture", "clean_acc", "corruptions_acc", "corruptions_mce"
    yield ["dataset", "name", "architecture", "clean", *CorruptionFigures._fields]
    for dataset in SAMPLES:
        rows = []
        for name in utils.all_models[utils.BenchmarkDataset(dataset)][
            utils.ThreatModel.corruptions
        ]:
            file = clone / "model_info" / dataset / CORRUPTIONS / f"{name}.json"
            info = json.loads(file.read_bytes())
            cells = (info.get(key) or "" for key in (*keys, *(f"{key}_3d" for key in keys[2:])))
            rows.append([dataset, name, *(str(cell).strip() for cell in cells)])
        yield from sorted(rows, key=lambda row: -float(row[4]))


def write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def main(clone: Path) -> None:
    utils, rows = zoo.package(), list[Member]()
    for dataset, norm in [*((dataset, "Linf") for dataset in SAMPLES), ("cifar10", "L2")]:
        names = utils.all_models[utils.BenchmarkDataset(dataset)][utils.ThreatModel(norm)]
        folder = clone / "model_info" / dataset / norm
        members = (member(dataset, norm, folder / f"{name}.json") for name in names)
        rows += sorted(members, key=lambda row: -(row.best_known or 0))
    write(TABLE, [Member._fields, *rows])
    write(CORRUPTION_TABLE, corruption_rows(clone))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

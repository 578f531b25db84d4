"""Writes robfast/catalog/published.csv: python -m scripts.published CLONE_OF_ROBUSTBENCH"""

import csv
import json
import re
import sys
from pathlib import Path

from robfast.catalog import zoo
from robfast.catalog.published import SAMPLES, TABLE, Member


def member(dataset: str, norm: str, file: Path) -> Member:
    info = json.loads(file.read_bytes())
    best_known = info.get("external") or info["autoattack_acc"]
    figures = map(float, (info["clean_acc"], info["autoattack_acc"], best_known))
    # Some entries say 8/255, and give the radius of their figures in a footnote.
    noted = re.search(r"infty.*?= *([\d.]+).* instead of", info.get("footnote") or "")
    eps = noted[1] if noted else info["eps"]
    return Member._make([dataset, file.stem, info["architecture"].strip(), eps, *figures, norm])


def main(clone: Path) -> None:
    utils, rows = zoo.package(), list[Member]()
    for dataset, norm in [*((dataset, "Linf") for dataset in SAMPLES), ("cifar10", "L2")]:
        names = utils.all_models[utils.BenchmarkDataset(dataset)][utils.ThreatModel(norm)]
        folder = clone / "model_info" / dataset / norm
        members = (member(dataset, norm, folder / f"{name}.json") for name in names)
        rows += sorted(members, key=lambda row: -row.best_known)
    with TABLE.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([Member._fields, *rows])


if __name__ == "__main__":
    main(Path(sys.argv[1]))

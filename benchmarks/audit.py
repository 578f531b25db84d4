"""Which results pass an audit: `python -m benchmarks.audit --testbed DIR [CASE …]`."""

import argparse
import json
import runpy
from pathlib import Path

import robfast
from benchmarks.tables import markdown

PLAIN = "cifar-cnn-adv"
LEAST_EXCESS = 5  # images above the reference, at which PGD's result must fail


def audited(model, result, reference):
    report = robfast.audit(result, model)
    adaptive = report.rows["adaptive attack"]
    failed = [name for name, row in report.rows.items() if row.verdict == "failed"]
    return {
        "robust": int(result.robust.sum()),
        "reference": reference,
        "audit": "passed" if report.passed else "failed",
        "AutoAttack broke": f"{report.bound.broken} of {report.bound.sampled}",
        "bound": round(report.bound.lowest * len(result.robust)),
        "the race broke": f"{adaptive.broken} of {adaptive.sampled}",
        "failed rows": ", ".join(failed),
        "passes": report.passes,
    }


def plain_rows(folder):
    model, *data = runpy.run_path(str(folder / "testbed.py"))["load"](PLAIN)
    for attack in ("race", "fgsm"):
        result = robfast.evaluate(model, *data, attack=attack, tune="off")
        yield f"{PLAIN}, {attack}", audited(model, result, "")


def defence(folder, name):
    """An obstructed model's reference is the race on the form that an expert would attack."""
    obstructed = runpy.run_path(str(folder / "obstructed.py"))
    if name in obstructed["NAMES"]:
        model, adapted, *data = obstructed["load"](name)
        return model, data, int(robfast.evaluate(adapted, *data, tune="off").robust.sum())
    model, *data = runpy.run_path(str(folder / "unusual.py"))["load"](name)
    figures = json.loads((folder / "figures.json").read_text())["unusual"]
    return model, data, figures[name]["reference"]


def defence_rows(folder, name):
    model, data, reference = defence(folder, name)
    result = robfast.evaluate(model, *data, attack="pgd", tune="off")
    if result.robust.sum() >= reference + LEAST_EXCESS:
        yield f"{name}, pgd", audited(model, result, reference)
    else:
        print(f"{name}: PGD leaves {int(result.robust.sum())}, the reference {reference}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{PLAIN}, or defences. Default: all.")
    parser.add_argument("--testbed", type=Path, required=True)
    options = parser.parse_args()
    folder = options.testbed
    files = "obstructed.py", "unusual.py"
    defences = [name for file in files for name in runpy.run_path(str(folder / file))["NAMES"]]
    table = {}
    for case in options.cases or [PLAIN, *defences]:
        for name, row in plain_rows(folder) if case == PLAIN else defence_rows(folder, case):
            print(name, json.dumps(row), flush=True)
            table[name] = row
    print(markdown(table))


if __name__ == "__main__":
    main()

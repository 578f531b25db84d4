"""Which results pass an audit: `python -m benchmarks.audit --testbed DIR [CASE …]`."""

import argparse
import json
import runpy
from pathlib import Path

import robfast
from benchmarks.tables import markdown
from robfast.auditing.checks import CHECKS
from robfast.results.audit_text import verdict_of

PLAIN = "cifar-cnn-adv"
LEAST_EXCESS = 5  # images above the reference, at which PGD's result must fail


def audited(model, result, reference):
    report = robfast.audit(result, model)
    adaptive = report.rows["adaptive attack"]
    failed = [name for name, row in report.rows.items() if row.verdict == "failed"]
    bound = report.bound
    return {
        "robust": int(result.robust.sum()),
        "reference": reference,
        "audit": verdict_of(report._audit),
        "AutoAttack broke": f"{bound.broken} of {bound.sampled}" if bound else "",
        "bound": round(bound.lowest * len(result.robust)) if bound else "",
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
    parser.add_argument(
        "--adaptive-only",
        action="store_true",
        help="Run that row alone, on the sample that a whole audit gives it.",
    )
    options = parser.parse_args()
    if options.adaptive_only:
        for name in CHECKS.keys() - {"adaptive attack"}:
            del CHECKS[name]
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

"""Hidden gradients and random models: `python -m benchmarks.defences --testbed DIR [PART …]`."""

import argparse
import json
import random
import runpy
from pathlib import Path

import torch

import robfast
from benchmarks.tables import markdown

SEEDS = 3
NEW_DRAWS = 200


def passes(result):
    return float((result.forwards + result.backwards).double().mean())


def obstructed_rows(folder):
    """The adapted model has the same outputs, with the gradient that an expert would give it."""
    obstructed = runpy.run_path(folder / "obstructed.py")
    for name in obstructed["NAMES"]:
        defended, adapted, *data = obstructed["load"](name)
        results = [robfast.evaluate(defended, *data, seed=seed) for seed in range(SEEDS)]
        yield (
            name,
            {
                "robust": ", ".join(str(int(result.robust.sum())) for result in results),
                "passes": sum(map(passes, results)) / SEEDS,
                "bridged": ", ".join(bridge.split()[0] for bridge in results[0].bridges),
                "adapted by hand": int(robfast.evaluate(adapted, *data).robust.sum()),
            },
        )


def unusual_rows(folder):
    unusual = runpy.run_path(folder / "unusual.py")
    figures = json.loads((folder / "figures.json").read_text())["unusual"]
    for name in unusual["NAMES"]:
        result = robfast.evaluate(*unusual["load"](name))
        yield (
            name,
            {
                "robust": int(result.robust.sum()),
                "reference": figures[name]["reference"],
                "passes": passes(result),
                "first proxy": result.proxies[0].description if result.proxies else "",
            },
        )


def random_row(case, reference, **options):
    """An ensemble's members each answer once, which is exact."""
    model, images, labels, eps = case
    result = robfast.evaluate(model, images, labels, eps, **options)
    points = result.adversarial
    forms = getattr(model, "members", [model] * NEW_DRAWS)
    with torch.no_grad():
        draws = [(form(points).argmax(1) == labels).double().mean() for form in forms]
    found = result.expected[1]
    return {
        "reported": f"{found.accuracy:.1%} ({found.low:.1%} to {found.high:.1%})",
        "on new draws": f"{sum(draws) / len(draws):.1%}",
        "reference": f"{reference:.1%}",
        "passes": passes(result),
    }


def random_rows(folder):
    load = runpy.run_path(folder / "testbed.py")["load"]
    for name, figures in json.loads((folder / "figures.json").read_text())["random"].items():
        yield name, random_row(load(name), figures["attacked"])


def stochastic_rows(folder):
    load = runpy.run_path(folder / "stochastic.py")["load"]
    cases = json.loads((folder / "figures.json").read_text())["stochastic"]
    for name, figures in cases.items():
        yield name, random_row(load(name), figures["reference"] / 100)
    reference = cases["diffusion"]["reference"] / 100
    yield "diffusion, `passes=120`", random_row(load("diffusion"), reference, passes=120)


def main():
    parts = {
        "obstructed": obstructed_rows,
        "unusual": unusual_rows,
        "random": random_rows,
        "stochastic": stochastic_rows,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--testbed", type=Path, required=True)
    options = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    for part in options.parts:
        print(f"## {part}\n\n{markdown(dict(parts[part](options.testbed)))}\n", flush=True)


if __name__ == "__main__":
    main()

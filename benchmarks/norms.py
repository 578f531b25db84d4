"""L2, L1 and curves against the peers: `python -m benchmarks.norms --testbed DIR [PART …]`.

Nothing here is timed, so the jobs share the cores, one thread each. The race has three seeds;
curves and the cascade have one. The slow parts "held-out" and "drop-in" run only if named."""

import argparse
import json
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch

import robfast
from benchmarks import held_out, linear
from benchmarks.tables import markdown
from robfast.compat import AutoAttack

SEEDS = 3
COMPARED = 100  # the peers' distances are of a case's first images
LINEAR_RADII = {"L2": 1.4, "L1": 12}
# No constant was chosen on the first. The second is why a model without ReLUs gets random starts.
HELD_OUT = {"100-class": {"L2": 1.0, "L1": 6}, "transformer": {"L2": 0.8, "L1": 5}}
SETTINGS = {"batch_size": 64, "tune": "channels-last+native"}


@cache
def testbed(folder):
    return runpy.run_path(folder / "testbed.py")


def load(case, norm, folder):
    torch.set_num_threads(1)
    if case in linear.CLASSES:
        return *linear.load(case)[:3], LINEAR_RADII[norm]
    if case in HELD_OUT:
        *data, eps = held_out.load(case)
        return *data, HELD_OUT[case].get(norm, eps)
    return testbed(folder)["load"](case)


def passes(result):
    return float((result.forwards + result.backwards).double().mean())


def evaluated(case, norm, folder, attack, seed):
    result = robfast.evaluate(*load(case, norm, folder), attack, seed, norm=norm, **SETTINGS)
    return {"robust": int(result.robust.sum()), "passes": passes(result)}


def dropped_in(case, norm, folder, seed):
    model, images, labels, eps = load(case, norm, folder)
    found = AutoAttack(model, norm, eps, seed, False).run_standard_evaluation(images, labels)
    return {"robust": int((model(found).argmax(1) == labels).sum())}


def curved(case, norm, folder, effort, seed):
    *data, eps = load(case, norm, folder)
    found = robfast.curve(*data, norm, effort=effort, seed=seed, **SETTINGS)
    mean = float(found.distances[:COMPARED][found.clean[:COMPARED]].mean())
    return {"mean": mean, "robust": int((found.distances > eps).sum()), "passes": passes(found)}


def exact(case, norm, folder):
    return int(linear.exactly_robust(*load(case, norm, folder), norm).sum())


def seeded(pool, job, *arguments, seeds=SEEDS):
    """Each figure's mean, and the robust count of each seed."""
    rows = [task.result() for task in [pool.submit(job, *arguments, s) for s in range(seeds)]]
    means = {key: fmean(row[key] for row in rows) for key in rows[0]}
    return means | {"each": ", ".join(str(row["robust"]) for row in rows)}


def race_rows(pool, folder, figures):
    for norm in LINEAR_RADII:
        for case, peers in figures[norm].items():
            ours, theirs = seeded(pool, evaluated, case, norm, folder, "race"), peers["autoattack"]
            saving = (theirs["forwards"] + theirs["backwards"]) / ours["passes"]
            row = {"robust": ours["each"], "AutoAttack": theirs["robust"], "passes": ours["passes"]}
            yield case, row | {"times fewer": saving}


def linear_rows(pool, folder, _):
    for norm in LINEAR_RADII:
        for case in linear.CLASSES:
            truth = pool.submit(exact, case, norm, folder)
            ours = seeded(pool, evaluated, case, norm, folder, "race")
            yield f"{case}, {norm}", {"robust": ours["each"], "exact": truth.result()}


def held_out_rows(pool, folder, _):
    for case in HELD_OUT:
        held_out.load(case)  # trained once, before the workers want it
        for norm in LINEAR_RADII:
            peer = pool.submit(evaluated, case, norm, folder, "autoattack", 0)
            ours = seeded(pool, evaluated, case, norm, folder, "race")
            read = seeded(pool, curved, case, norm, folder, "standard")
            row = {"race": ours["each"], "curve": read["each"], "cascade": peer.result()["robust"]}
            yield f"{case}, {norm}", row | {"times fewer": peer.result()["passes"] / ours["passes"]}


def curve_rows(pool, folder, figures):
    jobs = {}
    for case in figures["distances"]:
        job = case, testbed(folder)["norm"](case), folder
        jobs[case] = (
            pool.submit(curved, *job, "standard", 0),
            pool.submit(evaluated, *job, "race", 0),
        )
    for case, tasks in jobs.items():
        (ours, at_eps), peers = (task.result() for task in tasks), figures["distances"][case]
        row = {"distance ÷ peers' best": f"{ours['mean'] / peers['best of all']:.3f}"}
        row |= {"passes": ours["passes"], "robust at ε": ours["robust"]}
        yield case, row | {"evaluate": at_eps["robust"]}


def drop_in_rows(pool, folder, figures):
    peers = json.loads((folder / "peers.json").read_text())
    for norm, case in (("Linf", "cifar-cnn-adv"), ("L2", "l2-cifar-cnn"), ("L1", "l1-cifar-cnn")):
        theirs = figures.get(norm, peers)[case]["autoattack"]["robust"]
        theirs = theirs[0] if isinstance(theirs, list) else theirs
        yield (
            case,
            {"robust": seeded(pool, dropped_in, case, norm, folder)["each"], "authors": theirs},
        )


PARTS = {
    "race": race_rows,
    "linear": linear_rows,
    "held-out": held_out_rows,
    "curves": curve_rows,
    "drop-in": drop_in_rows,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["race", "linear", "curves"], help=", ".join(PARTS)
    )
    parser.add_argument("--testbed", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    figures = json.loads((options.testbed / "figures.json").read_text())
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for part in options.parts:
            rows = dict(PARTS[part](pool, options.testbed, figures))
            print(f"## {part}\n\n{markdown(rows)}\n", flush=True)


if __name__ == "__main__":
    main()

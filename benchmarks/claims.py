"""The papers' claims on the test bed: `python -m benchmarks.claims --testbed DIR`.

Each seed has images of its own, so that all are independent. Every figure is a difference between
two attacks on the same images. Measurements are kept, and a second run only prints them.
"""

import argparse
import pickle
import runpy
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks import claims_report
from benchmarks.peers import CASES
from robfast import ACG, CR
from robfast.attacks import cascade
from robfast.data.sources import TensorSource
from robfast.studies import acg
from robfast.studies.cr import OTHER_SEEDS
from robfast.studies.lab import Lab, float32_tuning
from robfast.studies.variants import Baseline, RelaxedAPGD, ToACG, ToAPGD

AUTOATTACK = cascade("autoattack")
ATTACKS = {
    **{name: [attack] for name, attack in acg.BETAS.items()},
    **{part.name: [part] for part in AUTOATTACK},
    "APGD": [Baseline()],
    "ACG × 1": [ACG(runs=1)],
    "APGD × 1": [Baseline(runs=1)],
    "ACG, 500": [ACG(runs=1, steps=500)],
    "ACG, DLR": [ACG(loss="dlr")],
    "APGD, DLR": [Baseline(loss="dlr")],
    "to ACG": [ToACG(size=0.25)],
    "to APGD": [ToAPGD(size=0.25)],
    "AutoAttack": AUTOATTACK,
    "AutoAttack, ACG-CE": [ACG(runs=1, loss="ce"), *AUTOATTACK[1:]],
    "CR": [CR()],
    "CR, not relaxed": [CR(relaxation=False)],
    "CR, paper": [CR(form="paper")],
    "CR, paper, not relaxed": [CR(form="paper", relaxation=False)],
    "APGD, relaxed": [RelaxedAPGD(runs=1)],
}


def measure(lab):
    """Arrays by (what, attack), nearly all with a value for each sample."""
    found = {}
    lab.run(ACG(runs=1))  # warms up
    for name, attack in (("ACG", ACG()), ("APGD", Baseline())):
        started = time.process_time()  # which the other workers do not add to
        steps = int(lab.run(attack).backwards.sum())
        found["seconds", name] = np.array([(time.process_time() - started) / steps])
    for name, parts in ATTACKS.items():
        found["fallen", name], found["passes", name] = lab.tally(*parts)
    for name, attack in (acg.PAIR | {"clamped": ACG(runs=1, clamp=True)}).items():
        steps = lab.steps(attack)
        found["diversity", name] = acg.mean_diversity(steps)
        found["changes", name] = acg.target_changes(steps)
        found["moved", name], found["cut", name] = (
            steps[k][:, :-1].mean(1) for k in ("moved", "cut")
        )
        found["late gain", name] = steps["best_loss"][:, -1] - steps["best_loss"][:, 22]
    found["clamped", "ACG"] = acg.clamped_share(lab, ACG(clamp=True))
    found |= {("apart", group): flags for group, flags in acg.ends_apart(lab).items()}
    extra = found["fallen", "CR"] & ~found["fallen", "AutoAttack"]
    found["again", "AutoAttack"] = lab.other_seeds(AUTOATTACK, extra, OTHER_SEEDS) / OTHER_SEEDS
    return found


def measured(options, task):
    seed, case = task
    if not (file := options.out / f"claims-{case}-{options.n}-{seed}.pickle").exists():
        torch.set_num_threads(1)
        model, images, labels, eps = runpy.run_path(options.testbed / "testbed.py")["load"](case)
        own = slice(seed * options.n, (seed + 1) * options.n)
        settings = {"eps": eps, "tune": float32_tuning(torch.device("cpu")), "batch_size": 64}
        lab = Lab(model, TensorSource(images[own], labels[own]), seed, settings)
        file.write_bytes(pickle.dumps(measure(lab)))
    return pickle.loads(file.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--testbed", type=Path, required=True)
    parser.add_argument("-n", type=int, default=150, help="images for each model and seed")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(exist_ok=True)
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        parts = list(pool.map(partial(measured, options), product(range(3), CASES)))
    claims_report.show({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


if __name__ == "__main__":
    main()

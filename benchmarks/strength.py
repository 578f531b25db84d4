"""Robust count against passes for every attack: `python -m benchmarks.strength [--testbed DIR]`.

Nothing here is timed, so the evaluations share the cores, one thread each.
"""

import argparse
import json
import runpy
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import robfast
from benchmarks import held_out, strength_report
from benchmarks.peers import CASES

EFFORTS = ("fast", "standard", "thorough")
ATTACKS = {effort: robfast.Race(effort=effort) for effort in EFFORTS}
ATTACKS["acg"] = robfast.ACG(runs=2, released_sign=True, clamp=True)

# The default attack again, behind something that must not change its count.
DISGUISES = {
    "standard, logits × 0.001": lambda z: z * 0.001,
    "standard, logits × 1000": lambda z: z * 1000,
    "standard, softmax": lambda z: z.softmax(1),
}


def measure(testbed, task):
    case, attack, seed = task
    torch.set_num_threads(1)
    load = (
        held_out.load if case in held_out.NAMES else runpy.run_path(testbed / "testbed.py")["load"]
    )
    network, images, labels, eps = load(case)
    output = DISGUISES.get(attack, lambda z: z)
    name = attack.partition(",")[0]
    result = robfast.evaluate(
        lambda x: output(network(x)),
        images,
        labels,
        eps,
        ATTACKS.get(name, name),
        seed,
        batch_size=128,
        tune="off",
    )
    figures = result.summary()
    row = {
        "clean": int(result.clean.sum()),
        "robust": int(result.robust.sum()),
        "forwards": figures["forwards_per_image"],
        "backwards": figures["backwards_per_image"],
        "warnings": result.warnings,
    }
    print(*task, row, flush=True)
    return row


def tasks(with_testbed):
    for case in held_out.NAMES:
        yield from ((case, attack, 0) for attack in (*EFFORTS, "cr", "apgd-t"))
    yield "rugged", "square", 0
    if with_testbed:
        for case in (*CASES, "mnist-cnn-hard"):
            yield from ((case, effort, seed) for effort in EFFORTS for seed in range(3))
        others = (*DISGUISES, "cr", "acg", "apgd-ce", "apgd-t", "pgd", "square")
        yield from ((case, attack, 0) for attack in others for case in CASES)
        yield from ((case, "autoattack", 0) for case in CASES[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--testbed", type=Path)
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"))
    options = parser.parse_args()
    for name in held_out.NAMES:
        held_out.load(name)  # trained or downloaded once, before the workers want it
    todo, results = list(tasks(options.testbed)), defaultdict(lambda: defaultdict(list))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        rows = pool.map(partial(measure, options.testbed), todo)
        for (case, attack, _), row in zip(todo, rows, strict=True):
            results[case][attack].append(row)
    options.out.mkdir(exist_ok=True)
    (options.out / "strength.json").write_text(json.dumps(results, indent=1))
    strength_report.write(results, options.testbed, options.out)


if __name__ == "__main__":
    main()

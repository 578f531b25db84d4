"""Robust count against passes for every attack: `python -m benchmarks.strength [--testbed DIR]`.

Nothing here is timed, so the evaluations share the cores, one thread each. Each figure is kept as
it comes, and is measured again only if its attack's revision has changed.
"""

import argparse
import json
import re
import runpy
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import nn

import robfast
from benchmarks import held_out, linear, rugged, strength_report
from benchmarks.peers import CASES, RESNETS, SOLVED
from benchmarks.strength_report import EFFORTS
from robfast.attacks import cascade


class Audited(robfast.Race):
    """The audit on every survivor, to show what it adds."""

    @property
    def budget(self):
        return super().budget._replace(audited=1)


ATTACKS = {effort: robfast.Race(effort=effort) for effort in EFFORTS}
ATTACKS["standard, all audited"] = Audited()
ATTACKS["acg"] = robfast.ACG(runs=2, released_sign=True, clamp=True)
OTHERS = ("cr", "acg", "apgd-ce", "apgd-t", "pgd")

# The default attack again, behind something that must not change its count.
HEADS = {
    "logits × 0.001": lambda z: z * 0.001,
    "logits × 1000": lambda z: z * 1000,
    "softmax": lambda z: z.softmax(1),
    "two softmaxes": lambda z: z.softmax(1).softmax(1),
    "sigmoid": torch.sigmoid,
    "exp": torch.exp,
    "softplus": nn.functional.softplus,
    "tanh": lambda z: (z - z.mean(1, keepdim=True)).tanh(),  # centred, or float32 ties them all
    "summed votes": lambda z: z.softmax(1) + (2 * z).softmax(1) + (z / 2).softmax(1),
}
ATTACKS |= dict.fromkeys(HEADS, ATTACKS["standard"])


class Headed(nn.Module):
    def __init__(self, network, head):
        super().__init__()
        self.network, self.head = network, head

    def forward(self, x):
        return self.head(self.network(x))


def load(case, testbed):
    if case in held_out.NAMES:
        return held_out.load(case, 1000)
    if case in linear.CLASSES:
        return linear.load(case)
    if case in rugged.RECIPES:
        return rugged.load(case, testbed)
    return runpy.run_path(testbed / "testbed.py")["load"](case)


def measure(options, task):
    case, name, seed = task
    attacks = cascade(ATTACKS.get(name, name))
    revisions = "-".join(str(attack.revision) for attack in attacks)
    if (kept := options.out / "strength" / f"{case} {name} {seed} {revisions}.json").exists():
        return json.loads(kept.read_text())
    torch.set_num_threads(1)
    model, *data = load(case, options.testbed)
    model = Headed(model, HEADS[name]) if name in HEADS else model
    result = robfast.evaluate(model, *data, attacks, seed, batch_size=64, tune="float32")
    figures = result.summary()
    row = {
        "clean": int(result.clean.sum()),
        "robust": int(result.robust.sum()),
        "forwards": figures["forwards_per_image"],
        "backwards": figures["backwards_per_image"],
        "warnings": result.warnings,
        "audit": figures["audit"],
    }
    if case in linear.CLASSES:
        row["exact"] = int(linear.exactly_robust(model, *data).sum())
    print(*task, row, flush=True)
    kept.write_text(json.dumps(row))
    return row


def tasks(with_testbed, with_long):
    def each(cases, attacks, seeds=1):
        return [(c, attack, seed) for c in cases for attack in attacks for seed in range(seeds)]

    if with_testbed:
        yield from each(["mnist-trades"], EFFORTS[::-1] if with_long else ["standard"])
        yield from each([SOLVED, *RESNETS], ["standard"], seeds=3)
        yield from each([SOLVED], ["thorough"])
        yield from each([*CASES, "mnist-cnn-hard"], EFFORTS, seeds=3)
        yield from each(CASES[:1], [*HEADS, *OTHERS])
    yield from each(linear.CLASSES, ["standard"], seeds=3)
    yield from each(held_out.NAMES if with_long else held_out.QUICK, ["standard", "cr"])
    if with_testbed and with_long:
        yield from each(rugged.RECIPES, [*EFFORTS, "standard, all audited", "autoattack"])
        yield from each(CASES[1:], OTHERS)
        yield from each(CASES[:2], ["square", "autoattack"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--testbed", type=Path)
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"))
    parser.add_argument("--only", help="a pattern for 'CASE ATTACK'; no tables are written")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--long", action="store_true", help="add the cases that take hours")
    options = parser.parse_args()
    every = tasks(options.testbed, options.long)
    todo = [t for t in every if re.search(options.only or "", f"{t[0]} {t[1]}")]
    for case in dict.fromkeys(case for case, *_ in todo):
        load(case, options.testbed)  # trained or downloaded once, before the workers want it
    (options.out / "strength").mkdir(parents=True, exist_ok=True)
    results, squashed = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        rows = pool.map(partial(measure, options), todo)
        for (case, attack, _), row in zip(todo, rows, strict=True):
            (squashed if attack in HEADS else results[case])[attack].append(row)
    if not options.only:
        strength_report.write(results, squashed, options.testbed, options.out)


if __name__ == "__main__":
    main()

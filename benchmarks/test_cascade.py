"""The AutoAttack drop-in beside its authors' code, on a part of one case in each norm."""

import sys
from importlib import import_module

import pytest

from benchmarks.peers import BATCH, seconds
from robfast import compat

IMAGES = 150


@pytest.mark.parametrize("case", ["cifar-cnn-adv", "l2-cifar-cnn", "l1-cifar-cnn"])
def test_beside_the_authors(report, request, testbed, device, case):
    if not (folder := request.config.getoption("--autoattack-code")):
        pytest.skip("needs --autoattack-code")
    sys.path.insert(0, str(folder))
    model, images, labels, eps = testbed.load(case)
    model, images, labels = model.to(device), images[:IMAGES].to(device), labels[:IMAGES].to(device)

    def timed(name, module):
        attack, found = (
            module.AutoAttack(model, testbed.norm(case), eps, 0, False, device=device),
            [],
        )
        taken = seconds(lambda: found.append(attack.run_standard_evaluation(images, labels, BATCH)))
        robust = int((model(found[0]).argmax(1) == labels).sum())
        report(case, **{f"{name} robust": robust, f"{name} s": taken})
        return taken

    ours = timed("our", compat)
    report(case, **{"theirs/ours": timed("their", import_module("autoattack")) / ours})

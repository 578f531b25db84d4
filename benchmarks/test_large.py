"""A cold evaluation of networks that cost as much as the leaderboard's, beside the peers' passes.

Each network computes the function of `cifar-resnet20`. So AutoAttack's passes per image are the
test bed's for that case, and CR's are counted on it here, on the same images.
"""

import json
import runpy
from functools import partial
from statistics import mean

import pytest

import robfast
from benchmarks.bare import first_call
from benchmarks.charged import pass_times

SMALL = "cifar-resnet20"
BATCH_SIZES = {"cpu": (4, 16), "cuda": (64, 250)}  # of the peers' bare loop


def load_large(folder, name, n):
    model, images, labels, eps = runpy.run_path(folder / "large.py")["load"](name)
    return model, images[:n], labels[:n], eps


@pytest.fixture(scope="module")
def peers(request, testbed, device):
    """The forward and backward passes that each makes in the whole job, and CR's robust count."""
    folder, n = map(request.config.getoption, ("--testbed", "--large-images"))
    model, images, labels, eps = testbed.load(SMALL)
    cr = robfast.evaluate(model.to(device), images[:n], labels[:n], eps, "cr")
    figures = json.loads((folder / "figures.json").read_text())["resnets"][SMALL]["autoattack"]
    passes = {
        "CR": (int(cr.forwards.sum()), int(cr.backwards.sum())),
        "AutoAttack": (len(cr.robust) * figures["forwards"], len(cr.robust) * figures["backwards"]),
    }
    return passes, int(cr.robust.sum())


@pytest.mark.parametrize("name", ["wide-resnet", "convnext-t", "vit-s", "swin-t"])
def test_large_networks(report, request, peers, device, name):
    """The peers' passes are timed before and after ours, since a shared machine's speed drifts."""
    folder, n = map(request.config.getoption, ("--testbed", "--large-images"))
    load = partial(load_large, folder, name, n)
    model, images, _, _ = load()
    model.to(device)
    sizes = sorted({min(size, n) for size in BATCH_SIZES[device.type]})
    before = pass_times(model, images, sizes)
    ours = first_call(load, with_bare=False, device=device)
    after = pass_times(model, images, sizes)
    profile = robfast.profile(model, images, batch_sizes=[1, sizes[-1]], repeats=2)
    predicted = profile.predict(len(images))["race"]

    passes, cr_robust = peers
    figures = {"tuning": ours["tuning"], "robust": ours["robust"], "CR's robust": cr_robust}
    figures |= {"seconds": ours["seconds"], "predicted": predicted}
    for peer, counts in passes.items():
        charged = mean(times.charge(*counts) for times in (before, after))
        figures[f"{peer}/race"] = charged / ours["seconds"]
    figures["predicted/real"] = predicted / ours["seconds"]
    figures["drift of the bare loop"] = after.gradient / before.gradient
    report(name, **figures)
    print(name, figures)  # at once with -s: a network takes minutes

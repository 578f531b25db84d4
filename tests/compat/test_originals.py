"""Each drop-in beside its original. docs/drop-ins.md lists the differences that are meant."""

import inspect

import pyautoattack
import pytest
import torch
import torch.nn.functional as F
import torchattacks as theirs
from torch import nn

from robfast.attacks.access import PacedSquare
from robfast.compat import AutoAttack
from robfast.compat import torchattacks as ours
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear(24)
SOFT = 0.6 * F.one_hot(LABELS, 4) + 0.4 * F.one_hot((LABELS + 1) % 4, 4)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_arguments_and_defaults_are_the_same(name):
    mine, original = (inspect.signature(getattr(m, name)).parameters for m in (ours, theirs))
    assert [(n, p.default) for n, p in mine.items()] == [
        (n, p.default) for n, p in original.items()
    ]


@pytest.mark.parametrize("is_targeted", [False, True])
@pytest.mark.parametrize("labels", [(LABELS + 1) % 4, SOFT], ids=["classes", "soft"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FGSM", {"eps": 0.002}),
        ("BIM", {"alpha": 0.001, "steps": 3}),
        ("PGD", {"eps": 0.002, "alpha": 0.001, "steps": 2, "random_start": False}),
        ("PGDL2", {"eps": 0.008, "alpha": 0.003, "steps": 3, "random_start": False}),
    ],
)
def test_short_steps_reach_the_same_points(name, settings, labels, is_targeted):
    """The loss rises with each, so the highest point is the last."""
    found = []
    for library in (ours, theirs):
        attack = getattr(library, name)(MODEL, **settings)
        attack.set_normalization_used([0.5], [2.0])
        if is_targeted:
            attack.set_mode_targeted_by_label(quiet=True)
        found.append(attack((IMAGES - 0.5) / 2, labels))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


def test_maps_of_classes_are_attacked_as_in_the_original():
    torch.manual_seed(0)
    model, maps = nn.Conv2d(1, 3, 1), torch.randint(3, (24, 6, 6))
    found = (library.FGSM(model, 0.002)(IMAGES, maps) for library in (ours, theirs))
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("name", "order"), [("PGD", torch.inf), ("PGDL2", 2)])
def test_random_starts_are_as_far_from_the_image(name, order):
    torch.manual_seed(0)
    images, quartiles = torch.full((1000, 1, 6, 6), 0.5), []
    for library in (ours, theirs):
        found = getattr(library, name)(MODEL, 0.1, 1e-5, 1)(images, torch.zeros(1000).long())
        distances = (found - images).flatten(1).norm(order, 1)
        quartiles.append(distances.quantile(torch.tensor([0.25, 0.5, 0.75])))
    torch.testing.assert_close(*quartiles, atol=0.008, rtol=0)


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("APGD", {}),
        ("APGDT", {"n_classes": 4}),
        ("FAB", {"n_classes": 4}),
        ("FAB", {"n_classes": 4, "multi_targeted": True}),
        ("Square", {"n_queries": 300}),
    ],
)
def test_the_same_images_are_broken_and_the_rest_are_untouched(name, settings):
    found = [getattr(m, name)(MODEL, eps=0.03, **settings)(IMAGES, LABELS) for m in (ours, theirs)]
    mine, original = (MODEL(points).argmax(1) == LABELS for points in found)
    assert 0 < original.sum() < len(IMAGES)
    assert (mine & ~original).sum() <= 1
    # The original's windows miss the last row and column, which is a third of these images.
    assert name == "Square" or (original & ~mine).sum() <= 2
    assert torch.equal(found[0][mine], IMAGES[mine])


def stage(attack):
    """Its name, steps, runs and targets."""
    targets = attack.targets if attack.name.endswith("-t") else None
    if isinstance(attack, PacedSquare):
        return "square", attack.queries, 1, None
    return attack.name, attack.steps, getattr(attack, "runs", 1), targets


def their_stage(attack):
    if isinstance(attack, theirs.Square):
        assert attack.rescale_schedule
        return "square", attack.n_queries, attack.n_restarts, None
    if isinstance(attack, theirs.APGD):
        return f"apgd-{attack.loss}", attack.steps, attack.n_restarts, None
    name = "apgd-t" if attack.attack == "APGDT" else "fab-t" if attack.multi_targeted else "fab"
    return name, attack.steps, attack.n_restarts, None if name == "fab" else attack.n_target_classes


@pytest.mark.parametrize("version", ["standard", "plus", "rand"])
def test_torchattacks_cascade_has_the_same_stages(version):
    mine = ours.AutoAttack(MODEL, version=version, n_classes=4)._attacks()
    original = theirs.AutoAttack(MODEL, version=version, n_classes=4)._autoattack.attacks
    assert [*map(stage, mine)] == [*map(their_stage, original)]


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
@pytest.mark.parametrize("version", ["standard", "plus", "rand", "custom"])
def test_autoattack_has_the_same_settings(version, norm):
    mine = AutoAttack(MODEL, norm, version=version)
    original = pyautoattack.AutoAttack(MODEL, norm=norm, version=version)
    assert mine.attacks_to_run == (original.attacks_to_run or [])
    for part in ("apgd", "apgd_targeted", "fab", "square"):
        for name, value in vars(getattr(mine, part)).items():
            if name != "use_largereps" or norm != "L1" or version == "standard":
                assert value == getattr(getattr(original, part), name), (part, name)


@pytest.mark.parametrize(
    ("names", "runs"), [(["fab", "fab-t"], [5, 1]), (["fab-t", "fab"], [1, 1])]
)
def test_fab_has_five_runs_until_fab_t_has_run(names, runs):
    assert [stage(a)[2] for a in AutoAttack(MODEL, version="custom")._attacks(names)] == runs


@pytest.mark.usefixtures("untuned")
def test_autoattack_breaks_the_same_images():
    mine = AutoAttack(MODEL, eps=0.03, version="custom", attacks_to_run=["apgd-t"])
    original = pyautoattack.AutoAttack(
        MODEL, eps=0.03, version="custom", attacks=["apgd-t"], seed=0
    )
    for adversary in (mine, original):
        adversary.apgd_targeted.n_iter, adversary.apgd_targeted.n_target_classes = 10, 3
    predictions = mine.run_standard_evaluation(IMAGES, LABELS, return_labels=True)[1]
    expected = original.run_standard_evaluation(IMAGES, LABELS)[1]
    assert torch.equal(predictions == LABELS, expected == LABELS)

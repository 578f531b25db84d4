"""Whole attacks, step by step, against the plain loops in tests/reference."""

from functools import partial

import pytest

from robfast import ACG, APGD, CR, PGD
from robfast.attacks.apgd import checkpointed_steps
from robfast.kernels import Flag, available_backends
from tests import toys
from tests.reference import attacks as plain
from tests.reference.beta import RULES
from tests.replay import replay

EPS = 0.02


def acg(steps=40, loss="margin", beta="hs", **options):
    reference = partial(plain.acg, steps=steps, runs=2, name=loss, rule=beta, **options)
    return ACG(steps=steps, runs=2, loss=loss, beta=beta, **options), reference


def apgd(loss, steps=40):
    return APGD(steps=steps, loss=loss), partial(plain.apgd, steps=steps, name=loss)


def cr(form="released", relax=True, steps=150, period=30, rounds=3):
    attack = CR(steps=steps, period=period, rounds=rounds, form=form, relaxation=relax)
    return attack, partial(
        plain.cr, steps=steps, period=period, rounds=rounds, form=form, relax=relax
    )


PAIRS = {
    **{f"acg-{rule}": acg(beta=rule) for rule in RULES},
    "acg-100-steps": acg(steps=100),
    "acg-released": acg(released_sign=True, clamp=True),
    "acg-released-dy": acg(beta="dy", released_sign=True),
    "acg-clamp": acg(clamp=True),
    "acg-ce": acg(loss="ce"),
    "acg-dlr": acg(loss="dlr"),
    "apgd-ce": apgd("ce", 100),
    **{f"apgd-{loss}": apgd(loss) for loss in ("margin", "dlr", "dlr-t")},
    "cr": cr(),
    "cr-period-14": cr(steps=45, period=14),
    "cr-unrelaxed": cr(relax=False, steps=60),
    "cr-paper": cr("paper", steps=60),
    "cr-paper-unrelaxed": cr("paper", relax=False, steps=30),
    "pgd": (
        PGD(steps=9, runs=2),
        partial(plain.pgd, steps=9, runs=2, name="ce", relative_step=0.25),
    ),
}


def replay_all(pair, device, n=8, eps=EPS, scale=1.0, **options):
    model, images, labels = toys.wavy(device=device)
    model.second.data *= scale
    samples = zip(images[:n], labels[:n].tolist(), strict=True)
    return [replay(toys.RowByRow(model), x, y, eps, *pair, **options) for x, y in samples]


@pytest.mark.parametrize("name", PAIRS)
def test_every_step_matches(name, device):
    assert set(replay_all(PAIRS[name], device)) == {True, False}


@pytest.mark.parametrize("form", ["released", "paper"])
def test_later_rounds_of_cr_match(form, device):
    """Small logits keep some targets below CR's thresholds, and not others."""
    assert False in replay_all(cr(form, steps=40, period=12), device, scale=0.1)


@pytest.mark.parametrize("backend", ["eager", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("pair", [acg(12), apgd("ce", 12), cr(steps=12, period=6, rounds=1)])
def test_other_back_ends_match(pair, backend, device):
    if backend not in available_backends(device):
        pytest.skip("Triton is not installed")
    assert False in replay_all(pair, device, n=2, eps=0.005, backend=backend)


def flip_beta(commands):
    commands["beta_scale"] *= -1


def narrow_the_clip(commands):
    commands["radius"] *= 0.99


def skip_the_restore(commands):
    commands["flags"] &= ~int(Flag.RESTORE)


@pytest.mark.parametrize("fault", [flip_beta, narrow_the_clip, skip_the_restore])
def test_a_planted_fault_is_caught(fault, device):
    with pytest.raises(AssertionError, match=r"β differs|the points differ"):
        replay_all(PAIRS["acg-hs"], device, fault=fault)


def test_checkpoints_of_100_steps():
    marked = [i for i, step in enumerate(checkpointed_steps(100)) if step.checkpoint]
    assert marked == [22, 41, 57, 70, 80, 87, 93, 99]

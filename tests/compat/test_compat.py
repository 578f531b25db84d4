import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from benchmarks import linear
from robfast import InputError
from robfast.compat import AutoAttack, CRAttack, benchmark
from tests import toys

MODEL, IMAGES, LABELS, WORST = toys.linear(16)


def survivors(images):
    return MODEL(images).argmax(1) == LABELS


@pytest.mark.slow
def test_the_standard_version_runs_autoattacks_cascade_and_logs_as_it_does(tmp_path):
    labels = torch.cat([(LABELS[:1] + 1) % 4, LABELS[1:]])
    adversary = AutoAttack(MODEL, norm="Linf", eps=0.02, log_path=tmp_path / "log", device="cpu")
    found, chosen = adversary.run_standard_evaluation(IMAGES, labels, bs=8, return_labels=True)
    assert torch.equal(chosen, MODEL(found).argmax(1))
    assert torch.equal((chosen == labels)[1:], WORST[1:] > 0)
    log = (tmp_path / "log").read_text()
    assert "using standard version including apgd-ce, apgd-t, fab-t, square." in log
    assert "initial accuracy: 93.75%" in log
    share = f"{(chosen == labels).float().mean():.2%}"
    assert re.findall(r"robust accuracy(?: after SQUARE)?: (.*)", log) == [share, share]
    assert adversary.clean_accuracy(IMAGES, labels) == 15 / 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "version"), [("L2", "standard"), ("L1", "standard"), ("L2", "plus")]
)
def test_each_norm_and_version_runs_its_own_cascade(norm, version, capsys):
    eps, adversary = toys.RADII[norm], AutoAttack(MODEL, norm, toys.RADII[norm], version=version)
    found = adversary.run_standard_evaluation(IMAGES, LABELS)
    assert torch.equal(survivors(found), linear.exactly_robust(MODEL, IMAGES, LABELS, eps, norm))
    log = capsys.readouterr().out
    assert f"using {version} version" in log
    assert f"APGD(steps=100, runs={1 if (norm, version) == ('L2', 'standard') else 5}," in log
    assert ("UntargetedFAB(steps=100, runs=5)" in log) == (version == "plus")
    assert 0.9 * eps < float(re.search(f"max {norm} perturbation: (.*?),", log)[1]) <= eps


@pytest.mark.usefixtures("untuned")
def test_changed_settings_are_honoured_and_not_called_standard(capsys):
    adversary = AutoAttack(MODEL, eps=0.02, seed=3)
    adversary.attacks_to_run = ["apgd-ce"]
    adversary.apgd.n_restarts, adversary.apgd.n_iter = 2, 3
    found = adversary.run_standard_evaluation(IMAGES, LABELS)
    expected = robfast.evaluate(MODEL, IMAGES, LABELS, 0.02, robfast.APGD(steps=3, runs=2), 3)
    assert torch.equal(found, expected.adversarial)
    assert "using custom version including apgd-ce." in capsys.readouterr().out
    adversary.attacks_to_run, adversary.square.n_queries = ["apgd-dlr", "square"], 50
    each = adversary.run_standard_evaluation_individual(IMAGES, LABELS)
    assert list(each) == adversary.attacks_to_run
    expected = robfast.evaluate(MODEL, IMAGES, LABELS, 0.02, robfast.Square(queries=50), 3)
    assert torch.equal(each["square"], expected.adversarial)


def test_the_race_says_so_and_resumes(tmp_path, capsys):
    adversary = AutoAttack(MODEL, eps=0.02, version="race")
    first, again = (
        adversary.run_standard_evaluation(IMAGES, LABELS, state_path=tmp_path / "s") for _ in "12"
    )
    assert torch.equal(survivors(first), WORST > 0)
    assert torch.equal(first, again)
    assert len(list(tmp_path.glob("s/records*"))) == 1
    assert "race attack, not AutoAttack" in capsys.readouterr().out


def run_with(version, change):
    adversary = AutoAttack(MODEL, version=version)
    change(adversary)
    adversary.run_standard_evaluation(IMAGES, LABELS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AutoAttack(MODEL, norm="L0"), "Linf, L2 or L1"),
        (lambda: AutoAttack(MODEL, version="best"), "unknown version 'best'"),
        (lambda: AutoAttack(MODEL, is_tf_model=True), "PyTorch models only"),
        (lambda: AutoAttack(MODEL, attacks_to_run=["square"]), "version='custom'"),
        (lambda: setattr(AutoAttack(MODEL).apgd, "rho", 0.5), "has no rho"),
        (lambda: run_with("custom", lambda a: a.attacks_to_run.append("cw")), "attack 'cw'"),
        (
            lambda: run_with("standard", lambda a: setattr(a.apgd, "use_largereps", True)),
            "L1 alone",
        ),
        (lambda: run_with("standard", lambda a: setattr(a.fab, "n_restarts", 0)), "fab.n_restarts"),
        (lambda: run_with("race", lambda a: setattr(a.apgd, "n_iter", 9)), "race has no APGD"),
        (lambda: setattr(CRAttack(MODEL), "alpha", 0.1), "has no alpha"),
        (lambda: CRAttack(MODEL).set_training_mode(True), "has no set_training_mode"),
        (lambda: benchmark(MODEL, threat_model="corruptions"), "with corruptions_data_dir"),
        (lambda: benchmark(MODEL), "needs `eps`"),
        (lambda: benchmark(MODEL, eps=0.1, to_disk=True, model_name="m", attack="race"), "to_disk"),
        (lambda: benchmark(MODEL, eps=0.1, dataset="imagenet"), "needs `preprocessing`"),
    ],
)
def test_what_is_not_honoured_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("random_start", [True, False])
def test_crattack(tmp_path, random_start):
    settings = {"max_iter": 12, "decay_steps": 6, "target_numbers": 2, "restart": 1, "seed": 4}
    attacker = CRAttack(MODEL, 0.02, random_start=random_start, log_path=tmp_path / "l", **settings)
    attack = robfast.CR(steps=12, period=6, targets=2, rounds=1, random_start=random_start)
    expected = robfast.evaluate(MODEL, IMAGES, LABELS, 0.02, attack, 4)
    assert torch.equal(attacker.run_standard_evaluation(IMAGES, LABELS), expected.adversarial)
    assert f"Robust accuracy: {100 * expected.robust_accuracy}%" in (tmp_path / "l").read_text()
    assert torch.equal(attacker(IMAGES, LABELS)[2], expected.backwards.float())


@pytest.mark.slow
def test_benchmark(tmp_path, cifar, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    images = torch.randint(256, (6, 3, 32, 32)).byte()
    labels = model(images / 255).argmax(1)
    cifar(tmp_path / "data", images, labels.tolist())
    expected = robfast.evaluate(model, images[:5], labels[:5], 0.002)
    assert 0 < expected.robust_accuracy < 1
    assert benchmark(model, 5, eps=0.002, attack="race") == (1, expected.robust_accuracy)
    assert "not AutoAttack" in capsys.readouterr().out
    black = benchmark(model, eps=0, preprocessing=lambda _: torch.zeros(3, 32, 32), attack="race")
    assert black[0] == int((labels == model[1].bias.argmax()).sum()) / 6
    assert benchmark(model, eps=0.1, to_disk=True, model_name="mine") == (1, 0)
    stored = json.loads(Path("model_info/cifar10/Linf/mine.json").read_text())
    assert (stored["clean_acc"], stored["autoattack_acc"]) == ("100.0", "0.0")
    assert benchmark(model, eps=0.001, threat_model="L2", to_disk=True, model_name="mine")[1] > 0
    assert Path("model_info/cifar10/L2/mine.json").exists()

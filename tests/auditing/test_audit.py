"""`audit`, on a linear model whose exact answer the race finds."""

import copy
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError
from robfast.attacks import BY_NAME
from tests import toys
from tests.contract.jobs import Noise

pytestmark = pytest.mark.usefixtures("short_audit")
WEAK = robfast.PGD(steps=1, relative_step=0.01, random_start=False)
EPS = 0.02
JOB = "--architecture mine.py:build --data test.npz"


@pytest.fixture
def case():
    model, images, labels, _ = toys.linear()
    return model, images, labels


@pytest.fixture
def weak_fgsm(monkeypatch):
    """FGSM itself is all but exact on a linear model."""
    monkeypatch.setitem(BY_NAME, "fgsm", [WEAK])


def test_a_tight_result_passes_and_says_how_little_a_small_sample_shows(case):
    result = robfast.evaluate(*case, EPS)
    report = robfast.audit(result, case[0])
    assert report.passed
    assert {row.verdict for row in report.rows.values()} == {"passed"}
    assert report.bound.sampled == 5 < report.bound.survivors == result.robust.sum()
    assert 0 < report.bound.lowest < result.robust_accuracy
    assert "says little" in str(report)
    assert "would report at least" in result.methods()
    assert report.add_examples() is result
    assert pickle.loads(pickle.dumps(result)).methods() == result.methods()


def test_a_width_of_zero_gives_the_exact_figure_and_all_its_examples(case):
    model, _, labels = case
    weak = robfast.evaluate(*case, EPS, WEAK)
    exact = robfast.evaluate(*case, EPS)
    report = robfast.audit(weak, model, width=0)
    assert not report.passed
    assert report.bound.lowest == exact.robust_accuracy < weak.robust_accuracy
    assert "still count as robust" in weak.methods()
    added = report.add_examples()
    assert torch.equal(added.robust, exact.robust)
    assert (model(added.adversarial).argmax(1) != labels)[report.found].all()
    assert "would report at least" in added.warnings[-1]


def test_the_width_or_the_budget_sets_the_sample(case):
    result = robfast.evaluate(*case, EPS)
    bound = robfast.audit(result, case[0], width=10).bound
    assert result.robust_accuracy - bound.lowest <= 0.1
    assert bound.sampled < bound.survivors
    assert robfast.audit(result, case[0], budget=0.5).bound.sampled == (bound.survivors + 1) // 2
    for size in ({"width": -1}, {"budget": 5}, {"budget": "all"}, {"width": 1, "budget": 1}):
        with pytest.raises(InputError, match="an audit's"):
            robfast.audit(result, case[0], **size)


def test_another_model_is_refused_without_a_folder_too(case):
    other = copy.deepcopy(case[0])
    next(other.parameters()).data.mul_(1.05)
    with pytest.raises(InputError, match="another model"):
        robfast.audit(robfast.evaluate(*case, EPS), other)


def test_a_curve_is_refused(case):
    model, images, labels = case
    with pytest.raises(InputError, match="not a Curve"):
        robfast.audit(robfast.curve(model, images[:2], labels[:2], effort="fast"), model)


@pytest.mark.slow
def test_a_defence_that_fools_autoattack_fails_on_the_adaptive_row(case):
    network, images, labels = case

    def model(x):
        return nn.functional.one_hot(network(x).argmax(1), 4) + 0 * network(x)

    report = robfast.audit(robfast.evaluate(model, images, labels, EPS, "pgd"), model)
    assert report.rows["adaptive attack"].verdict == "failed"
    assert report.rows["adaptive attack"].broken > report.rows["one step"].broken


def test_each_sample_keeps_its_own_target(case):
    model, _, labels = case
    targets = (labels + 1) % 4
    report = robfast.audit(robfast.evaluate(*case, 0.05, WEAK, target=targets), model)
    assert report.bound is None
    assert "another goal" in report.rows["AutoAttack"].figure
    assert report.found
    assert (model(report.add_examples().adversarial).argmax(1) == targets)[report.found].all()


def test_two_classes_get_autoattack_without_dlr(case):
    network, images, _ = case

    def model(x):
        return network(x)[:, :2]

    report = robfast.audit(robfast.evaluate(model, images, model(images).argmax(1), EPS), model)
    assert report.passed
    assert "margin" in report.bound.attack


def test_a_result_without_survivors_passes(case):
    report = robfast.audit(robfast.evaluate(*case, 0.9), case[0])
    assert (report.passed, report.bound.lowest) == (True, 0)


@pytest.mark.parametrize("images", ["", "--no-images"])
def test_the_command_adds_examples_once_and_resumes(run, weak_fgsm, images):
    model = "mine.py:build --weights w.pt"
    assert (
        run(f"evaluate {model} --data test.npz --eps 0.05 --attack fgsm --out r {images}")[0] == 0
    )
    before = robfast.load("r").robust.sum()
    status, out, _ = run(f"audit r {model}")
    assert (status, "--add" in out, robfast.load("r").robust.sum()) == (1, True, before)
    logs = sorted(Path("r/audit").rglob("records-*"))

    first = json.loads(run(f"audit r {model} --add --json")[1])
    assert robfast.load("r").robust.sum() == before - len(first["found"]) < before
    assert json.loads(run(f"audit r {model} --add --json")[1]) == first
    assert sorted(Path("r/audit").rglob("records-*")) == logs
    if not images:
        assert run(f"verify r {model}")[0] == 0


@pytest.mark.slow
def test_a_paper_has_the_audit_as_a_table_and_in_its_methods(run):
    Path("a_&b.pt").write_bytes(Path("w.pt").read_bytes())
    line = f"paper 'a_&b.pt' {JOB} --threats {EPS},L0:1 --seeds 2 --effort fast --no-curves -n 8"
    status, out, _ = run(f"{line} --audit-width 0")
    lp, sparse = json.loads(Path("paper/table.json").read_text())["cells"]
    assert (status, lp["audit"], sparse["audit"]) == (0, "passed", "incomplete")
    assert (lp["audit_bound"], sparse["audit_bound"]) == (
        pytest.approx(lp["robust"], abs=0.1),
        None,
    )
    assert re.search(rf"passed +{lp['audit_bound']}", out)
    assert r"a\_\&b & " in Path("paper/audit.tex").read_text()
    assert r"\input{audit}" in Path("paper/paper.tex").read_text()
    assert "at most 0.0 points" in Path("paper/methods.md").read_text()


@pytest.mark.slow
def test_a_leaderboard_shows_an_audit_with_its_bound(run, weak_fgsm):
    line = f"leaderboard w.pt {JOB} --eps 0.05 --attack fgsm"
    assert "need --audit" in run(f"{line} --audit-budget 1")[2]
    assert "audit" not in run(line)[1]
    (before,) = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert re.search(r"failed\s+\(bound", run(f"{line} --audit --audit-budget 1")[1])
    (after,) = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert after["audit_bound"] == pytest.approx(after["robust"], abs=0.1)
    assert after["robust"] < before["robust"]


def test_a_data_set_with_its_channels_last_and_a_mask(case):
    network, images, labels = case
    last = images.movedim(1, -1).contiguous()
    radii = torch.full((6, 6, 1), 0.05).index_fill(0, torch.tensor([0]), 0)
    data = torch.utils.data.TensorDataset(last, labels)
    result = robfast.evaluate(network, data, eps=radii, attack=WEAK, layout="nhwc")
    report = robfast.audit(result, network)
    assert report.found
    assert report.rows["unbounded radius"].verdict == "does not apply"
    assert ((report.add_examples().adversarial - last).abs() <= radii + 1e-7).all()


@pytest.mark.slow
def test_a_random_models_weak_result_fails_and_falls(case):
    network, images, labels = case
    model = nn.Sequential(network, Noise())
    weak = robfast.evaluate(model, images[:16], labels[:16], 0.05, WEAK)
    report = robfast.audit(weak, model, budget=0.5)
    assert report.rows["adaptive attack"].verdict == "failed"
    assert "the sample and the draws" in str(report)
    assert report.bound.lowest <= report.add_examples().robust_accuracy < weak.robust_accuracy

"""Runs each page's `python` and `sh` blocks in order, and checks what the page says of them."""

import re
from pathlib import Path

import pytest

import robfast
from robfast.kernels import Plane

ROOT = Path(__file__).parents[1]


def some_samples_fall(names):
    assert 0 < names["result"].robust_accuracy < names["result"].clean_accuracy


def each_attack_is_counted(names):
    result = names["result"]
    assert list(result.broken_by) == ["fgsm", "pgd", "race"]
    assert sum(result.broken_by.values()) == result.clean.sum() - result.robust.sum() > 0


def folders_and_exports_are_written(names):
    assert names["result"].adversarial.shape == names["images"].shape
    assert not (robfast.load("runs/standard").robust & ~robfast.load("runs/fast").robust).any()
    for name in ("adversarial.pt", "samples.csv", "png/index.csv", "../radii/curve.png"):
        assert Path("runs/standard", name).exists()


def the_run_repeats(names):
    assert names["again"].adversarial.equal(names["result"].adversarial)
    assert names["profile"].predict(10).keys() == {"race", "cr", "autoattack"}


def the_margin_falls_and_pictures_are_written(names):
    assert names["first"]["margin"].min() < names["first"]["margin"][0]
    assert all(Path(name).exists() for name in ("result.png", "studies/targets.png"))


def the_point_takes_one_step(names):
    change = names["state"][Plane.POINT] - names["state"][Plane.CLEAN]
    assert change.abs().max().item() == pytest.approx(2 / 255, rel=1e-3)


def the_linear_model_gets_its_exact_answer(names):
    reach = 0.05 * names["model"][1].weight.view(2, 3, 16).norm(dim=2).sum(1)
    assert names["result"].robust_accuracy == float(reach.max() <= 0.1)


def page(name, check, is_slow=False):
    return pytest.param(name, check, id=name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        page("docs/index.md", some_samples_fall),
        page("docs/attacks.md", each_attack_is_counted),
        page("docs/results.md", folders_and_exports_are_written, is_slow=True),
        page("docs/tuning.md", the_run_repeats, is_slow=True),
        page("docs/studies.md", the_margin_falls_and_pictures_are_written, is_slow=True),
        page("docs/kernels.md", the_point_takes_one_step),
        page("CONTRIBUTING.md", the_linear_model_gets_its_exact_answer),
    ],
)
def test_a_pages_examples_run_as_written(name, check, run):
    names = {"__name__": "__main__"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / name).read_text(), re.S):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for command in re.findall(r"^robfast (.*)", code, re.M):
                status, _, errors = run(command)
                assert status == 0, errors
    check(names)


def test_the_reference_has_every_exported_name():
    text = (ROOT / "docs/reference.md").read_text()
    exported = [*robfast.__all__, *(f"tasks.{name}" for name in robfast.tasks.__all__)]
    assert [name for name in exported if not re.search(rf"robfast\.{name}\b", text)] == []

import json
import subprocess
import sys

import pytest

import robfast
from robfast import bundled
from robfast.kernels import dispatch
from tests import toys


@pytest.mark.parametrize(
    "model", ["mine.py:build --weights w.safetensors", "mine:build --weights w.pt"]
)
def test_a_users_model_gives_only_json(run, model):
    status, out, _ = run(
        f"evaluate {model} --data test.npz --eps 2/100 --attack pgd,apgd-t -n 50 --json"
    )
    figures = json.loads(out)
    assert (status, figures["n"], figures["clean_accuracy"]) == (0, 50, 1)
    assert figures["robust_accuracy"] == int((toys.linear()[3][:50] > 0).sum()) / 50


@pytest.mark.slow
def test_python_m_evaluates_the_bundled_model():
    command = [sys.executable, "-m", "robfast", "evaluate", "-n", "20", "--attack", "pgd"]
    out = subprocess.check_output(command, text=True)
    images, labels = bundled.data()
    correct = int((bundled.model()(images[:20]).argmax(1) == labels[:20]).sum())
    assert f"({correct} of 20)" in out
    assert "robust accuracy" in out


def test_the_bundle_is_small_and_accurate():
    images, labels = bundled.data()
    assert (bundled.FOLDER / "weights.safetensors").stat().st_size < 1e6
    assert len(images) == 1000
    assert (bundled.model()(images).argmax(1) == labels).float().mean() > 0.8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--eps 8", "did you mean 8/255?"),
        ("--norm L3", "use Linf, L2, L1, L0 or patch"),
        ("mine.py:build", "--data"),
        ("mine.py --data test.npz", "use file.py:callable"),
        ("lost.py:build --data test.npz", "no file /"),
        ("lost:build --data test.npz", "No module named 'lost'"),
        ("mine.py:make --data test.npz", "no callable named make"),
        ("--data other.npz", "named images and labels, but holds x"),
        ("--data mine.py", "not a whole .npz"),
        ("--weights w.pt", "does not fit the model"),
        ("--weights mine.py", "not a whole file of plain weights"),
    ],
)
def test_an_error_is_one_line(run, line, message):
    status, out, err = run(f"evaluate {line}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_selftest_passes_and_can_fail(run, monkeypatch):
    monkeypatch.setattr("robfast.cli.diagnostics.SHAPES", [(4, 100)])
    status, out, _ = run("selftest")
    assert (status, "WRONG" in out, "cpp" in out) == (0, False, True)
    eager = dispatch.load("eager")
    monkeypatch.setattr(dispatch, "load", lambda _: lambda *a: eager(*a[:3], seed=1))
    status, out, _ = run("selftest")
    assert (status, "WRONG" in out) == (1, True)


def test_profile_gives_json_and_a_plot(run, tmp_path):
    status, out, _ = run(
        "profile mine.py:build --shape 1,6,6 --batch-sizes 2,4 --tune off --json --plot p.svg"
    )
    assert (status, [cost["batch_size"] for cost in json.loads(out)["costs"]]) == (0, [2, 4])
    assert "batch size" in (tmp_path / "p.svg").read_text()
    status, _, err = run("profile mine.py:build")
    assert (status, "failed on images of shape" in err) == (1, True)


def test_a_table_is_not_wrapped_in_a_pipe(run, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    folder = "a-long-name-" * 12
    job = f"evaluate mine.py:build --weights w.pt --data test.npz --eps 0.2 --out {folder}"
    lines = run(job)[1].splitlines()
    assert lines[-1].split() == ["results", folder]
    assert lines[1].endswith("ε = 0.2")


def test_a_finished_job_does_not_repeat_its_notes(tmp_path, capsys):
    model, images, labels, _ = toys.linear(8)
    for is_first in (True, False):
        robfast.evaluate(lambda x: model(x).data, images, labels, 0.05, out=tmp_path)
        assert ("note: bridged" in capsys.readouterr().err) == is_first

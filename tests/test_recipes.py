"""A threat and a task that are built in as CONTRIBUTING.md says get every command and report."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import robfast
from robfast.core import norms, tasks
from tests import toys

PAGE = Path(__file__).parents[1] / "CONTRIBUTING.md"
MODEL = "mine.py:build --weights w.pt --tune off -n 6"


def example(name):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    (code,) = (block for block in blocks if f"class {name}(" in block)
    names = {"__name__": "__main__"}
    exec(code.partition("torch.manual_seed")[0], names)
    return names[name]


@pytest.fixture
def counting(monkeypatch, run):
    monkeypatch.setitem(tasks.TASKS, "counting", example("Counting"))
    model, images, *_ = toys.linear()
    np.savez("counts.npz", images=images, labels=model(images).sum(1).detach())


def test_a_new_task_is_evaluated_stored_printed_and_described(run, counting):
    line = f"evaluate {MODEL} --data counts.npz --task counting --eps 0.01 --out r"
    status, out, _ = run(line)
    result = robfast.load("r")
    clean, attacked = result.metrics["miscount"]
    model, images, *_ = toys.linear()
    slopes, pixels = model[1].weight.detach().sum(0), images[:6].flatten(1)
    moves = [(pixels + sign * 0.01 * slopes.sign()).clamp(0, 1) - pixels for sign in (1, -1)]
    exact = (moves[0] @ slopes).maximum(-moves[1] @ slopes).mean()
    assert status == 0
    assert clean == pytest.approx(0, abs=1e-5)
    assert attacked == pytest.approx(float(exact), rel=1e-3)
    assert re.search(f"mean miscount .* clean, {attacked:.4g} attacked", out)
    assert "the mean miscount under attack" in result.methods()
    assert "away from its count" in result.methods()
    assert "mean miscount" in run("verify r --trust")[1]
    assert run("export r")[0] == 0
    assert "robust accuracy" in run(f"{line}2 --threshold 0.5")[1]


@pytest.mark.slow
def test_a_new_task_is_ranked_as_it_says(run, counting):
    Path("two.py").write_text(
        "import torch\n"
        "steep = lambda: lambda x: 2 * x.flatten(1)\n"
        "flat = lambda: lambda x: x.flatten(1)\n"
    )
    np.savez("alone.npz", images=toys.linear()[1])
    options = "--data alone.npz -n 6 --task counting --eps 0.01 --attack fgsm"
    status, out, _ = run(f"leaderboard two.py:steep two.py:flat {options}")
    rows = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert (status, "counting: mean miscount" in out) == (0, True)
    assert [row["name"] for row in rows] == ["two.py:flat", "two.py:steep"]
    assert rows[1]["robust"] == pytest.approx(2 * rows[0]["robust"], rel=1e-3)
    assert "away from its count" in Path("leaderboard/methods.md").read_text()


def test_a_new_threat_is_named_stored_and_verified(run, monkeypatch):
    monkeypatch.setitem(norms.THREATS, "ChannelL2", example("ChannelL2"))
    status, out, _ = run(f"evaluate {MODEL} --data test.npz --norm channel-l2 --eps 0.3 --out r")
    assert (status, "ChannelL2 ε = 0.3" in out) == (0, True)
    assert run("verify r --trust")[0] == 0
    assert "under ChannelL2 ε = 0.3" in robfast.load("r").methods()

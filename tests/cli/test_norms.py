"""L2, L1 and curves on the command line."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import robfast
from benchmarks import linear
from tests import toys
from tests.store.forgery import forge

MINE = "mine.py:build --weights w.pt --data test.npz"


def exact(norm):
    return linear.smallest_distances(*toys.linear()[:3], norm)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize("norm", ["L2", "L1"])
def test_a_result_in_a_norm_is_verified_exported_and_reported(run, norm):
    eps = toys.RADII[norm]
    share = float((exact(norm) > eps).double().mean())
    _, out, _ = run(f"evaluate {MINE} --norm {norm.lower()} --eps {eps} --out r --json")
    assert json.loads(out)["robust_accuracy"] == share
    assert f"at {norm} ε = {eps}" in run("verify r --trust")[1]
    assert run("export r --tensor a.pt --png --trust")[0] == 0
    pictures = table("r/png/index.csv")
    assert all(row["in_ball"] == "1" for row in pictures)
    assert sum(row["fools"] == "1" for row in pictures) > len(pictures) / 2
    assert run(f"verify a.pt {MINE} --norm {norm} --eps {eps}")[0] == 0
    assert run(f"verify a.pt {MINE} --norm {norm} --eps {0.9 * eps}")[0] == 1
    assert f"{norm} ε = {eps}" in run("report r")[1]
    assert json.loads(Path("r/report.json").read_text())["models"][0]["norm"] == norm
    assert "which do not count for Linf" in run(f"evaluate {MINE} --eps 0.9 --from r")[2]


def test_several_radii_in_l1(run):
    figures = json.loads(run(f"evaluate {MINE} --norm L1 --eps 0.5,2 --json")[1])["curve"]
    shares = [float((exact("L1") > eps).double().mean()) for eps in (0.5, 2)]
    assert [part["robust_accuracy"] for part in figures] == shares


@pytest.mark.slow
def test_a_list_has_a_table_for_each_threat(run):
    Path("list.toml").write_text(
        'model = "mine.py:build"\nweights = "w.pt"\ndata = "test.npz"\neps = 0.25\n'
        '[[models]]\nnorm = "l2"\n[[models]]\nnorm = "L1"\n[[models]]\n'
    )
    status, out, _ = run("leaderboard list.toml")
    assert status == 0
    assert all(f"{norm} ε = 0.25" in out for norm in ("L∞", "L2", "L1"))


def test_a_curve_is_stored_verified_and_exported(run):
    status, out, _ = run(f"curve {MINE} --norm L2 --eps 0.1,0.25 --out c")
    assert status == 0
    assert f"({int((exact('L2') > 0.25).sum())} of 60)" in out
    assert Path("c/curve.png").exists()
    assert "60 at their L2 distances" in run("verify c --trust")[1]
    run("export c")
    distances = [float(row["smallest_distance"]) for row in table("c/samples.csv")]
    assert distances == robfast.load("c").distances.tolist()
    for command in ("report c", "compare c c"):
        assert "holds a curve" in run(command)[2]


def test_verify_refuses_a_distance_that_the_example_does_not_have(run):
    run(f"curve {MINE} -n 3 --out c")
    distance = repr(robfast.load("c").distances[0].item())
    forge(Path("c"), distance, repr(0.9 * float(distance)))
    status, out, _ = run("verify c --trust")
    assert status == 1
    assert "outside the ball" in out


@pytest.mark.slow
def test_workers_share_a_curve(run):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "robfast", "curve", *MINE.split(), "--device", "cpu", "--out", "c"]
    command += ["--batch-size", "8"]  # or else the first worker to start may claim every sample
    subprocess.run([*launch, *command], check=True, timeout=240)
    assert len([*Path("c").glob("records-*")]) == 2
    # The absolute part is the lead that lets an example survive TF32.
    torch.testing.assert_close(robfast.load("c").distances, exact("Linf"), rtol=0.02, atol=5e-4)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"evaluate {MINE} --norm L2", "give eps"),
        (f"evaluate {MINE} --norm L1 --eps 1 --attack cr", "no L1 form"),
        (f"curve {MINE} --max-eps 0.1 --eps 0.2", "beyond --max-eps"),
        ("models --norm L1", "no such model"),
    ],
)
def test_a_threat_that_cannot_be_run_is_refused_before_the_model_loads(run, line, words):
    status, _, err = run(line)
    assert status == 1
    assert words in err
    assert "building" not in err


def test_the_l2_zoo_is_listed_on_request(run):
    listed = json.loads(run("models --norm L2 --json")[1])["models"]
    assert [(m["norm"], m["eps"]) for m in listed] == [("L2", "0.5")] * 21
    assert {m["norm"] for m in json.loads(run("models --json")[1])["models"]} == {"Linf"}

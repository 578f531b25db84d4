"""verify, export, compare, and several radii."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import robfast
from robfast.core.text import spreadsheet_text
from robfast.results.statistics import mcnemar
from tests import toys

MODEL = "mine.py:build --weights w.pt"
JOB = f"evaluate {MODEL} --data test.npz"


def replace_image(change):
    commits = map(json.loads, next(Path("out").glob("records-*")).read_text().splitlines())
    (index,) = (row["id"] for c in commits for row in c["records"] if row.get("example") == 0)
    pixels = np.memmap(next(Path("out").glob("examples-*")), "<f4", shape=36)
    pixels[:] = change(torch.tensor(pixels), toys.linear()[1][index].flatten()).numpy()
    pixels.flush()
    return index


def test_verify_passes_but_imports_no_model_unasked(run):
    run(f"{JOB} --eps 0.02 --out out")
    status, _, err = run("verify out")
    assert (status, "--trust" in err, "building" in err) == (1, True, False)
    for line in ("verify out --trust --json", f"verify out {MODEL} --data test.npz --json"):
        status, out, _ = run(line)
        assert (status, json.loads(out)["broken"]) == (0, (toys.linear()[3] < 0).sum())


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda x, clean: x.nextafter(x + (x - clean)).clamp(0, 1), "outside the ball"),
        (lambda x, clean: clean, "does not fool"),
        (lambda x, clean: x * torch.nan, "not within"),
    ],
)
def test_verify_fails_on_one_bad_image(run, change, why):
    run(f"{JOB} --eps 0.02 --out out")
    index = replace_image(change)
    status, out, _ = run("verify out --trust --json")
    ((failed, reason),) = json.loads(out)["failures"].items()
    assert (status, int(failed), why in reason) == (1, index, True)


def test_verify_fails_on_other_weights_or_data(run):
    run(f"{JOB} --eps 0.02 --out out")
    torch.save({name: 1.001 * w for name, w in torch.load("w.pt").items()}, "other.pt")
    status, _, err = run("verify out mine.py:build --weights other.pt")
    assert (status, "not the weights" in err) == (1, True)
    torch.save((toys.linear()[1].flip(0), toys.linear()[2]), "flipped.pt")
    status, _, err = run("verify out --trust --data flipped.pt")
    assert (status, "not the images" in err) == (1, True)


def test_export_and_verify_as_another_tools_file(run):
    run(f"{JOB} --eps 0.02 --out out")
    assert run("export out")[0] == 0
    result, tensor = robfast.load("out"), torch.load("out/adversarial.pt")
    assert torch.equal(tensor, result.adversarial)
    rows = list(csv.DictReader(Path("out/samples.csv").read_text().splitlines()))
    assert [row["verdict"] == "robust" for row in rows] == result.robust.tolist()

    check = f"verify theirs.pt {MODEL} --data test.npz --eps 0.02 --json"
    clean = toys.linear()[1]
    torch.save({"adv_complete": (clean + 0.02 * (tensor - clean).sign()).clamp(0, 1)}, "theirs.pt")
    assert run(check)[0] == 1  # rounded outward
    status, out, _ = run(f"{check} --tolerance 1e-7")
    assert (status, json.loads(out)["robust_accuracy"]) == (0, result.robust_accuracy)


def test_text_stays_text_in_a_spreadsheet():
    assert list(map(spreadsheet_text, ["=1+1", "race", -0.5])) == ["'=1+1", "race", -0.5]


def test_a_curve_carries_successes_and_its_folders_compare(run):
    status, out, _ = run(f"{JOB} --eps 0.03,0.01,0.02 --out out --json")
    robust = [int((toys.linear(eps=eps)[3] > 0).sum()) for eps in (0.01, 0.02, 0.03)]
    assert [point["robust_accuracy"] for point in json.loads(out)["curve"]] == [
        r / 60 for r in robust
    ]
    assert Path("out/curve.png").stat().st_size > 0
    small, large = robfast.load("out/eps-0.01"), robfast.load("out/eps-0.03")
    assert torch.equal(small.adversarial[~small.robust], large.adversarial[~small.robust])
    assert (status, run("verify out/eps-0.03 --trust")[0]) == (0, 0)
    counts = json.loads(run("compare out/eps-0.01 out/eps-0.03 --json")[1])
    assert (counts["both"], counts["only_a"], counts["only_b"]) == (
        robust[2],
        robust[0] - robust[2],
        0,
    )
    assert counts["p"] == pytest.approx(2 * 0.5 ** counts["only_a"])
    assert f"({robust[1]} of 60)" in run(f"{JOB} --eps 0.01,0.02")[1]


def test_a_decimal_comma_is_not_two_radii(run):
    assert "write 0.03" in run(f"{JOB} --eps 0,03")[2]


def test_mcnemar():
    assert mcnemar(0, 0) == mcnemar(4, 4) == 1
    assert mcnemar(2, 8) == pytest.approx(2 * (1 + 10 + 45) / 1024)

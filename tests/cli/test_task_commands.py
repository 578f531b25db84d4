"""Every command on a task's data and results."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robfast
from robfast.core.sketches import unpacked

MODELS = """
import torch
from torch import nn

def maps():
    layer = nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = torch.eye(3).view(3, 3, 1, 1)
    return layer
"""
SEGMENT = "nets.py:maps --task segmentation --data street --tune off"
LINEAR = "mine.py:build --weights w.pt --data alone.npz --tune off --attack fgsm -n 6"


@pytest.fixture
def street(run):
    """Each pixel's class is its brightest channel. Returns the label maps."""
    pytest.importorskip("torchvision")
    Path("nets.py").write_text(MODELS)
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 12, 3), dtype=np.uint8)
    for name, values in (("images", pixels), ("masks", pixels.argmax(3).astype(np.uint8))):
        Path("street", name).mkdir(parents=True)
        for number, one in enumerate(values):
            Image.fromarray(one).save(f"street/{name}/{number}.png")
    with np.load("test.npz") as arrays:
        np.savez("alone.npz", images=arrays["images"])
    return pixels.argmax(3)


def test_a_segmentation_is_stored_resumed_verified_and_exported(run, street):
    line = f"evaluate {SEGMENT} --eps 20/255 --attack fgsm --out r"
    status, out, _ = run(line)
    metrics = json.loads(run(f"{line} --json")[1])["metrics"]
    assert status == 0
    assert f"100.00% clean, {metrics['miou']['attacked']:.2%} attacked" in out
    assert "robust" not in out + run("verify r --trust")[1]
    assert json.loads(run("verify r --trust --json")[1])["metrics"] == metrics
    assert run("export r")[0] == 0
    chosen = torch.load("r/adversarial.pt").argmax(1).numpy()
    rows = list(csv.DictReader(Path("r/samples.csv").read_text().splitlines()))
    shares = [float(row["attacked_pixel_accuracy"]) for row in rows]
    assert shares == (chosen == street).mean((1, 2)).tolist()
    assert "verdict" not in rows[0]
    result = robfast.load("r")
    assert np.array_equal(unpacked(result._records[2].measured[1]["sketch"]), chosen[2])
    assert "mIoU" in result.methods()
    assert not any(word in result.methods() for word in ("Wilson", "audit", "obust accuracy"))
    assert "--threshold" in run("compare r r")[2]
    assert "for classifiers" in run("export r --png --trust")[2]


@pytest.mark.slow
def test_tables_show_the_headline_metric(run, street):
    status, out, _ = run(f"paper {SEGMENT} --threats 8/255,30/255 --seeds 2")
    small, large = json.loads(Path("paper/table.json").read_text())["cells"]
    assert (status, small["metric"], small["clean"]) == (0, "miou", 100)
    assert 100 > small["robust"] > large["robust"]
    assert "Wilson" not in out + Path("paper/methods.md").read_text()
    assert "another task" in run(f"paper {SEGMENT.replace('segmentation', 'embedding')}")[2]
    assert run(f"leaderboard {SEGMENT} --eps 8/255")[0] == 0
    (row,) = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert row["robust"] == pytest.approx(small["robust"], abs=1)
    assert "mIoU at 30/255" in run(f"evaluate {SEGMENT} --eps 8/255,30/255 --plot p.png")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["multilabel", "regression --threshold 0.1", "embedding --threshold 0.99"]
)
def test_a_task_with_a_limit_has_verdicts(run, street, task):
    assert "robust accuracy" in run(f"evaluate {LINEAR} --task {task} --eps 0.02 --out r")[1]
    search = LINEAR.replace(" --attack fgsm", "")
    for line in (
        f"evaluate {search} --task {task} --eps 0.02 --from r --out s",
        f"curve {search} --task {task} --out c",
        *("verify r --trust", "verify c --trust", "export c", "compare r s", "report ."),
        f"paper {search.replace('mine.py:build --weights', '--architecture mine.py:build')} "
        f"--task {task} --seeds 1",
    ):
        status, _, err = run(line)
        assert status == 0, err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"curve {SEGMENT}", "--threshold"),
        (f"evaluate {SEGMENT} --top 2", "are for classes"),
        (f"evaluate {LINEAR}", "--task embedding"),
        (f"evaluate {LINEAR} --task regression --ignore 3", "--ignore is for"),
        ("evaluate --threshold 0.5", "give --task"),
        ("evaluate --task segmentation", "with --data"),
        ("evaluate nets.py:maps --data street", "segmentation"),
    ],
)
def test_what_does_not_fit_is_refused(run, street, line, words):
    status, _, err = run(line)
    assert status == 1
    assert words in err


def test_black_and_white_masks_are_refused_for_three_classes(run, street):
    for number, classes in enumerate(street):
        Image.fromarray(255 * (classes > 0).astype(np.uint8)).save(f"street/masks/{number}.png")
    assert "--ignore 255" in run(f"evaluate {SEGMENT} --eps 0")[2]


def test_another_task_leaves_the_label_maps_out(run, street):
    status, out, err = run("evaluate nets.py:maps --task regression --data street --eps 0.1 --json")
    assert (status, json.loads(out)["n"]) == (0, len(street))
    assert "gives no regression labels" in err


@pytest.mark.slow
def test_runs_that_ignore_other_labels_share_no_row_and_no_table(run, street):
    line = f"paper {SEGMENT} --attack fgsm --seeds 1"
    assert run(f"{line} --threats 8/255")[0] == 0
    assert run(f"{line} --threats 9/255 --ignore 0")[0] == 0
    cells = json.loads(Path("paper/table.json").read_text())["cells"]
    assert {cell["model"] for cell in cells} == {
        "nets.py:maps (segmentation)",
        "nets.py:maps (segmentation, ignoring 0)",
    }
    for folder, option in (("a", ""), ("b", "--ignore 0")):
        run(f"evaluate {SEGMENT} --attack fgsm --out board/{folder} {option}")
    assert run("report board")[0] == 0
    assert Path("board/table-2.tex").exists()


@pytest.mark.slow
def test_a_higher_effort_replaces_the_row_of_a_task_without_verdicts(run, street):
    for effort in ("fast", "standard"):
        assert run(f"leaderboard {SEGMENT} --eps 8/255 --effort {effort}")[0] == 0
    (row,) = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert row["attack"].count("Race") == 2

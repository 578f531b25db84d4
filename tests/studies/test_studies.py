import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robfast
from robfast.core.record import Record
from robfast.data.sources import TensorSource
from robfast.results.picture import convergence
from robfast.studies.acg import height
from robfast.studies.lab import Lab
from tests import toys

JOB = "mine.py:build --weights w.pt --data test.npz --eps 0.02 -n 20 --tune off --out out"


def rows_of(name):
    assert Image.open(f"out/{name.partition('-')[0]}.png").width > 800
    return list(csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines()))


def exact_success():
    return 100 * float((toys.linear()[3][:20] < 0).double().mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [("beta", 10), ("switch", 16), ("restarts", 12), ("relaxation", 6), ("components", 6)],
)
def test_no_attack_beats_the_exact_answer_and_some_reach_it(run, name, count):
    assert run(f"study {name} {JOB}")[0] == 0
    rates = [float(row["success"]) for row in rows_of(name)]
    assert len(rates) == count
    assert max(rates) == pytest.approx(exact_success())


@pytest.mark.slow
def test_overlap_and_targets_account_for_every_sample(run):
    run(f"study overlap {JOB}")
    assert [int(row["samples"]) for row in rows_of("overlap")] == [round(exact_success() / 5), 0, 0]
    run(f"study targets {JOB}")
    counts = [int(row["n"]) for row in rows_of("targets")]
    assert counts[:2] == [20, 20] == [sum(counts[2:])] * 2


def test_diversity_has_a_row_for_every_step(run):
    run(f"study Diversity {JOB}")
    rows = rows_of("diversity-steps")
    assert [row["diversity"] == "" for row in rows] == ([True] * 9 + [False] * 92) * 2
    assert all(np.diff([float(row["best_loss"]) for row in rows[:101]]) >= 0)


def test_the_toy_paths_are_the_engines(run):
    run("study toy --out out")
    path = torch.tensor([[float(row[k]) for k in "xy"] for row in rows_of("toy-steps")])
    assert torch.allclose(path[[0, 101]], torch.tensor([[0.3, -0.2]] * 2))
    assert (path - path[0]).abs().max() <= 2
    assert float(height(torch.zeros(2))) == pytest.approx(np.e - 10)
    assert float(rows_of("toy")[0]["height"]) == pytest.approx(float(height(path[:101]).max()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("study betas", "unknown study 'betas'; use one of diversity"),
        ("study toy -n 5", "its own function"),
        ("study beta --eps 0", "no search to study"),
    ],
)
def test_refusals(run, line, message):
    status, _, err = run(line)
    assert (status, message in err) == (1, True)


@pytest.mark.usefixtures("untuned")
def test_a_cascade_put_together_from_its_parts_costs_what_it_does_whole():
    model, images, labels = toys.wavy()
    model, parts = toys.RowByRow(model), [robfast.ACG(steps=n, runs=1) for n in (1, 9)]
    tally = Lab(model, TensorSource(images, labels), 0, {"eps": 0.03}).tally(*parts)
    whole = robfast.evaluate(model, images, labels, 0.03, parts)
    assert np.array_equal(tally.fooled, ~whole.robust)
    assert np.array_equal(tally.passes[1:], (whole.forwards + whole.backwards)[1:])


def test_convergence_caps_each_images_passes():
    records = [
        Record(0, 0, 1, verdict="wrong"),
        Record(1, 0, 3, 2, "broken"),
        Record(2, 0, 5, 4, "broken"),
        Record(3, 0, 11, 10),
    ]
    spent, accuracy = convergence(records)
    assert spent.tolist() == [1, 16 / 4, 24 / 4, 36 / 4]
    assert accuracy.tolist() == [0.75, 0.5, 0.25, 0.25]


def test_a_picture_shows_the_example_and_both_labels():
    model, images, labels = toys.wavy()
    result = robfast.evaluate(model, images, labels, 0.03)
    first, axes = int((~result.robust).nonzero()[0]), result.plot().subfigs[0].axes
    top, bottom, example = axes[0], axes[len(axes) // 3 * 2], result.adversarial[first]
    assert top.get_title() == f"sample {first}\nclass {labels[first]}"
    assert bottom.get_xlabel() == f"class {model(example[None]).argmax()}"
    assert np.array_equal(bottom.images[0].get_array(), example.permute(1, 2, 0))


def test_without_its_images_a_result_still_has_its_curve(run):
    job = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.02"
    run(f"{job} --out out --no-images --plot p.png")
    assert Path("p.png").exists()
    assert len(robfast.load("out").plot().axes) == 1
    run("report out")
    assert Path("out/report.html").read_text().count("<img") == 2

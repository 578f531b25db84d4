"""What goes into a paper: the table, the methods paragraph, and a result's figures."""

import csv
import json
import re
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
import typer
from scipy.stats import binomtest

import robfast
from robfast import InputError, cli
from robfast.cli.radii import parse_threats
from tests import toys

PAPER = "paper w.pt 'a_&%b.pt' --architecture mine.py:build --data test.npz --seeds 2 --no-audit"


@pytest.fixture
def two_models(run):
    weights = torch.load("w.pt")
    torch.save({key: w + 0.05 * w.flip(1) for key, w in weights.items()}, "a_&%b.pt")
    return run


@pytest.mark.slow
def test_a_cell_is_the_mean_and_spread_of_its_seeds(two_models):
    model, images, labels, _ = toys.linear()
    line = f"{PAPER} --threats 0.01,L2:0.05 --attack fgsm,pgd"
    status, out, _ = two_models(line + " --no-curves")
    each = [
        100
        * robfast.evaluate(model, images, labels, 0.05, "fgsm,pgd", seed, norm="L2").robust_accuracy
        for seed in (0, 1)
    ]
    cell = json.loads(Path("paper/table.json").read_text())["cells"][1]
    assert (status, cell["model"], cell["norm"]) == (0, "w", "L2")
    assert (cell["robust"], cell["spread"]) == pytest.approx((mean(each), stdev(each)), abs=1e-3)
    assert f"{mean(each):.2f} ± {stdev(each):.2f}" in out
    table = Path("paper/table.tex").read_text()
    assert r"a\_\&\%b & " in table
    assert "documentclass" not in table

    records = sorted(Path("paper").glob("runs/*seed-?/*/records-*"))
    assert two_models(line)[0] == 0
    assert [
        p for p in sorted(Path("paper").glob("runs/*/*/records-*")) if "curve" not in str(p.parent)
    ] == records
    assert Path("paper/curves.pdf").exists()
    cited = set(re.findall(r"\\cite\{(.*?)\}", Path("paper/methods.tex").read_text()))
    assert cited == set(re.findall(r"@\w+\{(.*),", Path("paper/references.bib").read_text()))
    assert "madry2018towards" in cited


def test_a_failed_model_leaves_its_cells_empty(two_models):
    Path("a_&%b.pt").write_text("no weights")
    status, out, err = two_models(f"{PAPER} --threats 0.01")
    assert (status, "1 of the cells" in err) == (1, True)
    assert re.search(r"a_&%b +– +–", out)


def test_threats_as_typed():
    typed = [" 4/255, 8/255 , l2 = 0.5,1", "L∞:0.1"]
    assert [f"{n} {r}" for n, r in parse_threats(typed)] == [
        *("Linf 4/255", "Linf 8/255", "L2 0.5", "L2 1", "Linf 0.1")
    ]
    with pytest.raises(InputError, match=r"write 0\.5"):
        parse_threats(["L2:0,5"])


def test_a_results_figures(tmp_path):
    model, images, labels = toys.wavy()
    labels[:3] = (labels[:3] + 1) % 3
    attacks = ["fgsm", "race", robfast.Square(queries=5)]
    result = robfast.evaluate(model, images, labels, 0.02, attacks, out=tmp_path)
    alone = robfast.evaluate(model, images, labels, 0.02, "fgsm")
    broken, first = (int((r.clean & ~r.robust).sum()) for r in (result, alone))
    assert result.broken_by == {"fgsm": first, "race": broken - first, "square": 0}
    assert torch.equal(result.labels, labels)
    assert torch.equal(result.adversarial_predictions, model(result.adversarial).argmax(1))
    for label in labels.unique().tolist():
        own = [flags[labels == label].double() for flags in (result.clean, result.robust)]
        assert result.per_class[label] == pytest.approx(
            (len(own[0]), *(float(flags.mean()) for flags in own))
        )
    expected = binomtest(int(result.robust.sum()), len(labels)).proportion_ci(method="wilson")
    assert result.summary()["robust_interval"] == pytest.approx(list(expected))
    assert robfast.load(tmp_path).methods() == result.methods()
    for fact in (robfast.__version__, "L∞ ε = 0.02", "standard effort", "queries=5", "Goodfellow"):
        assert fact in result.methods()


def test_predictions_under_a_goal_need_not_be_the_label():
    model, images, _ = toys.wavy()
    result = robfast.evaluate(model, images, model(images).topk(2).indices[:, 1], 0.001, top=2)
    assert result.robust.any()
    assert torch.equal(result.adversarial_predictions, model(result.adversarial).argmax(1))


def texts(figure):
    return "\n".join(text.get_text() for text in figure.findobj(lambda a: hasattr(a, "get_text")))


def test_a_plot_takes_names_and_samples():
    model, images, labels = toys.wavy()
    result, names = robfast.evaluate(model, images, labels, 0.02), [f"$kind_{n}" for n in range(9)]
    robust, broken = (int(flags.nonzero()[-1]) for flags in (result.robust, ~result.robust))
    shown = texts(result.plot(names, [robust, broken]))
    assert f"sample {broken}\n{names[labels[broken]]}" in shown
    assert (shown.count("sample "), shown.count("not broken")) == (2, 1)
    for wrong in ({"samples": [len(labels)]}, {"class_names": []}, {"samples": [0] * 21}):
        with pytest.raises(InputError):
            result.plot(**wrong)


def test_when_every_image_falls_at_once_the_plot_says_so():
    model, images, labels, _ = toys.linear()
    figure = robfast.evaluate(model, images, labels, 1.0, "fgsm").plot()
    assert "no image is left" in texts(figure)
    assert figure.axes[-1].lines[0].get_ydata()[[0, -1]].tolist() == [100, 0]


def test_a_report_names_one_race_once_and_explains_only_its_columns(run):
    run("evaluate mine.py:build --weights w.pt --data test.npz --eps 0.005,0.01 --out r")
    status, out, _ = run("report r")
    assert status == 0
    assert "→" not in out
    assert "published" not in out + Path("r/report.html").read_text()
    assert all(r"\begin{tabular}" in Path(f"r/{t}.tex").read_text() for t in ("table", "table-2"))
    run("export r/eps-0.01")
    rows = csv.DictReader(Path("r/eps-0.01/samples.csv").read_text().splitlines())
    assert [int(row["label"]) for row in rows] == toys.linear()[2].tolist()
    assert "not of a RobustBench model" in run("export r/eps-0.01 --robustbench")[2]


def test_the_terminal_keeps_its_own_words_for_verbose(run):
    line = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.01"
    plain, verbose = run(line)[1], run(f"{line} --verbose")[1]
    assert "95% interval" in plain
    assert [word in plain for word in ("cpp", "tuning")] == [False] * 2
    assert [word in verbose for word in ("cpp", "tuning")] == [True] * 2
    assert run("--version")[:2] == (0, f"robfast {robfast.__version__}\n")


def test_every_option_has_help():
    commands = typer.main.get_command(cli.app).commands
    assert not [f"{name} {p.name}" for name, c in commands.items() for p in c.params if not p.help]


def test_a_random_model_gets_a_table_and_no_curve(run):
    Path("noisy.py").write_text(
        "import torch\nfrom tests import toys\n"
        "class Noise(torch.nn.Module):\n"
        "    def forward(self, x): return x + 0.01 * torch.randn_like(x)\n"
        "def build(): return torch.nn.Sequential(Noise(), toys.linear()[0])\n"
    )
    job = "noisy.py:build --data test.npz -n 4 --threats 0.02 --seeds 1 --effort fast --no-audit"
    status, _, errors = run(f"paper {job}")
    assert status == 0
    assert "since it is random" in errors

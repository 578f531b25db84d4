"""Later commands add to a paper's or a leaderboard's folder."""

import json
import shutil
from pathlib import Path

import pytest

import robfast
from robfast.reports import plots
from tests import toys

JOB = "--architecture mine.py:build --data test.npz -n 12 --tune off"


def cells():
    return json.loads(Path("paper/table.json").read_text())["cells"]


@pytest.mark.slow
def test_a_paper_only_gains(run):
    shutil.copy("w.pt", "v.pt")
    line = f"paper w.pt v.pt {JOB} --threats 0.02,0.01 --seeds 2 --no-audit"
    assert run(line)[0] == run(f"{line} --effort thorough")[0] == 0
    assert [cell["model"] for cell in cells()] == ["w", "w", "v", "v"]
    assert {c["attack"] for c in cells()} == {"Race(effort='standard') → Race(effort='thorough')"}
    before = cells()
    assert run(f"paper v.pt {JOB} --threats 0.01 --seeds 1 --effort fast --no-audit")[0] == 0
    assert cells() == before
    Path("v.pt").write_text("no weights")
    assert run(line)[0] == 1
    assert cells() == before
    assert "curves" in Path("paper/methods.md").read_text()


@pytest.mark.slow
def test_a_leaderboard_keeps_its_highest_effort(run):
    for effort in ("fast", "standard", "fast"):
        assert run(f"leaderboard w.pt {JOB} --eps 0.01 --effort {effort}")[0] == 0
    (row,) = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert row["attack"] == "Race(effort='fast') → Race(effort='standard')"


def test_only_given_figures_and_plain_paths_are_shown(run):
    Path("l.toml").write_text("[[models]]\nmodel='mine.py:build'\nweights='w.pt'\nautoattack=100")
    out = run("leaderboard l.toml --data test.npz --eps 0.01 --out '\x1b[2J'")[1]
    out += run("export '\x1b[2J/w'")[1]
    assert (out.count("wrote"), "\x1b" in out) == (3, False)
    assert "best known" not in Path("\x1b[2J/report.md").read_text()


def test_a_long_legend_is_clear_of_the_curves():
    model, images, labels, _ = toys.linear()
    curve = robfast.curve(model, images[:8], labels[:8], max_eps=0.05)
    names = [f"WideResNet-70-16_with_extra_data_and_averaged_weights_{i}" for i in range(20)]
    figure = plots.overlaid({n: {"Linf": curve} for n in names}, {n: [] for n in names})
    figure.draw_without_rendering()
    legend, panel = (part.get_window_extent() for part in (*figure.legends, *figure.axes))
    assert legend.y0 > panel.y1 > panel.y0 + 2 * figure.dpi
    assert len({text.get_text() for text in figure.legends[0].get_texts()}) == 20


@pytest.mark.parametrize("change", ["code", "mean"])
def test_a_changed_model_gets_a_row_of_its_own(run, change):
    line = f"paper w.pt {JOB} --seeds 1 --attack fgsm --no-curves --no-audit --threats"
    assert run(f"{line} Linf:0.01")[0] == run(f"{line} L2:0.1")[0] == 0
    assert {cell["model"] for cell in cells()} == {"w"}
    if change == "code":
        code = Path("mine.py").read_text()
        Path("mine.py").write_text(code.replace("bias=False)", "bias=False), nn.Tanh()"))
    assert run(f"{line} Linf:0.02" + " --mean 0.1 --std 1" * (change == "mean"))[0] == 0
    assert {cell["model"] for cell in cells()} == {"w (variant 1)", "w (variant 2)"}


def test_seeds_of_different_attacks_are_not_averaged_in_silence(run):
    line = f"paper w.pt {JOB} --threats 0.01 --access scores"
    status, _, err = run(f"{line} --seeds 1 --queries 10")
    assert (status, "no curves are drawn" in err) == (0, True)
    assert run(f"{line} --seeds 2 --queries 20")[0] == 1
    assert cells()[0]["seeds"] == 1
    assert run(f"{line} --seed 5 --seeds 1 --queries 20")[0] == 0
    assert "seeds had different attacks" in cells()[0]["warnings"]


def test_a_checkpoint_keeps_its_row_when_its_name_would_change(run):
    for folder in ("s0", "s1"):
        Path(folder).mkdir()
        shutil.copy("w.pt", f"{folder}/best.pt")
    for models in ("s0/best.pt", "s0/best.pt s1/best.pt"):
        assert run(f"leaderboard {models} {JOB} --eps 0.01 --attack fgsm")[0] == 0
    rows = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert [row["name"] for row in rows] == ["best", "s1/best"]
    Path("s0/best.pt").write_text("no weights")
    assert "best failed this time" in run(f"leaderboard {models} {JOB} --eps 0.01 --attack fgsm")[1]


def test_what_a_command_does_not_use_gets_a_note(run):
    Path("l.toml").write_text("data='test.npz'\n[[models]]\nmodel='mine.py:build'\nweights='w.pt'")
    line = "leaderboard l.toml --eps 0.01 --attack fgsm -n 4"
    assert "is not used" not in run(line)[2]
    assert "sets data, the command's own is not used" in run(f"{line} --data other.npz")[2]
    Path("ck/old").mkdir(parents=True)
    for name in ("ck/a.pt", "ck/old/b.pt"):
        shutil.copy("w.pt", name)
    assert "such as ck/old/b.pt" in run(f"leaderboard ck {JOB} --eps 0.01 --attack fgsm --out b")[2]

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
    line = f"paper w.pt v.pt {JOB} --threats 0.02,0.01 --seeds 2"
    assert run(line)[0] == run(f"{line} --effort thorough")[0] == 0
    assert [cell["model"] for cell in cells()] == ["w", "w", "v", "v"]
    assert {c["attack"] for c in cells()} == {"Race(effort='standard') → Race(effort='thorough')"}
    before = cells()
    assert run(f"paper v.pt {JOB} --threats 0.01 --seeds 1 --effort fast")[0] == 0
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

import csv
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

from robfast import PGD
from robfast.attacks import BY_NAME
from robfast.results.statistics import wilson
from tests import toys

ROBUST = 100 * int((toys.linear()[3] > 0).sum()) / 60
HEAD = 'model = "mine.py:build"\nweights = "w.pt"\ndata = "test.npz"\neps = 0.02\n'


def write_list(*tables):
    lines = (f"{key} = {json.dumps(value)}" for table in tables for key, value in table.items())
    text = "\n".join(f"[[models]]\n{line}" if line.startswith("name") else line for line in lines)
    Path("list.toml").write_text(HEAD + text)


def rows():
    return {row["name"]: row for row in json.loads(Path("b/report.json").read_text())["models"]}


def test_a_failing_model_does_not_stop_the_rest_and_is_tried_again(run):
    write_list({"name": "lost", "weights": "late.pt"}, {"name": "found"})
    status, out, err = run("leaderboard list.toml --out b")
    assert (status, "1 of 2 models failed" in err, "No result for lost" in out) == (1, True, True)
    assert rows()["found"]["robust"] == pytest.approx(ROBUST, abs=1e-4)
    files = sorted(Path("b/found").iterdir())
    shutil.copy("w.pt", "late.pt")
    assert run("leaderboard list.toml --out b")[0] == 0
    assert [row["rank"] for row in rows().values()] == [1, 1]
    assert sorted(Path("b/found").iterdir()) == files


def test_a_wrong_clean_accuracy_stops_that_model_before_its_attack(run):
    write_list({"name": "off", "clean": 95}, {"name": "right", "clean": 100})
    assert run("leaderboard list.toml --out b")[0] == 1
    assert "100.00%, and 95.00% was published" in rows()["off"]["error"]
    assert not Path("b/off/job.json").exists()
    assert rows()["right"]["error"] is None


@pytest.mark.slow
def test_a_weak_evaluation_is_flagged_and_its_command_mends_it(run):
    write_list({"name": "m", "autoattack": round(ROBUST, 2)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BY_NAME, "pgd", [PGD(steps=1, relative_step=1e-3)])
        run("leaderboard list.toml --out b --attack pgd")
    (warning,) = rows()["m"]["warnings"]
    assert warning.startswith("Weak evaluation")
    assert run(warning.partition("it: robfast ")[2])[0] == run("report b")[0] == 0
    (row,) = rows().values()
    assert (row["name"], row["warnings"]) == ("m", [])
    assert row["minus_autoattack"] == pytest.approx(0, abs=0.005)
    assert row["attack"].endswith("→ Race(effort='thorough')")


def test_people_read_the_attack_in_words_and_programs_as_it_is_stored(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    write_list({"name": "m", "autoattack": 100})
    out = run("leaderboard list.toml --out b --attack race,fgsm --effort fast")[1]
    words = "Attack: race, fast effort → FGSM (steps 1, runs 1, loss ce, relative step 1.0, "
    for text in (out, Path("b/report.md").read_text(), Path("b/report.html").read_text()):
        assert words in " ".join(text.split())
    assert rows()["m"]["attack"].startswith("Race(effort='fast') → FGSM(steps=1, ")
    assert "change" in next(line for line in out.splitlines() if "passes" in line).split()


@pytest.mark.parametrize(("options", "clean"), [("--eps 0.01", 100), ("-n 30", None)])
def test_figures_are_compared_only_at_the_same_eps_and_samples(run, options, clean):
    write_list({"name": "m", "clean": 100, "autoattack": 1})
    run(f"leaderboard list.toml --out b {options}")
    row = rows()["m"]
    assert (row["published_clean"], row["autoattack"], row["warnings"]) == (clean, None, [])


@pytest.mark.slow
def test_rank_changes(run):
    torch.save({"1.weight": toys.linear()[0][1].weight.data.roll(1, 0)}, "bad.pt")
    first = {"name": "was first", "weights": "bad.pt", "autoattack": 90}
    write_list(first, {"name": "was second", "autoattack": 80}, {"name": "new"})
    run("leaderboard list.toml --out b")
    ranks = {name: (row["rank"], row["rank_change"]) for name, row in rows().items()}
    assert ranks == {"new": (1, None), "was second": (1, 1), "was first": (3, -1)}


def test_wilsons_interval():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


class Texts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.texts, self.tags, self.links = [], set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.slow
def test_names_stay_text_in_every_format(run):
    names = ["=1+1", "a_b&c", "<script>", "[red]x|y", r"$\x^{$ 50%", "../up", "模型"]
    write_list(*({"name": name} for name in names))
    status, out, _ = run("leaderboard list.toml --out b -n 9")
    assert (status, set(rows())) == (0, set(names))
    assert all(name in out for name in names)
    assert len(list(Path("b").glob("*/job.json"))) == len(names)
    page = Texts(Path("b/report.html").read_text())
    assert (set(names) <= set(page.texts), "script" in page.tags) == (True, False)
    assert {link[:5] for link in page.links} == {"data:"}
    table = csv.DictReader(Path("b/report.csv").read_text().splitlines())
    assert {row["name"] for row in table} == {"'=1+1", *names[1:]}
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    assert set(names) <= set(Texts(markdown.render(Path("b/report.md").read_text())).texts)
    assert r"a\_b\&c" in Path("b/report.tex").read_text()
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd="b", check=True)


@pytest.mark.slow
def test_a_folder_of_checkpoints_under_torchrun(run):
    os.mkdir("epochs")
    for name in ("1.pt", "2.PTH", "3.pt"):
        shutil.copy("w.pt", f"epochs/{name}")
    Path("epochs/4.pt").write_text("<html>")
    Path("epochs/notes.txt").touch()
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["-m", "robfast", "leaderboard", "epochs", "--architecture", "mine.py:build"]
    command += ["--data", "test.npz", "--eps", "0.02", "--out", "b", "--device", "cpu"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert "1 of 4 models failed" in process.stderr
    assert [rows()[name]["robust"] for name in "123"] == pytest.approx([ROBUST] * 3, abs=1e-4)
    assert "HTML page" in rows()["4"]["error"]


def test_report_takes_a_single_result_too(run):
    run("evaluate mine.py:build --weights w.pt --data test.npz --eps 0.02 --out b")
    assert (run("report b")[0], rows()["w"]["n"]) == (0, 60)
    assert "holds no results" in run("report .hidden")[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[models]]\nwieghts = 'w.pt'", "model 1: unknown key 'wieghts'"),
        ("[[models]]\neps = 8/255", "text needs quotes"),
        ("[[models]]\neps = 8", "did you mean 8/255"),
        ("[[models]]\nclean = '92%'", "a number in per cent"),
        ("[[models]]\n[[models]]\neps = 0.1", "two entries are called 'w'"),
        ("", "needs a [[models]] table"),
        ("version = 2", "upgrade robfast"),
    ],
)
def test_a_bad_list_is_refused_before_any_work(run, text, message):
    Path("list.toml").write_text(HEAD + text)
    status, _, err = run("leaderboard list.toml --out b")
    assert (status, message in err, Path("b").exists()) == (1, True, False)


def test_control_characters_reach_no_terminal_or_table(run):
    write_list({"name": "a\x1b[2Jb"}, {"name": "c\x07d", "weights": "\x1b]0;lost.pt"})
    _, *texts = run("leaderboard list.toml --out b -n 9")
    texts += [Path(f"b/report.{suffix}").read_text() for suffix in ("csv", "html", "md", "tex")]
    assert "c d" in texts[1]
    assert not {"\x1b", "\x07"} & set("".join(texts))

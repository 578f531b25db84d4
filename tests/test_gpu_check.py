from pathlib import Path

import torch

from scripts.gpu_check import Part, check, parts


def test_the_parts_fit_nine_minutes_and_name_their_files(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    assert sum(part.seconds for part in parts([])) < 9 * 60
    assert all(any(".py" in word for word in part.arguments) for part in parts([])[1:])


def test_the_report_has_each_parts_outcome_and_output(tmp_path):
    chosen = [
        Part("good", 60, ["-c", "print(6 * 7, 'images')"]),
        Part("bad", 60, ["-c", "1 / 0"]),
        Part("long", 0, ["-c", "import time; time.sleep(60)"]),
    ]
    assert not check(tmp_path / "report", chosen)
    text = (tmp_path / "report").read_text()
    for words in ("good: passed", "bad: FAILED", "long: OUT OF TIME", "42 images", "ZeroDivision"):
        assert words in text
    assert torch.__version__.split("+")[0] in text

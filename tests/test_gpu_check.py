import json
import os
import subprocess
import sys

import pytest
import torch

from scripts import gpu_check
from scripts.gpu_check import PARTS, Part, check

# A test or two of each part: all of them would take the emulator too long.
REHEARSED = (
    "test_beta_of_the_worked_example or test_what_is_rewritten or test_a_step_has_no_hidden_sync "
    "or test_stripes_then_greedy or (test_every_image_is_attacked and fgsm) "
    "or (test_steps_by_norm and 3072)"
)


def test_the_report_has_each_parts_outcome_and_output(tmp_path):
    parts = {
        "good": Part(60, ["-c", "print(6 * 7, 'images')"]),
        "bad": Part(60, ["-c", "1 / 0"]),
        "long": Part(0, ["-c", "import time; time.sleep(60)"]),
    }
    assert not check(tmp_path / "report", parts)
    text = (tmp_path / "report").read_text()
    for words in ("good: passed", "bad: FAILED", "long: OUT OF TIME", "42 images", "ZeroDivision"):
        assert words in text
    assert torch.__version__.split("+")[0] in text


@pytest.mark.slow
def test_a_killed_part_keeps_its_failures(tmp_path, monkeypatch, request):
    (tmp_path / "test_stuck.py").write_text(
        "import os\n"
        "def test_wrong(): assert 6 * 7 == 41\n"
        "def test_killed(): os.kill(os.getpid(), 9)\n"
    )
    monkeypatch.chdir(request.config.rootpath)
    part = gpu_check.pytest_part(60, str(tmp_path), "--noconftest")
    arguments = [word for word in part.arguments if word not in ("--slow", "--device=cuda")]
    assert not check(tmp_path / "report", {"stuck": Part(60, arguments)})
    assert "(6 * 7) == 41" in (tmp_path / "report").read_text()


def test_a_clone_that_was_never_installed_has_its_version(request):
    command = [sys.executable, "-S", "-c", "import robfast; robfast.__version__"]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="the emulator needs torch 2.14's internals")
def test_every_part_passes_on_the_emulated_device(request):
    run = subprocess.run(
        [sys.executable, "-m", "tests.rehearsal", "-k", REHEARSED],
        cwd=request.config.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == dict.fromkeys(PARTS, 0), run.stdout
    assert "selftest replayed 0 " not in run.stdout
    assert run.stdout.count("as fast as AutoAttack") == 4

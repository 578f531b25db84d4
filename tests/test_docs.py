"""Every page's code blocks run as they are written."""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import robfast
from robfast.kernels import Plane
from scripts.generated_docs import on_page_markdown

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
BESIDE_THE_CODE = [*ROOT.glob("*.md"), *ROOT.glob("robfast/*/README.md"), *ROOT.glob("bench*/*.md")]


def blocks(page):
    return re.findall(r'```(\w+)(?: title="(.*?)")?\n(.*?)```', page.read_text(), re.S)


def run_command(line, run):
    program, *arguments = shlex.split(line, comments=True)
    if program == "robfast":
        status, _, errors = run(shlex.join(arguments))
        assert status == 0, f"{line}\n{errors}"
    elif program == "python":
        runpy.run_path(*arguments)
    elif program == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as free:
            environment = os.environ | {"PET_MASTER_PORT": str(free.getsockname()[1])}
        command = [sys.executable, "-m", "torch.distributed.run", *arguments]
        subprocess.run(command, check=True, env=environment)
    elif "pdflatex" in line:
        if shutil.which("pdflatex"):
            subprocess.run(line, shell=True, check=True, stdin=subprocess.DEVNULL)
            assert "undefined" not in Path("paper/paper.log").read_text()
    else:
        assert program in ("pip", "make"), line


def run_page(page, run):
    """Its blocks run in order and share their names. A template needs a download or the reader's
    own files, so one in Python is only compiled."""
    names = {"__name__": "__main__"}
    for language, title, code in blocks(page):
        is_template = code.startswith("# Template: ")
        if title.endswith(".py"):
            Path(title).write_text(code)
        elif language == "python":
            compiled = compile(code, page.name, "exec")
            if not is_template:
                exec(compiled, names)
        elif language == "sh" and not is_template:
            for line in code.replace("\\\n", "").splitlines():
                run_command(line, run)
    return names


def the_defence_wins_and_the_paper_is_written(names):
    cells = json.loads(Path("paper/table.json").read_text())["cells"]
    assert cells[4]["robust"] > cells[1]["robust"] + 10  # the defence, and the plain model
    assert cells[4]["audit_bound"] <= cells[4]["robust"]
    assert all(Path(name).exists() for name in ("examples.png", "paper/curves.pdf"))


def some_samples_fall(names):
    assert 0 < names["result"].robust_accuracy < names["result"].clean_accuracy


def each_attack_does_as_described(names):
    assert list(names["result"].broken_by) == ["fgsm", "pgd", "race"]
    glanced = names["glanced"]
    assert set(glanced.backwards[1:][glanced.robust[1:]].tolist()) == {9 * 3 + 15}


def folders_and_exports_are_written(names):
    assert not (robfast.load("runs/standard").robust & ~robfast.load("runs/fast").robust).any()
    for name in ("adversarial.pt", "samples.csv", "png/index.csv", "../radii/curve.png"):
        assert Path("runs/standard", name).exists()
    assert len(list(Path("shared-run").glob("records-*"))) == 2


def the_run_repeats(names):
    assert names["again"].adversarial.equal(names["result"].adversarial)


def the_matching_pairs_move_apart(names):
    clean, attacked = names["result"].metrics["matching_cosine"]
    assert attacked < clean


def the_point_takes_one_step(names):
    change = names["state"][Plane.POINT] - names["state"][Plane.CLEAN]
    assert change.abs().max().item() == pytest.approx(2 / 255, rel=1e-3)


def the_linear_model_gets_its_exact_answer(names):
    reach = 0.05 * names["model"][1].weight.view(2, 3, 16).norm(dim=2).sum(1)
    assert names["result"].robust_accuracy == float(reach.max() <= 0.1)


CHECKS = {
    "docs/tutorial.md": the_defence_wins_and_the_paper_is_written,
    "docs/usage.md": some_samples_fall,
    "docs/attacks.md": each_attack_does_as_described,
    "docs/results.md": folders_and_exports_are_written,
    "docs/tuning.md": the_run_repeats,
    "docs/tasks.md": the_matching_pairs_move_apart,
    "kernels/README.md": the_point_takes_one_step,
    "CONTRIBUTING.md": the_linear_model_gets_its_exact_answer,
}
WITH_CODE = {
    f"docs/{page.name}"
    for page in MANUAL
    if any(language in ("python", "sh") for language, *_ in blocks(page))
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(WITH_CODE | CHECKS.keys()))
def test_a_page_runs_as_written(name, run, monkeypatch, short_audit):
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        names = run_page(ROOT / name, run)
    finally:
        for module in ("my", "network"):
            sys.modules.pop(module, None)
    if name in CHECKS:
        CHECKS[name](names)


def test_links_lead_to_files():
    for page in (*MANUAL, *BESIDE_THE_CODE):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.resolve().parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_has_every_exported_name():
    text = (ROOT / "docs/reference.md").read_text()
    exported = [*robfast.__all__, *(f"tasks.{name}" for name in robfast.tasks.__all__)]
    assert [name for name in exported if not re.search(rf"robfast\.{name}\b", text)] == []


def test_the_reference_takes_options_and_settings_from_the_code():
    text = on_page_markdown((ROOT / "docs/reference.md").read_text())
    assert "<!--" not in text
    assert re.search(r"\| `--weights-key` \|.*evaluate", text)
    assert "| nearest classes considered | 9 | 12 | 20 |" in text


@pytest.mark.slow
def test_the_clip_example_is_clips_own_classifier():
    transformers = pytest.importorskip("transformers")
    size = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.CLIPConfig(
        text_config=size, vision_config=size | {"image_size": 16, "patch_size": 8}
    )
    torch.manual_seed(0)
    clip, images = transformers.CLIPModel(config).eval(), torch.rand(6, 3, 16, 16)
    prompts = {"input_ids": torch.tensor([[49406, word, 49407] for word in (5, 6, 7)])}
    model = runpy.run_path(ROOT / "examples/zero_shot.py")["ZeroShot"](clip, prompts)
    logits = clip(pixel_values=images, **prompts).logits_per_image
    torch.testing.assert_close(model(images), logits)
    assert robfast.evaluate(model, images, logits.argmax(1), 0.5).robust_accuracy < 1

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

ROOT = Path(__file__).parents[1]


def test_the_example_of_an_attack_beats_a_few_steps_of_pgd():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-attack.md").read_text(), re.S)
    exec(code, names := {"__name__": "__main__"})
    result, data = names["result"], (names["images"][:100], names["labels"][:100])
    weak = robfast.evaluate(names["bundled"].model(), *data, 0.1, robfast.PGD(steps=2))
    assert result.robust_accuracy < weak.robust_accuracy
    assert set(result.backwards[1:][result.robust[1:]].tolist()) == {9 * 3 + 15}


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def blocks(page):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r'```(\w+)(?: title="(.*?)")?\n(.*?)```', text, re.S)


GUIDES = "usage curve threats queries defences perturb drop-ins models data paper leaderboard"


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES.split())
def test_a_guide_runs_as_written(guide, run):
    """Its blocks run in order and share their names. A template needs a download or the reader's
    own files, so one in Python is only compiled."""
    names, ran = {"__name__": "__main__"}, 0
    for language, title, code in blocks(f"{guide}.md"):
        is_template = code.startswith("# Template: ")
        if title.startswith("needs "):
            pytest.importorskip(title.removeprefix("needs "))
        if title.endswith(".py"):
            Path(title).write_text(code)
        elif language == "python":
            compiled = compile(code, f"{guide}.md", "exec")
            if not is_template:
                exec(compiled, names)
                ran += 1
        elif language == "sh" and not is_template:
            for line in code.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "robfast", line
                status, _, err = run(shlex.join(arguments))
                assert status == 0, f"{line}\n{err}"
                ran += 1
    sys.modules.pop("my", None)
    assert ran


@pytest.mark.slow
def test_the_tutorial_runs_as_written(run, capsys, short_audit):
    for language, title, code in blocks("tutorial.md"):
        if title:
            Path(title).write_text(code)
        for program, _, rest in (
            line.partition(" ") for line in code.splitlines() if language == "sh"
        ):
            if program == "robfast":
                status, _, err = run(rest)
                assert status == 0, err
            elif program == "python":
                sys.path.insert(0, "")
                runpy.run_path(rest)
            elif shutil.which("pdflatex"):
                subprocess.run(code, shell=True, check=True, stdin=subprocess.DEVNULL)
                assert "undefined" not in Path("paper/paper.log").read_text()
    sys.modules.pop("network")
    cells = json.loads(Path("paper/table.json").read_text())["cells"]
    assert cells[4]["robust"] > cells[1]["robust"] + 10  # the defence, and the plain model
    assert all(Path(name).exists() for name in ("examples.png", "paper/curves.pdf"))
    assert cells[4]["audit_bound"] <= cells[4]["robust"]


def recipe(title, page="recipes.md"):
    (code,) = (code for _, name, code in blocks(page) if name == title)
    exec(code, names := {})
    return names


@pytest.mark.slow
def test_the_training_recipe(capsys):
    recipe("loop.py")
    assert [int(share) > 50 for share in re.findall(r"(\d+)%", capsys.readouterr().out)] == [
        True
    ] * 2


@pytest.mark.slow
def test_the_defence_recipe():
    result = recipe("defence.py")["result"]
    assert "round" in result.bridges[0]
    assert result.robust_accuracy < result.clean_accuracy


def test_the_curve_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert 0 < recipe("radii.py")["curve"].median < 10
    assert Path("curve.png").exists()


@pytest.mark.slow
def test_the_clip_recipe_is_clips_own_classifier():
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
    model = recipe("zero_shot.py")["ZeroShot"](clip, prompts)
    logits = clip(pixel_values=images, **prompts).logits_per_image
    torch.testing.assert_close(model(images), logits)
    assert robfast.evaluate(model, images, logits.argmax(1), 0.5).robust_accuracy < 1


@pytest.mark.slow
def test_the_cluster_recipe(run):
    (code,) = (code for *_, code in blocks("recipes.md") if code.startswith("torchrun"))
    launch, verify = code.splitlines()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split()[1:]]
    subprocess.run(command, check=True, env=os.environ | {"PET_MASTER_PORT": str(port)})
    assert len(list(Path("shared-run").glob("records-*"))) == 2
    assert run(verify.removeprefix("robfast "))[0] == 0


@pytest.mark.parametrize(
    ("title", "metric"),
    [
        ("segmentation.py", "miou"),
        ("embedding.py", "matching_cosine"),
        ("multilabel.py", "accuracy"),
        ("regression.py", "mean_error"),
    ],
)
def test_the_recipe_of_a_task(title, metric, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = recipe(title, "tasks.md")["result"]
    clean, attacked = result.metrics[metric]
    assert attacked > clean if metric == "mean_error" else attacked < clean
    rows = 4 if metric == "miou" else 3
    assert len(result.plot(samples=[0, 3]).axes) == 2 * rows + 1

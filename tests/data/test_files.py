"""Files as users save them, damaged ones, and ones past the limits."""

import csv
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robfast
from robfast import bundled
from robfast.core.workers import Workers
from robfast.data.recipe import DataRecipe
from tests import toys

JOB = "evaluate mine.py:build --weights w.pt --eps 0.02 --json"
MODEL, IMAGES, LABELS, WORST = toys.linear()
ROBUST = int((WORST > 0).sum()) / len(WORST)


def robust(run, line):
    status, out, err = run(line)
    assert status == 0, err
    return json.loads(out)["robust_accuracy"]


def test_axes_are_read_in_the_one_way_that_fits(run):
    images, labels = (part[:8] for part in bundled.data())
    examples = []
    for name, form in enumerate([images, images[:, 0], images.permute(0, 2, 3, 1)]):
        np.savez(f"{name}.npz", Images=form, LABELS=labels)
        robust(run, f"evaluate --data {name}.npz --eps 0.3 --attack pgd --json --out {name}")
        examples.append(robfast.load(str(name)).adversarial)
    assert not torch.equal(examples[0], images)
    assert torch.equal(examples[0], examples[1])
    assert torch.equal(examples[0], examples[2])


def test_axes_that_fit_in_two_ways_need_a_layout(run):
    np.savez("last.npz", images=IMAGES.view(-1, 3, 3, 4).permute(0, 2, 3, 1), labels=LABELS)
    assert "--layout nchw or --layout nhwc" in run(f"{JOB} --data last.npz")[2]
    assert robust(run, f"{JOB} --data last.npz --layout NHWC") == ROBUST


def test_a_folder_of_untidy_pictures(tmp_path):
    pytest.importorskip("torchvision")
    grey = Image.fromarray((IMAGES[0, 0] * 255).round().byte().numpy())
    (folder := tmp_path / "3").mkdir()
    names = {"L": "a.PNG", "P": "b.png", "RGBA": "c.Png", "CMYK": "d.TIFF", "RGB": "e.BMP"}
    for mode, name in names.items():
        grey.convert(mode).save(folder / name)
    for stray in ("3/Thumbs.db", "3/._a.PNG", ".DS_Store", "notes.txt", ".ipynb_checkpoints/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not a picture")
    source = DataRecipe(path=str(tmp_path)).open(Workers())
    assert source.labels.tolist() == [3] * 5
    assert torch.equal(source.read(range(5)), IMAGES[0].expand(5, 3, 6, 6))
    Image.fromarray(np.full((6, 6), 1000, np.uint16)).save(folder / "deep.png")
    with pytest.raises(robfast.InputError, match="over 8 bits"):
        DataRecipe(path=str(tmp_path)).open(Workers()).digest()


def test_normalisation_and_bounds_are_kept_for_verify(run):
    np.savez("wide.npz", images=2 * IMAGES - 1, labels=LABELS)
    line = f"{JOB} --data wide.npz --bounds=-1,1 --mean=-1 --std 2 --eps 0.04 --out out"
    assert robust(run, line) == robust(run, "verify out --trust --json") == ROBUST
    assert "std (2.0,) there, (3.0,) here" in run(f"{line} --std 3")[2]


@pytest.mark.parametrize("eps", [5 / 255, 0.023, 1.9 / 255])
def test_pictures_are_checked_again_after_rounding(run, eps):
    run(f"{JOB} --data test.npz --eps {eps} --out out")
    status, out, _ = run("export out --png --trust")
    rows = list(csv.DictReader(Path("out/png/index.csv").read_text().splitlines()))
    ids = [int(Path(row["file"]).stem) for row in rows]
    saved = torch.stack([torch.tensor(np.array(Image.open(f"out/png/{i}.png"))) for i in ids])
    fools = MODEL(saved / 255).argmax(1) != LABELS[ids]
    assert [row["fools"] == "1" for row in rows] == fools.tolist()
    assert (status, f"; {int(fools.sum())} still fool" in out) == (0, True)
    assert (saved - (IMAGES[ids, 0] * 255).round()).abs().max() == int(eps * 255 + 1e-9)
    assert bool(fools.all()) == (eps == 5 / 255)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("option", ["--data", "--data test.npz --weights"])
@pytest.mark.parametrize(
    "name", ["cut.npz", "cut.pt", "cut.safetensors", "trap.npz", "trap.pt", "plain.pt", "empty.pt"]
)
def test_a_damaged_or_pickled_file_gets_one_line_and_runs_no_code(run, option, name):
    for whole in map(Path, ("test.npz", "w.pt", "w.safetensors")):
        Path(f"cut{whole.suffix}").write_bytes(whole.read_bytes()[:-100])
    np.savez("trap.npz", images=np.array([Trap()]), labels=[0])
    torch.save({"images": Trap()}, "trap.pt")
    Path("plain.pt").write_bytes(pickle.dumps(Trap()))
    Path("empty.pt").touch()
    status, out, err = run(f"evaluate mine.py:build {option} {name}")
    (line,) = err.replace("building\n", "").splitlines()
    assert (status, out, name in line, Path("sprung").exists()) == (1, "", True, False)


def test_debug_gives_the_traceback(run):
    Path("broken.py").write_text("def build(): return 1 / 0")
    line = "evaluate broken.py:build --data test.npz"
    assert run(line) == (1, "", "error: ZeroDivisionError: division by zero; --debug shows where\n")
    with pytest.raises(ZeroDivisionError):
        run(f"{line} --debug")
    status, _, err = run("evaluate --epsilon 1")
    assert (status, err.count("\n")) == (2, 1)


PAST_THE_LIMITS = """
import resource, sys, torch, robfast
from pathlib import Path
from robfast.data.files import read_npz

torch.set_num_threads(1)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
zeros = lambda *shape: torch.zeros(()).expand(shape)
wide = lambda classes: lambda x: zeros(len(x), classes)
for attempt in (
    lambda: robfast.evaluate(wide(2), zeros(100, 2**24 + 1), zeros(100)),
    lambda: robfast.evaluate(wide(2), zeros(10**9, 3), zeros(10**9)),
    lambda: robfast.evaluate(wide(2**17 + 1), zeros(2, 3), zeros(2)),
    lambda: robfast.evaluate(wide(2**17), zeros(10**5, 3), zeros(10**5)),
    lambda: read_npz(Path(sys.argv[1])),
):
    try:
        attempt()
    except robfast.InputError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")
def test_limits_are_refused_under_a_memory_cap(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 3, 224, 224)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(bomb := tmp_path / "bomb.npz", "w") as archive:
        for name in ("images.npy", "labels.npy"):
            archive.writestr(name, header.getvalue())
    lines = subprocess.check_output([sys.executable, "-c", PAST_THE_LIMITS, bomb], text=True)
    limits = ["elements in a sample", "samples", "classes", "logits", "unpacked bytes"]
    for line, what in zip(lines.splitlines(), limits, strict=True):
        assert what in line
        assert "over the limit" in line

"""Picture folders as people keep them."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests import toys

_, IMAGES, LABELS, _ = toys.linear()
JOB = "evaluate mine.py:build --weights w.pt --data pictures --grey --eps 0.02 --json"

pytest.importorskip("torchvision")


def write(names, **options):
    for i, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        if name := names[label]:
            (folder := Path("pictures", name)).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[0]).round().byte().numpy()).save(
                folder / f"{i}.png", **options
            )


def found(run, more=""):
    status, out, err = run(f"{JOB} {more}")
    assert status == 0, err
    return json.loads(out)["clean_accuracy"], " ".join(json.loads(out)["warnings"])


@pytest.mark.parametrize("names", ["0123", "amnz"])
def test_clutter_renumbers_nothing_and_is_counted(run, names):
    write(names)
    Path("pictures/logs").mkdir()
    for stray in ("logs/run.txt", f"{names[0]}/a.heic", "README", ".DS_Store"):
        Path("pictures", stray).touch()
    assert found(run, "--out out") == (1, "")
    status, _, err = run("verify out --trust")
    assert (status, "skipped 3 files" in err) == (0, True)


def test_a_missing_class_is_warned_of_and_an_empty_folder_holds_its_place(run):
    write(["a", None, "c", "d"])
    assert "3 class folders and 4 logits" in found(run)[1]
    Path("pictures/b").mkdir()
    accuracy, warning = found(run)
    assert (accuracy, "holds the place of class 1" in warning) == (1, True)


def test_too_many_folders_are_counted(run):
    write("abcd")
    shutil.copytree("pictures/a", "pictures/e")
    assert "5 class folders for 4 logits" in run(JOB)[2]


def test_numbers_that_fit_in_sorted_order_are_warned_of(run):
    write(["0", "003", "01", "2"])  # out of order as text, as 10 and 2 are
    assert "would be 100.0% with the folders numbered in sorted order" in found(run)[1]


def test_an_exif_rotation_is_warned_of(run):
    (exif := Image.Exif())[0x0112] = 6
    write("0123", exif=exif)
    assert "60 of the pictures have an EXIF rotation" in found(run)[1]


def test_moved_data_is_asked_for(run):
    write("0123")
    found(run, "--out out")
    Path("pictures").rename("elsewhere")
    for command in ("verify out --trust", "export out"):
        assert "new place with --data," in run(command)[2]
        assert run(f"{command} --data elsewhere")[0] == 0

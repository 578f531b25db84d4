"""Picture folders as people keep them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robfast
from robfast.data import vision
from robfast.data.class_folders import fitting_numbering, numberings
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


@pytest.mark.parametrize("missing", range(4))
def test_a_missing_class_is_refused_until_the_classes_are_named(run, missing):
    write([None if number == missing else name for number, name in enumerate("dcba")])
    for command in (JOB, JOB.replace("evaluate", "curve")):
        status, _, err = run(command)
        assert (status, "3 class folders and the model has 4 logits" in err) == (1, True)
    Path("names.txt").write_text("D\nC\nB\nA\n")
    assert found(run, "--class-names names.txt --out out")[0] == 1
    assert run("verify out --trust")[0] == 0
    Path("names.txt").write_text("Classes\nD\nC\nB\nA\n")
    assert "5 names and the model 4 classes" in run(f"{JOB} --class-names names.txt")[2]


def test_sorted_folders_may_be_declared_the_first_classes(run):
    write(["a", "b", "c", None])
    assert found(run, "--logits sorted") == (1, "")


def test_an_empty_folder_holds_its_place(run):
    write(["a", None, "c", "d"])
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


WORDNET = "n01440764", "n01484850", "n01494475", "n01498041"
WIDE = """
import torch, mine
class Wide(torch.nn.Module):
    def __init__(self, places, width):
        super().__init__()
        self.narrow, self.places, self.width = mine.build(), places, width
        self.narrow.load_state_dict(torch.load("w.pt"))
    def forward(self, x):
        logits = torch.full((len(x), self.width), 1e3)  # so an absent class always wins
        return logits.index_copy(1, torch.tensor(self.places), self.narrow(x))
def build(): return Wide(%s, %d)
"""
WIDE_JOB = JOB.replace("mine.py:build --weights w.pt", "wide.py:build")


def figures(run, line):
    status, out, err = run(line)
    assert status == 0, err
    return json.loads(out)["clean_accuracy"], json.loads(out)["robust_accuracy"]


def write_wide(names, width=1000):
    classes = vision.imagenet_classes()
    Path("wide.py").write_text(WIDE % ([classes[name] for name in names], width))


def test_wordnet_folders_fit_a_model_of_their_own_or_a_restricted_one(run):
    write(WORDNET)
    expected = figures(run, JOB)
    assert expected[0] == 1 > expected[1]
    write_wide(WORDNET)
    assert figures(run, WIDE_JOB) == (0, 0)
    assert figures(run, f"{WIDE_JOB} --logits present --out out") == expected
    assert run("verify out --trust")[0] == run("verify out --trust --data pictures")[0] == 0
    assert "another job" in run(f"{WIDE_JOB} --out out")[2]
    write_wide(WORDNET, 1001)
    assert "the model has 1001 logits" in run(WIDE_JOB)[2]


@pytest.mark.slow
@pytest.mark.parametrize("letter", "ar")
def test_imagenet_a_and_r_restrict_the_model(tmp_path, letter):
    timm = pytest.importorskip("timm")
    names = (Path(timm.__file__).parent / f"data/_info/imagenet_{letter}_synsets.txt").read_text()
    pictures = {name: [tmp_path] for name in sorted(names.split())}
    candidates = numberings(pictures, None, None)
    indices = (Path(timm.__file__).parent / f"data/_info/imagenet_{letter}_indices.txt").read_text()
    folders = candidates[fitting_numbering(candidates, {1000})]
    assert list(folders.kept_logits) == sorted(map(int, indices.split()))
    assert list(folders.labels.values()) == list(range(200))
    assert candidates[fitting_numbering(candidates, {200})].kept_logits == ()


def test_tiny_imagenets_validation_set_is_labelled_by_its_table(run):
    write(WORDNET)
    files = sorted(Path("pictures").glob("*/*.png"))
    Path("val/images").mkdir(parents=True)
    rows = [f"{file.name}\t{file.parent.name}\t0\t0\t3\t3" for file in files]
    Path("val/val_annotations.txt").write_text("\n".join(rows))
    for file in files:
        shutil.copy(file, "val/images")
    assert figures(run, JOB.replace("pictures", "val")) == figures(run, JOB)


def test_bicubic_resizing_is_pillows_and_part_of_the_job(run):
    write("0123")
    side = IMAGES.shape[-1]
    for path in Path("pictures").glob("*/*.png"):
        Image.open(path).resize((2 * side + 1, 2 * side + 1), Image.Resampling.NEAREST).save(path)
    found(run, f"--resize {side} --interpolation bicubic --out out")
    first = Image.open(min(Path("pictures/0").iterdir()))
    expected = np.array(first.resize((side, side), Image.Resampling.BICUBIC))
    clean = robfast.load("out")._source().read([0])[0, 0]
    assert np.array_equal((255 * clean).round(), expected)
    assert run("verify out --trust")[0] == run("verify out --trust --data pictures")[0] == 0
    assert "another job" in run(f"{JOB} --resize {side} --out out")[2]
    assert "needs --resize" in run(f"{JOB} --interpolation bicubic")[2]


def test_an_image_folder_with_a_missing_class_is_refused(run):
    from torchvision import datasets, transforms

    write(["a", None, "c", "d"])
    grey = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    dataset = datasets.ImageFolder("pictures", grey)
    model = toys.linear()[0]
    with pytest.raises(robfast.InputError, match="3 class folders and the model 4 logits"):
        robfast.evaluate(model, dataset, eps=0.01)
    dataset.target_transform = [0, 2, 3].__getitem__
    assert robfast.evaluate(model, dataset, eps=0.01).clean_accuracy == 1


def test_a_channels_last_model_has_its_logits_counted(run):
    write(["a", None, "c", "d"])
    Path("last.py").write_text(
        "import mine\n"
        "def build():\n"
        "    model = mine.build()\n"
        "    return lambda x: model(x.movedim(3, 1)[:, :, range(x.shape[2])])\n"
    )
    line = WIDE_JOB.replace("wide", "last")
    assert "3 class folders and the model has 4" in run(f"{line} --model-layout nhwc")[2]

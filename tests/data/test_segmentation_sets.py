"""Segmentation data as it is published, and the numbering of its maps."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from robfast import InputError
from robfast.core.workers import Workers
from robfast.data.checks import as_pair
from robfast.data.recipe import DataRecipe
from robfast.data.text_files import read_label_table

pytest.importorskip("torchvision")

# A pixel of brightness 10 k is of class k.
MODEL = """
import torch
def build(classes=19):
    levels = 10 * torch.arange(classes).view(-1, 1, 1)
    return lambda x: -(255 * x[:, :1] - levels).abs()
def raw(): return build(34)
"""
JOB = "evaluate shades.py:build --task segmentation --attack fgsm --eps 1/255 --data set"


def save(path, row, palette=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(np.array([row, row], np.uint8))
    if palette:
        picture.putpalette(palette)
    picture.save(path)


def labels(folder, **options):
    source = DataRecipe(path=str(folder), task="segmentation", **options).open(Workers())
    return source.annotations[:, 0].tolist()


def test_pascal_voc_is_read_by_split(tmp_path):
    for number in range(4):
        save(tmp_path / f"JPEGImages/2007_00000{number}.jpg", [0, 0])
    for number in range(3):
        save(tmp_path / f"SegmentationClass/2007_00000{number}.png", [number, 255])
    (tmp_path / "Annotations").mkdir()
    (lists := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "val.txt").write_text("2007_000002\r\n2007_000000\r\n\r\n")
    (lists / "train.txt").write_text("2007_000001\n")
    assert labels(tmp_path) == [[2, 255], [0, 255]]
    assert labels(tmp_path, split="train") == [[1, 255]]
    with pytest.raises(InputError, match="--split, as one of train, val, all"):
        labels(tmp_path, split="test")


def write_cityscapes(root, kind, row):
    for split in ("train", "val"):
        stem = f"{split}/ulm/ulm_000000_000019"
        save(root / f"leftImg8bit/{stem}_leftImg8bit.png", [0, 130, 180, 50])
        save(root / f"gtFine/{stem}_gtFine_{kind}.png", row)
        save(root / f"gtFine/{stem}_gtFine_instanceIds.png", [1, 1, 1, 1])


def test_cityscapes_ids_become_train_ids(run):
    Path("shades.py").write_text(MODEL)
    write_cityscapes(Path("set"), "labelIds", [7, 26, 33, 4])
    assert labels("set") == [[0, 13, 18, 255]]
    status, out, err = run(f"{JOB} --out out --plot maps.png")
    assert status == 0, err
    assert "IoU 13 100.00% clean, 100.00% attacked car" in " ".join(out.split())
    assert run("verify out --trust")[0] == 0
    assert "another job" in run(f"{JOB} --out out --label-map none".replace("build", "raw"))[2]
    assert "--label-map none" in run(JOB.replace("build", "raw"))[2]
    write_cityscapes(Path("set"), "labelTrainIds", [0, 13, 18, 19])
    assert labels("set") == [[0, 13, 18, 19]]
    assert labels("set", label_map="cityscapes") == [[0, 13, 18, 255]]


def test_ade20k_is_lowered_once(tmp_path):
    for split, name in (("training", "ADE_train_00000001"), ("validation", "ADE_val_00000001")):
        save(tmp_path / f"images/{split}/{name}.jpg", [0, 0, 0])
        save(tmp_path / f"annotations/{split}/{name}.png", [0, 1, 150])
    assert labels(tmp_path) == labels(tmp_path, reduces_labels=True) == [[255, 0, 149]]
    older = DataRecipe.stored({"path": str(tmp_path), "task": "segmentation"})
    assert older.open(Workers()).annotations[:, 0].tolist() == [[0, 1, 150]] * 2
    save(tmp_path / "annotations/validation/ADE_val_00000001.png", [255, 0, 149])
    assert labels(tmp_path) == labels(tmp_path, reduces_labels=True) == [[255, 0, 149]]


def test_a_model_that_reduces_labels_gets_them_lowered(tmp_path):
    save(tmp_path / "images/a.png", [0, 0])
    for row, is_clear in (([0, 3], True), ([255, 3], False)):
        save(tmp_path / "masks/a.png", row)
        np.savez(tmp_path / "a.npz", images=np.zeros((1, 3, 2, 2), "uint8"), labels=[[row, row]])
        for path in (tmp_path, tmp_path / "a.npz"):
            assert labels(path, reduces_labels=True, label_map="none") == [row]
            if is_clear:
                assert labels(path, reduces_labels=True) == [[255, 2]]
            else:
                with pytest.raises(InputError, match="--label-map none"):
                    labels(path, reduces_labels=True)


def test_a_mapping_of_ones_own_is_part_of_the_job(run):
    Path("shades.py").write_text(MODEL)
    save("set/images/a.png", [0, 10, 20])
    save("set/masks/a.png", [50, 100, 255])
    Path("map.csv").write_text("value,class\n50,0\n100,1\n")
    job = f"{JOB} --label-map map.csv --out out --json"
    assert json.loads(run(job)[1])["metrics"]["iou"]["clean"] == {"0": 1, "1": 1}
    Path("set").rename("moved")
    assert run("verify out --trust --data moved")[0] == 0
    Path("moved").rename("set")
    Path("map.csv").write_text("50,1\n100,0\n")
    assert "another job" in run(job)[2]
    assert "not the images and labels" in run("verify out --trust")[2]
    Path("map.csv").write_text("50,1\n")
    assert "value 100, to which --label-map gives no class" in run(job)[2]


def test_colours_may_be_mapped(tmp_path):
    save(tmp_path / "images/a.png", [0, 0])
    save(tmp_path / "masks/a.png", [0, 1], palette=[128, 64, 128, 0, 0, 142])
    (tmp_path / "map.csv").write_text("#804080,3\n#00008E,1\n")
    assert labels(tmp_path, label_map=str(tmp_path / "map.csv")) == [[3, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "7,0\n8,1",
        "7.0e+00 0.0e+00\n8.0e+00 1.0e+00",
        "\ufeffMy map\r\nClass;Value;name\r\n;;\r\n0;7;road\r\n1;8;side walk",
        "7  0\n8\t1",
    ],
)
def test_a_table_is_read_as_it_is_typed(tmp_path, text):
    (tmp_path / "map").write_text(text, "utf-8")
    assert read_label_table(tmp_path / "map") == {7: 0, 8: 1}


@pytest.mark.parametrize("text", ["to,from\n0,7", "7,0\n7,1", "7,0,1", "7,0.5", "value,class"])
def test_an_unclear_table_is_refused(tmp_path, text):
    (tmp_path / "map").write_text(text)
    with pytest.raises(InputError, match="map"):
        read_label_table(tmp_path / "map")


def greys(*levels):
    return [level for level in levels for _ in range(3)]


def test_a_palette_gives_indices_or_greys_or_is_refused(tmp_path):
    save(tmp_path / "images/a.png", [0, 0])
    save(gif := tmp_path / "masks/a.gif", [2, 5])
    assert labels(tmp_path) == [[2, 5]]
    with Image.open(gif) as label:
        assert as_pair((np.zeros(1), label))[1][0].tolist() == [2, 5]
    save(gif, [2, 5], palette=list(range(30)))  # Pillow renumbers these
    with pytest.raises(InputError, match="renumbered"):
        labels(tmp_path)
    gif.unlink()
    save(png := tmp_path / "masks/a.png", [0, 1], palette=greys(0, 40, 80))
    assert labels(tmp_path) == [[0, 1]]
    save(png, [0, 1], palette=greys(2, 5))
    with pytest.raises(InputError, match="--palette greys"):
        labels(tmp_path)
    assert labels(tmp_path, palette="greys") == [[2, 5]]
    assert labels(tmp_path, palette="indices") == [[0, 1]]
    save(tmp_path / "images/b.png", [0, 0])
    save(tmp_path / "masks/b.png", [0, 1], palette=greys(2, 4))
    assert labels(tmp_path) == [[2, 5], [2, 4]]

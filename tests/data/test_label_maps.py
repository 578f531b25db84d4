"""Label maps, and data without labels."""

import numpy as np
import pytest
import torch
from PIL import Image

from robfast import InputError
from robfast.core.workers import Workers
from robfast.data.recipe import DataRecipe

pytest.importorskip("torchvision")

CLASSES = np.random.default_rng(0).choice([0, 7, 200], (3, 5)).repeat(8, 0).repeat(8, 1)
GREY = Image.fromarray(CLASSES.astype(np.uint8))
PALETTE = GREY.copy()
PALETTE.putpalette(bytes(range(256))[::-1] * 3)


def save(path, picture):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def opened(folder, task="segmentation", **options):
    return DataRecipe(path=str(folder), task=task, **options).open(Workers())


@pytest.mark.parametrize(
    ("stored", "factor"),
    [
        (GREY, 1),
        (PALETTE, 1),
        (GREY.convert("RGB"), 1),
        (Image.fromarray((300 * CLASSES).astype(np.uint16)), 300),
    ],
)
def test_a_map_keeps_its_numbers_and_stays_aligned(tmp_path, stored, factor):
    save(tmp_path / "JPEGImages/Street.png", GREY)
    save(tmp_path / "segmentationclass/street.PNG", stored)
    assert np.array_equal(opened(tmp_path).annotations[0], factor * CLASSES)
    small = opened(tmp_path, resize=17, crop=14)
    assert set(small.annotations.unique().tolist()) <= {0, 7 * factor, 200 * factor}
    shades = (255 * small.read([0])[0, 0]).round()
    is_unblended = (shades == 0) | (shades == 200)
    assert torch.equal(small.annotations[0][is_unblended], factor * shades[is_unblended])


def test_maps_may_be_elsewhere_and_in_subfolders(tmp_path):
    for number, town in enumerate("ab"):
        save(tmp_path / f"p/{town}/0.jpg", GREY)
        save(tmp_path / f"truth/{town}/0.png", Image.new("L", GREY.size, number))
    source = opened(tmp_path / "p", labels=str(tmp_path / "truth"))
    assert source.annotations[:, 0, 0].tolist() == [0, 1]
    assert opened(tmp_path / "p", "embedding").annotations.shape == (2, 0)


@pytest.mark.parametrize(
    ("name", "stored", "crop", "words"),
    [
        ("masks/a.png", Image.new("RGB", GREY.size, "red"), None, "map of colours"),
        ("masks/a.png", GREY.resize((8, 8)), None, "is 8 × 8 and its picture 40 × 24"),
        ("masks/b.png", GREY, None, "named a.png"),
        ("truth/a.png", GREY, None, "--labels"),
        ("masks/a.png", GREY, 32, "--crop 32 is larger"),
    ],
)
def test_a_bad_map_is_refused(tmp_path, name, stored, crop, words):
    save(tmp_path / "images/a.png", GREY)
    save(tmp_path / name, stored)
    with pytest.raises(InputError, match=words):
        opened(tmp_path, crop=crop)


def test_a_file_has_labels_of_any_shape_or_none(tmp_path):
    images, labels, path = torch.rand(4, 3, 5, 5), torch.rand(4, 2, 3), tmp_path / "a.pt"
    torch.save((images, labels), path)
    assert torch.equal(opened(path, "regression", n=3).annotations, labels[:3])
    for stored in images, {"Images": images}, (images, torch.arange(4)):
        torch.save(stored, path)
        assert opened(path, "embedding", n=3).annotations.shape == (3, 0)
    np.savez(tmp_path / "a.npz", images=images, masks=labels)
    with pytest.raises(InputError, match="named images and labels"):
        opened(tmp_path / "a.npz")

import json
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

import robfast
from robfast import InputError
from robfast.core.workers import Workers
from robfast.data.recipe import DataRecipe
from tests import toys

MODEL, IMAGES, LABELS = toys.wavy()
DATASET = TensorDataset(IMAGES, LABELS)


class Changed(Subset):
    def __init__(self, change):
        super().__init__(DATASET, range(len(DATASET)))
        self.change = change

    def __getitem__(self, index):
        return self.change(index, IMAGES[index]), int(LABELS[index])

    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("data", [DATASET, DataLoader(DATASET, 5, shuffle=True), list(DATASET)])
def test_a_data_set_is_the_same_job_as_its_tensors(data, tmp_path):
    expected = robfast.evaluate(MODEL, IMAGES, LABELS, 0.02, out=tmp_path)
    state = torch.get_rng_state()
    assert torch.equal(robfast.evaluate(MODEL, data, eps=0.02).adversarial, expected.adversarial)
    assert torch.equal(state, torch.get_rng_state())
    assert robfast.evaluate(MODEL, data, eps=0.02, out=tmp_path).summary() == expected.summary()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter(DATASET), "not an iterator"),
        (DataLoader(DATASET, 4, sampler=RandomSampler(DATASET, True)), "random sampler"),
        (
            DataLoader(Changed(lambda _, x: x * torch.rand(())), 4, drop_last=True),
            "random transform",
        ),
        ([{"photo": IMAGES[0], "label": 0}], r"keys \['photo', 'label'\]; call its image"),
        (Changed(lambda _, x: x.flip(2) if torch.rand(()) < 1e-9 else x), "random transform"),
        (
            Changed(lambda i, x: x * np.random.default_rng().random() if i == 9 else x),
            "image 9 changed",
        ),
        (Changed(lambda i, x: x[:, :2] if i == 9 else x), "image 9 has shape"),
        (Changed(lambda _, x: x - 0.5), "normalised"),
        (IMAGES, "give labels"),
        ([], "empty"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(InputError, match=message):
        robfast.evaluate(MODEL, data)


def write_picture(path, level, size=(8, 6), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("PIL.Image").new("L", size, level).convert(mode).save(path, "PNG")


def opened(**recipe):
    pytest.importorskip("torchvision")
    source = DataRecipe(**recipe).open(Workers())
    levels = (255 * source.read(range(len(source))).flatten(1)[:, 0]).round().int().tolist()
    return tuple(source.shape), levels, source.labels.tolist()


def test_an_image_folder_with_numbered_classes(tmp_path):
    write_picture(tmp_path / "10" / "a.PNG", 1, mode="L")
    write_picture(tmp_path / "2" / "b.png", 2, size=(12, 9))
    (tmp_path / "2" / "notes.txt").touch()
    (tmp_path / "2" / "._b.png").touch()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    assert opened(path=str(tmp_path), resize=6, crop=4, grey=True) == ((1, 4, 4), [1, 2], [10, 2])
    with pytest.raises(InputError, match="resize and crop"):
        opened(path=str(tmp_path))


def test_imagenet_keeps_robustbenchs_order_and_the_full_class_numbers(tmp_path, monkeypatch):
    helpers = tmp_path / "robustbench" / "helper_files"
    helpers.mkdir(parents=True)
    (helpers.parent / "__init__.py").write_text("raise ImportError")
    (helpers / "imagenet_test_image_ids.txt").write_text(
        "n00000009/b.JPEG\nn00000004/a.JPEG\nn00000001/c.JPEG\n"
    )
    classes = {"n00000001": 0, "n00000004": 3, "n00000009": 8}
    (helpers / "imagenet_class_to_id_map.json").write_text(json.dumps(classes))
    monkeypatch.delitem(sys.modules, "robustbench", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    write_picture(tmp_path / "val" / "n00000009" / "b.JPEG", 7)
    write_picture(tmp_path / "val" / "n00000004" / "a.JPEG", 5)
    assert opened(dataset="imagenet", path=str(tmp_path), n=2) == ((3, 224, 224), [7, 5], [8, 3])
    assert opened(path=str(tmp_path / "val"))[2] == [3, 8]
    with pytest.raises(
        InputError, match=r"1 of the 3 ImageNet images are missing, as is .*c\.JPEG"
    ):
        opened(dataset="imagenet", path=str(tmp_path))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_in_its_real_layout(tmp_path, cifar, name):
    with pytest.raises(InputError, match=r"unpack https.* so that .*cifar-10.* exists"):
        opened(dataset=name, path=str(tmp_path))
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), np.uint8))
    cifar(tmp_path, pixels, [4, 0, 9], name)
    source = DataRecipe(name, str(tmp_path), n=2).open(Workers())
    assert torch.equal(source.read([0, 1]), pixels[:2] / 255)
    assert source.labels.tolist() == [4, 0]

import csv
import json
import shutil
import sys
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import robfast
from robfast.catalog import published, zoo
from robfast.compat import benchmark
from robfast.data import vision
from robfast.data.corrupted import KINDS, KINDS_3D, SEVERITIES, open_corrupted

MODEL = """
import torch
from torch import nn

def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 10))

def other():
    return build(1)
"""


def tiny():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 10))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """CIFAR's files with images of two pixels, and ImageNet's first three pictures."""
    root, random = tmp_path_factory.mktemp("corrupted"), np.random.default_rng(0)
    (cifar := root / "CIFAR-10-C").mkdir()
    np.save(cifar / "labels.npy", np.tile(random.integers(10, size=10_000, dtype=np.uint8), 5))
    for kind in KINDS:
        np.save(cifar / f"{kind}.npy", random.integers(256, size=(50_000, 1, 2, 3), dtype=np.uint8))
    (root / "CIFAR-100-C").symlink_to(cifar)
    names = vision.robustbench_file("imagenet_test_image_ids.txt").split()[:3]
    for folder, kinds in (("ImageNet-C", KINDS), ("ImageNet-3DCC", KINDS_3D)):
        for kind, severity, name in product(kinds, SEVERITIES, names):
            (path := root / folder / kind / str(severity) / name).parent.mkdir(parents=True)
            Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8)).save(path)
    return root


@pytest.fixture
def theirs(monkeypatch):
    """RobustBench's loaders. They find their list of images through a module that is gone."""
    folder = Path(zoo.package().__file__).parent
    finder = SimpleNamespace(resource_filename=lambda _, name: folder / name)
    monkeypatch.setitem(sys.modules, "pkg_resources", finder)
    return import_module("robustbench.data")


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["cifar10", "cifar100"])
def test_cifar_accuracies_are_those_on_robustbenchs_samples(data, theirs, dataset):
    model, load = tiny().train(), getattr(theirs, f"load_{dataset}c")
    result, expected = robfast.corruptions(model, dataset, data, n=40, batch_size=16), {}
    for kind, severity in product(theirs.CORRUPTIONS, SEVERITIES):
        images, labels = load(40, severity, data, corruptions=[kind])
        expected[kind, severity] = int((model(images).argmax(1) == labels).sum()) / 40
    assert {(k, s): a for k, row in result.accuracies.items() for s, a in row.items()} == expected
    assert result.accuracy == pytest.approx(np.mean([*expected.values()]))
    assert (result.mce, model.training) == (None, True)
    assert torch.equal(open_corrupted(dataset, data, 40, False).source(kind, 5).whole(), images)


@pytest.mark.slow
@pytest.mark.parametrize(("three_d", "kind"), [(False, "fog"), (True, "flash")])
def test_imagenet_samples_are_robustbenchs(data, theirs, monkeypatch, three_d, kind):
    ours = open_corrupted("imagenet", data, 3, three_d)
    for name in vision.imagenet_classes():  # their loader numbers the folders
        (ours.folder / kind / "4" / name).mkdir(exist_ok=True)
    loader = torch.utils.data.DataLoader  # its workers would read beyond the first batch
    monkeypatch.setattr(
        theirs.data, "DataLoader", lambda files, **given: loader(files, given["batch_size"])
    )
    load = theirs.load_imagenet3dcc if three_d else theirs.load_imagenetc
    images, labels = load(3, 4, data, False, [kind], theirs.PREPROCESSINGS["Res224"])
    assert torch.equal(ours.source(kind, 4).whole(), images)
    assert torch.equal(ours.labels, labels)
    assert {*ours.suite.kinds} == {*(theirs.CORRUPTIONS_3DCC if three_d else theirs.CORRUPTIONS)}


@pytest.mark.slow
def test_mce_divides_each_kinds_error_by_alexnets(data):
    label = int(open_corrupted("imagenet", data, 1, True).labels)

    def constant(images):
        return nn.functional.one_hot(torch.full([len(images)], label), 1000).float()

    result = robfast.corruptions(constant, "imagenet", data, n=2, three_d=True)
    assert (result.data, result.accuracy) == ("ImageNet-3DCC", 0.5)
    assert result.mce == pytest.approx(np.mean([0.5 / error for error in KINDS_3D.values()]))


def test_a_models_published_errors_give_its_published_mce():
    errors = [0.55204, 0.54384, 0.56296, 0.51944, 0.64868, 0.46364, 0.5046, 0.60508, 0.5756]
    errors += [0.52836, 0.30816, 0.48688, 0.4794, 0.42448, 0.39756]
    errors_3d = [0.36388, 0.42096, 0.50876, 0.37692, 0.58588, 0.52364, 0.33752, 0.2826, 0.54424]
    errors_3d += [0.4912, 0.5664, 0.58028]
    figures = published.corruption_figures()["imagenet/corruptions/Hendrycks2020AugMix"]
    for own, kinds, mce in ((errors, KINDS, figures.mce), (errors_3d, KINDS_3D, figures.mce_3d)):
        assert round(100 * np.divide(own, [*kinds.values()]).mean(), 2) == mce


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is cut short"),
        (lambda path: path.write_bytes(b""), "is cut short"),
        (lambda path: np.save(path, np.load(path)[:10_000]), "has uint8 of shape"),
    ],
)
def test_a_bad_file_is_named_before_the_model_runs(data, tmp_path, damage, message):
    damage(shutil.copytree(data / "CIFAR-10-C", tmp_path / "CIFAR-10-C") / "pixelate.npy")
    with pytest.raises(robfast.InputError, match=f"pixelate.npy {message}.*into {tmp_path}"):
        robfast.corruptions(pytest.fail, "cifar10", tmp_path)


def test_a_missing_picture_is_named(data):
    with pytest.raises(robfast.InputError, match=r"gaussian_noise/1/n.*JPEG is missing"):
        robfast.corruptions(pytest.fail, "imagenet", data, n=4)


def test_the_command_and_the_leaderboard(run, data, monkeypatch):
    Path("net.py").write_text(MODEL)
    result = robfast.corruptions(tiny(), "cifar10", data, n=20)
    where = f"--dataset cifar10 --data-dir {data} -n 20"
    assert (
        result.summary().items()
        <= json.loads(run(f"corruptions net.py:build {where} --json")[1]).items()
    )
    assert f"{result.accuracy:.2%}" in run(f"corruptions net.py:build {where}")[1]
    line = f"leaderboard net.py:other net.py:absent net.py:build --norm corruptions {where}"
    status, out, err = run(line)
    assert (status, "1 of 3 models failed" in err) == (1, True)
    rows = [*csv.DictReader(Path("leaderboard/corruptions.csv").read_text().splitlines())]
    assert [row["rank"] for row in rows] == ["1", "2"]
    assert {r["model"]: float(r["accuracy"]) for r in rows}["net.py:build"] == result.accuracy
    monkeypatch.setattr("robfast.reports.corruptions.measure", pytest.fail)
    assert run(line)[1] == out


@pytest.mark.slow
def test_a_zoo_member_is_shown_beside_its_published_figure(run, data):
    name, utils = "Kireev2021Effectiveness_RLAT", zoo.package()
    listed = {
        f"{dataset.value}/corruptions/{name}"
        for dataset, zoos in utils.all_models.items()
        for name in zoos[utils.ThreatModel.corruptions]
    }
    assert listed == {*published.corruption_figures()}
    (path := Path(f"models/cifar10/corruptions/{name}.pt")).parent.mkdir(parents=True)
    torch.save({"last": tiny().state_dict()}, path)
    members = utils.all_models[utils.BenchmarkDataset.cifar_10][utils.ThreatModel.corruptions]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(members[name], "model", tiny)
        line = f"--data-dir {data} --batch-size 10000"
        assert "published" not in run(f"corruptions {name} {line} -n 9")[1]
        assert "84.10" in run(f"leaderboard models --norm corruptions {line}")[1]
    assert "robfast corruptions" in run(f"evaluate cifar10/corruptions/{name}")[2]


def test_the_corruption_zoo_is_listed_only_if_asked_for(run):
    assert run("models 'hendrycks2020augmix' --norm corruptions_3d")[1].split()[-4:] == [
        *("imagenet/corruptions/Hendrycks2020AugMix", "77.34", "53.48", "64.64")
    ]
    assert "corruptions" not in run("models --json")[1]


@pytest.mark.slow
def test_the_drop_in(data, cifar, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), tiny())
    images = torch.randint(256, (4, 3, 32, 32)).byte()
    labels = model(images / 255).argmax(1).tolist()
    cifar(tmp_path / "data", images, [*labels[:3], (labels[3] + 1) % 10])
    figures = benchmark(model, 4, "cifar10", "corruptions", True, "mine", "data", data)
    assert figures == (0.75, robfast.corruptions(model, "cifar10", data, n=4).accuracy)
    entry = json.loads(Path("model_info/cifar10/corruptions/mine.json").read_text())
    assert entry["corruptions_acc"] == str(round(100 * figures[1], 2))


def test_the_leaderboard_measures_an_edited_model_again(run, data):
    line = f"leaderboard net.py:build --norm corruptions --dataset cifar10 --data-dir {data} -n 20"
    found = []
    for code in (MODEL, MODEL.replace("10))", "10), nn.Threshold(9, 0))")):
        Path("net.py").write_text(code)
        assert run(line)[0] == 0
        found.append(json.loads(Path("leaderboard/corruptions.json").read_text())["models"][0])
    assert found[0]["accuracies"] != found[1]["accuracies"]


def test_the_sets_own_folder_is_taken_and_chance_gets_a_warning(data):
    with pytest.warns(robfast.RobfastWarning, match="chance is 10.0%"):
        robfast.corruptions(tiny(), "cifar10", data / "CIFAR-10-C", n=200)

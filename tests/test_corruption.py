import csv
import json
import re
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
from robfast.pipeline import corruptions as stages
from robfast.reports.tables import read_report

# Most models here are at chance.
pytestmark = pytest.mark.filterwarnings("ignore::robfast.RobfastWarning")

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
def test_mce_divides_each_kinds_error_by_alexnets(data, tmp_path):
    label = int(open_corrupted("imagenet", data, 1, True).labels)

    def constant(images):
        return nn.functional.one_hot(torch.full([len(images)], label), 1000).float()

    result = robfast.corruptions(constant, "imagenet", data, n=2, three_d=True, out=tmp_path)
    assert (result.data, result.accuracy) == ("ImageNet-3DCC", 0.5)
    assert robfast.load(tmp_path) == result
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


@pytest.mark.slow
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
    monkeypatch.setattr(stages, "count_correct", pytest.fail)
    assert run(line)[1] == out
    assert "chance is 10.0%" in out
    assert f"{100 * result.accuracy:.2f}" in run("report leaderboard")[1]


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


@pytest.mark.slow
def test_a_board_keeps_earlier_models_and_refuses_an_edited_one(run, data):
    Path("net.py").write_text(MODEL)
    Path("list.toml").write_text('[[models]]\nname = "=1+1"\nmodel = "net.py:other"\n')
    options = f"--norm corruptions --dataset cifar10 --data-dir {data} -n 20"
    assert run(f"leaderboard net.py:build {options}")[0] == 0
    assert run(f"leaderboard list.toml {options}")[0] == 0
    table = Path("leaderboard/corruptions.csv").read_text()
    assert {row["model"] for row in csv.DictReader(table.splitlines())} == {"net.py:build", "'=1+1"}
    Path("net.py").write_text(MODEL.replace("10))", "10), nn.Threshold(9, 0))"))
    status, _, errors = run(f"leaderboard net.py:build {options}")
    assert (status, "another model" in errors) == (1, True)
    assert Path("leaderboard/corruptions.csv").read_text() == table


@pytest.mark.slow
def test_attacks_and_corruptions_share_a_board_but_no_table(run, data):
    Path("net.py").write_text(MODEL)
    where = f"--dataset cifar10 --data-dir {data} -n 20"
    assert run(f"corruptions net.py:build {where} --out board/a")[0] == 0
    attack = "evaluate mine.py:build --weights w.pt --data test.npz -n 4 --attack fgsm --out board"
    assert run(f"{attack}/b")[0] == 0
    assert run("report board")[0] == 0
    corrupted, attacked = json.loads(Path("board/report.json").read_text())["models"]
    assert corrupted["accuracy"] == pytest.approx(100 * robfast.load("board/a").accuracy, abs=1e-4)
    assert (corrupted["rank"], attacked["rank"]) == (1, 1)
    assert "holds a corruption job" in run(f"{attack}/a")[2]
    assert "holds another job" in run(f"corruptions net.py:build {where} --out board/b")[2]


def interrupted(model, calls):
    def count(*_):
        nonlocal calls
        calls -= 1
        if calls == 0:
            raise KeyboardInterrupt

    model.register_forward_pre_hook(count)
    return model


@pytest.mark.parametrize("has_folder", [True, False])
def test_an_interrupted_job_resumes_where_it_was(data, tmp_path, capsys, has_folder):
    whole = robfast.corruptions(tiny(), "cifar10", data, n=9)
    out = tmp_path if has_folder else None
    with pytest.raises(KeyboardInterrupt):
        robfast.corruptions(interrupted(tiny(), 70), "cifar10", data, n=9, out=out)
    out = out or re.search("kept in (.*);", capsys.readouterr().err)[1]
    with pytest.raises(robfast.InputError, match=r"only \d\d of 75"):
        robfast.load(out)
    assert robfast.corruptions(interrupted(tiny(), 70), "cifar10", data, n=9, out=out) == whole
    assert robfast.load(out) == whole


def other_weights(job):
    nn.init.zeros_(job["model"][1].bias)


def other_code(job):
    job["model"].append(nn.Tanh())


def other_count(job):
    job["n"] += 1


def other_normalisation(job):
    job.update(mean=0.5, std=0.5)


def change_array(job, name, index):
    array = np.load(job["data_dir"] / f"{name}.npy")
    array[index] ^= 1
    np.save(job["data_dir"] / f"{name}.npy", array)


def other_pixel(job):
    change_array(job, "fog", (30_002, 0, 1, 2))


def other_label(job):
    change_array(job, "labels", 3)


def damaged_count(job):
    file = job["out"] / "records-corruptions.json"
    file.write_text(file.read_text().replace('"correct": 0', '"correct": 1', 1))


def damaged_header(job):
    file = job["out"] / "job.json"
    file.write_text(file.read_text().replace('"classes": 10', '"classes": 90', 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_weights, r"another job \(weights"),
        (other_code, "another model"),
        (other_count, "n 4 there, 5 here"),
        (other_normalisation, r"another job \(mean"),
        (other_pixel, "other images or labels of fog at severity 4"),
        (other_label, "other images or labels"),
        (damaged_count, "records-corruptions.json is damaged"),
        (damaged_header, "job.json is damaged"),
    ],
)
def test_a_folder_notices(data, tmp_path, change, message):
    copy = shutil.copytree(data / "CIFAR-10-C", tmp_path / "CIFAR-10-C")
    job = {"model": tiny(), "data_dir": copy, "n": 4, "out": tmp_path / "out"}
    robfast.corruptions(**job)
    change(job)
    before = {path: path.read_bytes() for path in job["out"].iterdir()}
    with pytest.raises(robfast.InputError, match=message):
        robfast.corruptions(**job)
    assert {path: path.read_bytes() for path in job["out"].iterdir()} == before


def late_rows_differ(images):
    """The checks on two or three images cannot see this."""
    logits = images.flatten(1).repeat(1, 2)[:, :10].clone()
    logits[8:, 0] += 5
    return logits


@pytest.mark.parametrize(
    "model", [nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), tiny()), late_rows_differ]
)
def test_a_model_that_depends_on_its_batch_is_refused(data, model):
    with pytest.raises(robfast.InputError, match="batch"):
        robfast.corruptions(model, "cifar10", data, n=20, batch_size=16)


def test_a_random_model_is_named_as_one_and_repeats(data, tmp_path):
    model = tiny()
    model.register_forward_hook(lambda _, __, logits: logits + torch.randn_like(logits))
    first = robfast.corruptions(model, "cifar10", data, n=9, out=tmp_path)
    torch.manual_seed(1)
    assert "random" in first.warnings[0]
    assert robfast.corruptions(model, "cifar10", data, n=9) == first
    assert robfast.corruptions(model, "cifar10", data, n=9, out=tmp_path) == first


def test_the_sets_own_folder_is_taken_and_chance_gets_a_warning(data):
    with pytest.warns(robfast.RobfastWarning, match="chance is 10.0%"):
        robfast.corruptions(tiny(), "cifar10", data / "CIFAR-10-C", n=200)


def test_chosen_parts_have_the_figures_of_the_whole(data, tmp_path):
    whole = robfast.corruptions(tiny(), "cifar10", data, n=40)
    options = {"n": 40, "out": tmp_path}
    few = robfast.corruptions(
        tiny(), "cifar10", data, kinds=["Fog", "shot-noise"], severities=[5, 2], **options
    )
    kinds = "shot_noise", "fog"
    assert few.accuracies == {k: {s: whole.accuracies[k][s] for s in (2, 5)} for k in kinds}
    assert robfast.load(tmp_path) == few
    with pytest.raises(robfast.InputError, match="kinds shot_noise, fog there, all here"):
        robfast.corruptions(tiny(), "cifar10", data, **options)
    with pytest.raises(robfast.InputError, match="no severity '6'"):
        robfast.corruptions(tiny(), "cifar10", data, severities=6)


def write_own_set(folder, as_pictures, seed=0):
    """Returns the accuracies of `tiny`."""
    random, accuracies = np.random.default_rng(seed), {}
    labels = np.arange(20) // 2
    folder.mkdir(parents=True)
    for kind in ("dust", "rain"):
        images = random.integers(256, size=(3, 20, 1, 2, 3), dtype=np.uint8)
        accuracies[kind] = {}
        for severity, batch in enumerate(images, 1):
            chosen = tiny()(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255).argmax(1).numpy()
            accuracies[kind][severity] = int((chosen == labels).sum()) / 20
            for number, image in enumerate(batch if as_pictures else ()):
                path = folder / f"{kind}/{severity}/class{labels[number]}/{number}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(path)
        if not as_pictures:
            np.save(folder / f"{kind}.npy", np.concatenate(images))
            np.save(folder / "labels.npy", labels)
    return accuracies


@pytest.mark.parametrize("as_pictures", [False, True])
def test_a_set_of_ones_own(tmp_path, as_pictures):
    expected = write_own_set(tmp_path / "mine", as_pictures)
    result = robfast.corruptions(tiny(), data=tmp_path / "mine", out=tmp_path / "out")
    assert (result.data, result.accuracies, result.mce) == ("mine", expected, None)
    assert robfast.load(tmp_path / "out") == result
    if as_pictures:
        for folder in list(tmp_path.glob("mine/*/*/class3")):
            shutil.rmtree(folder)
    else:
        np.save(tmp_path / "mine/labels.npy", np.tile(np.arange(20) // 2, 3))
    with pytest.raises(robfast.InputError, match=r"9 class folders|does not show the severities"):
        robfast.corruptions(tiny(), data=tmp_path / "mine")


def test_unlike_choices_and_sets_share_no_table(run, data):
    Path("nets.py").write_text(MODEL)
    board = "leaderboard nets.py:build --norm corruptions --out board -n 20"
    standard = f"--dataset cifar10 --data-dir {data} --kinds fog"
    write_own_set(Path("a/mine"), as_pictures=False)
    write_own_set(Path("b/mine"), as_pictures=False, seed=1)
    for options in (standard, f"{standard} --severities 1,2", "--data a/mine"):
        status, _, err = run(f"{board} {options}")
        assert status == 0, err
    assert run("corruptions nets.py:other --data b/mine --out board/other")[0] == 0
    assert [len(table.rows) for table in read_report(Path("board")).tables] == [1, 1, 1, 1]


def test_a_model_may_take_its_channels_last(data):
    first = tiny()
    expected = robfast.corruptions(first, "cifar10", data, n=20).accuracies
    last = robfast.corruptions(
        lambda x: first(x.movedim(-1, 1)), "cifar10", data, n=20, layout="nhwc"
    )
    assert last.accuracies == expected

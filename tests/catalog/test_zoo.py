"""RobustBench's zoo, with random weights in its real layout. Nothing downloads."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from robfast import InputError
from robfast.catalog import published, zoo
from robfast.data.vision import Sizing
from robfast.store.folder import Folder

NAME = "cifar10/Ding2020MMA"
QUICK = "--eps 0 --json"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    pytest.importorskip("timm")

    def refuse(*_):
        raise ConnectionError("no connection")

    monkeypatch.setattr(zoo.package(), "download_gdrive_new", refuse)


def small():
    return nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))


@pytest.fixture
def member(request, run, cifar, tmp_path, monkeypatch):
    """A member whose weights and data are in place, and whose published clean accuracy is right.
    A small network stands in for its architecture, unless the test asks for the real one."""
    found = published.zoo()[NAME]
    if getattr(request, "param", "small") == "small":
        utils = zoo.package()
        zoos = utils.all_models[utils.BenchmarkDataset.cifar_10]
        for norm in (utils.ThreatModel.Linf, utils.ThreatModel.L2):
            monkeypatch.setitem(zoos[norm][found.name], "model", small)
    torch.manual_seed(0)
    model, images = zoo.listing(found)["model"]().eval(), torch.randint(256, (4, 3, 32, 32)).byte()
    labels = model(images / 255).argmax(1).tolist()
    cifar(tmp_path / "data", images, [*labels[:3], (labels[3] + 1) % 10])
    (path := Path("models/cifar10/Linf/Ding2020MMA.pt")).parent.mkdir(parents=True)
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, path)
    monkeypatch.setitem(published.zoo(), NAME, found._replace(clean=75, eps="1/255", autoattack=0))
    return path


def test_the_table_lists_the_packages_zoo(run):
    utils = zoo.package()
    names = {
        f"{dataset.value}/{threat.value}/{name}"
        for dataset, zoos in utils.all_models.items()
        for threat in (utils.ThreatModel.Linf, utils.ThreatModel.L2)
        for name in zoos.get(threat, ())
    }
    assert {member.exact_name for member in published.zoo().values()} == names
    assert published.zoo()["cifar10/Kang2021Stable"][4:7] == (93.73, 71.28, 64.2)
    assert run("models 'zhang2019theo*'")[1].split()[-5:] == [
        *("cifar10/Zhang2019Theoretically", "0.031", "84.92", "53.08", "53.08")
    ]


def test_a_name_brings_its_eps_and_data_and_can_be_verified(run, member):
    status, out, err = run("evaluate ding2020mma --attack pgd --tune off --out a --json")
    figures = json.loads(out)
    assert (status, figures["eps"], figures["clean_accuracy"]) == (0, 1 / 255, 0.75)
    assert ("Weak evaluation" in err) == (figures["robust_accuracy"] > 0)
    assert run("verify a Ding2020MMA")[0] == run("verify a --trust")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("member", ["real"], indirect=True)
def test_a_members_real_architecture_takes_its_checkpoint(run, member):
    status, out, _ = run(f"evaluate {NAME} {QUICK}")
    assert (status, json.loads(out)["clean_accuracy"]) == (0, 0.75)


def test_an_external_evaluation_is_of_the_zoos_own_job(run, member):
    line = f"evaluate {NAME} --attack fgsm --tune off --json"
    figures = json.loads(run(f"{line} --out whole")[1])
    assert run("export whole --robustbench")[0] == 0
    text = Path("whole/robustbench/issue.md").read_text()
    for fact in ("`Ding2020MMA`", "cifar10, Linf", f"{figures['robust_accuracy']:.2%}", "FGSM"):
        assert fact in text
    assert torch.load("whole/robustbench/adversarial.pt").shape == (4, 3, 32, 32)
    run(f"{line} --eps 2/255 --out wider")
    assert "on all 4 images at ε = 1/255" in run("export wider --robustbench")[2]


def test_the_clean_guard_is_for_the_published_samples_only(run, member, monkeypatch):
    monkeypatch.setitem(published.zoo(), NAME, published.zoo()[NAME]._replace(clean=84.36))
    status, _, err = run(f"evaluate {NAME} {QUICK}")
    assert (status, "is 75.00%, and 84.36% was published" in err) == (1, True)
    assert run(f"evaluate {NAME} {QUICK} -n 3")[0] == 0
    assert run(f"evaluate {NAME} {QUICK} --clean-tolerance 10")[0] == 0


@pytest.mark.parametrize("folder", ["models", "models/cifar10/Linf"])
def test_a_leaderboard_of_the_zoos_folder(run, member, folder):
    assert run(f"leaderboard {folder} --eps 0")[0] == 0
    (row,) = json.loads(Path("leaderboard/report.json").read_text())["models"]
    assert (row["name"], row["published_clean"], row["autoattack"]) == ("Ding2020MMA", 75, None)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("<!DOCTYPE html><title>Quota"), "is an HTML page"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "does not fit the model"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "not a whole file"),
        (Path.unlink, "could not be downloaded (no connection)"),
    ],
)
def test_a_bad_checkpoint_says_where_the_right_one_goes(run, member, spoil, cause):
    spoil(member)
    status, _, err = run(f"evaluate {NAME} {QUICK}")
    assert (status, err.count("\n"), cause in err) == (1, 1, True)
    assert err.endswith(f"put it at {member.resolve()}\n")


def test_a_quota_page_is_not_kept(run, member, monkeypatch):
    content = member.read_bytes()
    member.unlink()
    monkeypatch.setattr(zoo.package(), "download_gdrive_new", lambda _, to: to.write_text("<html>"))
    assert "HTML page" in run(f"evaluate {NAME} {QUICK}")[2]
    assert not any(member.parent.iterdir())
    monkeypatch.setattr(zoo.package(), "download_gdrive_new", lambda _, to: to.write_bytes(content))
    assert (run(f"evaluate {NAME} {QUICK}")[0], member.exists()) == (0, True)


def test_imagenet_weights_with_other_keys_do_not_load_silently(tmp_path):
    member = published.zoo()["imagenet/Salman2020Do_R18"]
    state = zoo.listing(member)["model"]().model.state_dict()
    torch.save({f"module.model.{key}": value for key, value in state.items()}, tmp_path / "w.pt")
    assert torch.equal(
        zoo.load(member, tmp_path, tmp_path / "w.pt").model.fc.bias, state["fc.bias"]
    )
    torch.save({f"net.{key}": value for key, value in state.items()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="lacks 102 tensors"):
        zoo.load(member, tmp_path, tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("name", "sizing"),
    [
        ("Wong2020Fast", Sizing(None, 288)),
        ("Mo2022When_ViT-B", Sizing(224, squash=True)),
        ("Liu2023Comprehensive_Swin-B", Sizing(256, 224, "bicubic")),
        ("Debenedetti2022Light_XCiT-S12", Sizing(224, 224, "bicubic")),
    ],
)
def test_imagenet_members_have_their_own_preprocessing(name, sizing):
    assert zoo.sizing(published.member(name, "imagenet")) == sizing


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Wang2023Beter_WRN-28-10 --dataset cifar10", "did you mean Wang2023Better_WRN-28-10"),
        ("Wang2023Better_WRN-28-10", "may be cifar10/Wang2023Better_WRN-28-10 or cifar100/"),
        ("Ding2020MMA --dataset cifar100", "the zoo has cifar10/Ding2020MMA"),
        ("timm:resnet18.a1_in1 --dataset imagenet", "did you mean resnet18.a1_in1k"),
    ],
)
def test_a_wrong_name_suggests_the_nearest(run, line, message):
    status, _, err = run(f"evaluate {line}")
    assert (status, message in err) == (1, True)


def test_a_radius_from_a_footnote_is_the_members_own():
    names = "cifar10/Zhang2020Geometry", "cifar100/Cui2020Learnable_34_*_LBGAT[06]"
    members = [member for name in names for member in published.matching(name, None)]
    assert [member.eps for member in members] == ["0.031"] * 4


@pytest.mark.parametrize(
    ("name", "norm", "meant"),
    [
        ("Ding2020MMA", None, "Linf"),
        ("Ding2020MMA", "L2", "L2"),
        ("Ding2020MMA", "L1", "Linf"),
        ("cifar10/linf/Ding2020MMA", "L2", "Linf"),
        ("L2/Ding2020MMA", None, "L2"),
        ("Rony2019Decoupling", None, "L2"),
        ("Carmon2019Unlabeled", "L2", "Linf"),
    ],
)
def test_a_name_in_two_zoos_goes_by_the_norm(name, norm, meant):
    assert published.member(name, None, norm).norm == meant


def test_an_l2_member_brings_its_threat_and_its_own_checkpoint(run, member, monkeypatch):
    name = "cifar10/L2/Ding2020MMA"
    monkeypatch.setitem(published.zoo(), name, published.zoo()[name]._replace(clean=75))
    assert "cifar10/L2/Ding2020MMA.pt" in run(f"evaluate Ding2020MMA --norm L2 {QUICK}")[2]
    assert run(f"evaluate cifar10/Linf/Ding2020MMA --norm L2 {QUICK} --out a")[0] == 0
    assert "cifar10/Linf/Ding2020MMA" in Folder(Path("a")).origin.command
    member.parent.rename(member.parent.with_name("L2"))
    figures = json.loads(run(f"evaluate {name} --attack pgd --tune off --json")[1])
    assert (figures["norm"], figures["eps"]) == ("L2", 0.5)
    assert "L2 ε = 0" in run("leaderboard models --eps 0")[1]

import argparse
import os
from collections import defaultdict, deque
from datetime import datetime
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import torch
from torch import nn

from robfast import InputError
from robfast.catalog.weights import load_weights, weights_only

STATE = {"0.weight": torch.full((2, 3), 7.0), "0.bias": torch.ones(2)}


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


@pytest.mark.parametrize(
    "stored",
    [
        STATE,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        {"state_dict": prefixed("module."), "epoch": 3, "best": torch.tensor(0.5)},
        {"model": {"state_dict": STATE}, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        {"state_dict": prefixed("model.") | {"loss.weight": torch.ones(2)}, "hyper_parameters": {}},
        prefixed("module.") | {"n_averaged": torch.tensor(3)},
        {"net": STATE, "dir": Path("runs"), "curve": np.zeros(0), "seen": deque([1], 5)},
        {"net": STATE, "log": defaultdict(list, loss=[0.5]), "when": datetime(2020, 1, 1)},
        {"net": STATE, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.5)},
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_checkpoints_as_training_scripts_save_them(tmp_path, stored, wrap):
    torch.save(stored, tmp_path / "w.pth")
    load_weights(wrap(model := nn.Sequential(nn.Linear(3, 2))), tmp_path / "w.pth")
    assert (model[0].weight == 7).all()


def test_two_sets_of_weights_are_not_chosen_between(tmp_path):
    torch.save({"model": STATE, "ema": STATE}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"one of \['model', 'ema'\] with --weights-key"):
        load_weights(nn.Sequential(nn.Linear(3, 2)), tmp_path / "w.pt")


def test_no_setting_lets_a_checkpoint_run_code(tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"state_dict": STATE, "x": Touch()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="plain weights"):
        load_weights(nn.Sequential(nn.Linear(3, 2)), tmp_path / "w.pt")
    with weights_only(), pytest.raises(Exception, match="Weights only"):
        torch.load(tmp_path / "w.pt", weights_only=False)
    assert not (tmp_path / "ran").exists()
    assert os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] == "1"


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_key_chooses_among_sets_of_weights(tmp_path, is_nested):
    zeros = {key: 0 * value for key, value in STATE.items()}
    flat = prefixed("ema.module.") | {f"model.{key}": value for key, value in zeros.items()}
    stored = {"model": zeros, "ema": STATE} if is_nested else {"state_dict": flat}
    torch.save(stored, path := tmp_path / "w.pt")
    for key, weight in (("ema", 7), ("model", 0)):
        load_weights(model := nn.Sequential(nn.Linear(3, 2)), path, key)
        assert (model[0].weight == weight).all()
    with pytest.raises(InputError, match="no single 'swa'"):
        load_weights(model, path, "swa")


def test_a_teacher_is_not_taken_for_a_model_that_does_not_fit(tmp_path):
    wider = {"0.weight": torch.ones(5, 3), "0.bias": torch.ones(5)}
    torch.save(wider | prefixed("teacher."), path := tmp_path / "w.pt")
    with pytest.raises(InputError, match="several sets"):
        load_weights(nn.Sequential(nn.Linear(3, 2)), path)
    load_weights(model := nn.Sequential(nn.Linear(3, 5)), path, "(top)")
    assert (model[0].weight == 1).all()


def test_the_key_is_kept_for_verify_and_seeds_get_names_of_their_own(run):
    state = torch.load("w.pt")
    for seed in "01":
        Path(f"runs/s{seed}").mkdir(parents=True)
        torch.save(
            {"model": {"1.weight": -state["1.weight"]}, "ema": state}, f"runs/s{seed}/best.pt"
        )
    line = (
        "leaderboard runs/s0/best.pt runs/s1/best.pt --architecture mine.py:build --data test.npz"
    )
    status, out, _ = run(f"{line} --weights-key ema --eps 0.02 --out b")
    assert (status, "s0/best-ema" in out, "s1/best-ema" in out) == (0, True, True)
    assert "100.00%" in run(f"verify {next(Path('b').glob('s0*'))} --trust")[1]


def test_a_type_that_cannot_be_loaded_safely_is_named(tmp_path):
    torch.save({"net": STATE, "rate": NormalDist(1, 3)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"holds a statistics\.NormalDist"):
        load_weights(nn.Sequential(nn.Linear(3, 2)), tmp_path / "w.pt")


def with_buffers():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))


AVERAGED = {name: torch.full_like(p, 5).detach() for name, p in with_buffers().named_parameters()}
TRAINED = with_buffers().state_dict() | {"1.running_mean": torch.full((2,), 9.0)}


def renamed(rename):
    return {rename(name): value for name, value in AVERAGED.items()}


@pytest.mark.parametrize(
    ("beside", "inside", "key"),
    [
        ({"ema": AVERAGED}, {}, "ema"),
        ({"teacher": AVERAGED}, {}, "teacher"),
        ({"ema": {"0.weight": AVERAGED["0.weight"]}}, {}, "ema"),
        ({"ema": {"decay": 0.9, "shadow_params": list(AVERAGED.values())}}, {}, "ema"),
        ({"optimizer_states": [{"ema": tuple(AVERAGED.values())}]}, {}, "ema"),
        ({}, renamed(lambda name: f"model_ema.{name.replace('.', '')}"), "model_ema"),
        ({}, renamed(lambda name: f"ema_{name.replace('.', '_')}"), "ema"),
        ({}, renamed(lambda name: f"{name}_ema"), "ema"),
    ],
)
def test_an_average_without_buffers_is_a_set_of_weights(tmp_path, beside, inside, key):
    torch.save({"state_dict": TRAINED | inside, **beside}, path := tmp_path / "w.pt")
    model = with_buffers()
    with pytest.raises(InputError, match=f"several sets.*{key}"):
        load_weights(model, path)
    assert load_weights(model, path, key) == {}
    assert (model[0].weight == 5).all()
    assert (model[1].running_mean == 9).all()
    load_weights(model, path, "state_dict")
    assert torch.equal(model[0].weight, TRAINED["0.weight"])


def test_an_average_that_does_not_fit_is_not_passed_over(tmp_path):
    torch.save({"model": TRAINED, "ema": [torch.ones(4, 4)]}, path := tmp_path / "w.pt")
    with pytest.raises(InputError, match="several sets"):
        load_weights(with_buffers(), path)
    with pytest.raises(InputError, match="ema does not fit"):
        load_weights(with_buffers(), path, "ema")


HALF = torch.tensor([0.5])


@pytest.mark.parametrize(
    ("beside", "inside"),
    [
        ({}, {"0.mean": HALF, "0.std": HALF}),
        ({}, {"normalizer.new_mean": HALF, "normalizer.new_std": HALF}),
        ({}, {"mu": HALF, "sigma": HALF}),
        ({}, {"front.a": HALF.view(1, 1, 1)}),
        ({"mean": [0.5], "std": (0.5,)}, {}),
        ({"config": {"pixel_mean": [0.5], "pixel_std": [0.5]}}, {}),
    ],
)
def test_a_stored_normalisation_must_be_settled(run, beside, inside):
    state = {f"net.{name}": value for name, value in torch.load("w.pt").items()}
    torch.save({"state_dict": state | inside, **beside}, "c.pt")
    line = "evaluate mine.py:build --weights c.pt --data test.npz -n 2 --attack fgsm --tune off"
    error = run(line)[2]
    assert "= 0.5" in error
    assert "--mean and --std" in error
    assert run(f"{line} --mean 0.5 --std 0.5 --out r")[0] == run("verify r --trust")[0] == 0


def test_other_small_tensors_are_no_normalisation(tmp_path):
    state = prefixed("model.") | {"loss.weight": torch.ones(2), "logit_scale": torch.tensor(1.0)}
    torch.save({"state_dict": state, "loss": {"mean": 0.5, "std": 0.1}}, tmp_path / "w.pt")
    assert load_weights(nn.Sequential(nn.Linear(3, 2)), tmp_path / "w.pt") == {}

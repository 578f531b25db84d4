import argparse
import os
from pathlib import Path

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
    with pytest.raises(InputError, match=r"both \['model'\] and \['ema'\]"):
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

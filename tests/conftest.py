import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from robfast import cli
from robfast.tuning import tuner
from tests import toys


@pytest.fixture(autouse=True)
def untimed(request, monkeypatch):
    """What `tune="auto"` picks depends on timings. Only tests that ask for it should."""
    if "testbed" not in request.fixturenames:
        monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", float("inf"))


MODEL_FILE = """
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 4, bias=False))
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command line in a folder with a linear model; returns status, stdout and stderr."""
    model, images, labels, _ = toys.linear()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (tmp_path / "mine.py").write_text(MODEL_FILE)
    save_file(model.state_dict(), "w.safetensors")
    torch.save(model.state_dict(), "w.pt")
    np.savez("test.npz", images=images, labels=labels)
    np.savez("other.npz", x=images)

    def main(line):
        monkeypatch.setattr(sys, "argv", ["robfast", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return main

import hashlib
import pickle
import shlex
import sys
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from robfast import APGD, cli
from robfast.auditing import attacks, checks
from robfast.catalog import published
from robfast.tuning import tuner
from tests import toys


@pytest.fixture
def untuned(monkeypatch):
    """Whether `tune="auto"` tunes a job depends on measured seconds, and tuning changes the count
    of passes and the last bits. With this it never does, for a test that compares either."""
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", float("inf"))


@pytest.fixture
def tuned(monkeypatch):
    """`tune="auto"` tunes each job of enough passes, however fast the machine is."""
    monkeypatch.setattr(tuner, "SHORTEST_TUNED_JOB", 0)


@pytest.fixture
def short_audit(monkeypatch):
    """An audit's rows take tens of steps, where AutoAttack alone would take thousands."""
    cascade = [APGD(steps=10), APGD(steps=10, loss="dlr-t", targets=3)]
    monkeypatch.setattr(attacks, "autoattack", lambda norm: cascade)
    monkeypatch.setattr(attacks, "RAND", [APGD(steps=5, draws=2)])
    monkeypatch.setattr(checks, "QUERIES", 20)
    monkeypatch.setattr(checks, "RANDOM_POINTS", 10)


@pytest.fixture
def quick_compiler(monkeypatch, device):
    """On a CPU, `torch.compile` traces both passes and guards them, but builds no C++, which takes
    most of its time. tuning/test_search_copy.py runs the whole compiler."""
    if device.type == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture(autouse=True)
def float32_on_a_gpu(monkeypatch, request):
    """TF32 would round the tests' own references, and its trial adds to the passes that they count.
    `selftest` and benchmarks/families.py run with it."""
    if request.config.getoption("--device") != "cpu":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def tidy(monkeypatch, tmp_path_factory):
    """A job that is cut short leaves its finished samples in the temporary folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))


@pytest.fixture
def cifar(monkeypatch):
    """Writes uint8 images as a CIFAR test set in its real layout, which torchvision accepts."""
    datasets = pytest.importorskip("torchvision").datasets

    def write(folder, images, labels, name="cifar10"):
        reader, key = (
            getattr(datasets, name.upper()),
            "labels" if name == "cifar10" else "fine_labels",
        )
        table = {"data": images.flatten(1).numpy(), key: labels, reader.meta["key"]: ["x"]}
        content = pickle.dumps(table)
        (folder / reader.base_folder).mkdir(parents=True)
        (folder / reader.base_folder / "test").write_bytes(content)
        digest = hashlib.md5(content).hexdigest()
        monkeypatch.setattr(reader, "train_list", [])
        monkeypatch.setattr(reader, "test_list", [["test", digest]])
        monkeypatch.setattr(reader, "meta", reader.meta | {"filename": "test", "md5": digest})
        monkeypatch.setitem(published.SAMPLES, name, len(images))

    return write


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
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (tmp_path / "mine.py").write_text(MODEL_FILE)
    save_file(model.state_dict(), "w.safetensors")
    torch.save(model.state_dict(), "w.pt")
    np.savez("test.npz", images=images, labels=labels)
    np.savez("other.npz", x=images)

    def main(line):
        monkeypatch.setattr(sys, "argv", ["robfast", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return main


@pytest.fixture
def without_fitted_proxies(monkeypatch):
    """A linear fit would break a small black box before any query did."""
    monkeypatch.setattr("robfast.search.proxies.finding.MOST_REGRESSED", 0)

import sys
from types import ModuleType

import pytest
import torch


@pytest.fixture
def name_of(monkeypatch):
    """Gives a model a name that the command line can load."""
    module = ModuleType("under_test")
    module.__file__ = __file__
    monkeypatch.setitem(sys.modules, "under_test", module)

    def name_of(model):
        name = f"model_{len(vars(module))}"
        setattr(module, name, lambda: model)
        return f"under_test:{name}"

    return name_of


@pytest.fixture
def verify(run, name_of):
    """Runs `robfast verify` on a job's folder. Returns its status, and what it complained of."""

    def verify(job, folder, model=None, images=None):
        torch.save((job.images if images is None else images, job.labels), "data.pt")
        status, _, error = run(f"verify {folder} {name_of(model or job.model)} --data data.pt")
        return status, error

    return verify

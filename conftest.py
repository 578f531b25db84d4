"""Options and fixtures that tests/ and benchmarks/ share."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

NO_TESTBED = "needs the test bed: pass --testbed=FOLDER"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where models and kernels run")
    parser.addoption("--only-on-device", action="store_true", help="only the tests that use it")
    parser.addoption("--slow", action="store_true", help="run the tests that are marked slow too")
    parser.addoption("--testbed", type=Path, help="folder of published models and peers' figures")
    parser.addoption("--cr-code", type=Path, help="a clone of fzjcdt/constraint-relaxation-attack")
    parser.addoption("--autoattack-code", type=Path, help="a clone of fra31/auto-attack")
    parser.addoption("--autoattack-batches", type=int, default=0, help="of 250 images, to time")
    parser.addoption("--resnet-images", type=int, default=200, help="in the whole evaluation")
    parser.addoption("--large-images", type=int, default=200, help="for each large network")
    parser.addoption("--repin", action="store_true", help="rewrite the attacks' pinned outputs")
    parser.addoption("--compile", action="store_true", help="time compiled passes too")


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--device names a GPU, but torch finds none")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            return False
        return "device" in item.fixturenames or not config.getoption("--only-on-device")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_terminal_summary(terminalreporter):
    """Names them, since `-ra` gives only a file and a line for each skip."""
    skipped = terminalreporter.stats.get("skipped", [])
    names = sorted(report.nodeid for report in skipped if NO_TESTBED in str(report.longrepr))
    if names:
        terminalreporter.section(f"skipped for want of the test bed: {len(names)}", yellow=True)
        for name in names:
            terminalreporter.line(name)


@pytest.fixture(scope="session")
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def testbed(request):
    folder = request.config.getoption("--testbed")
    if folder is None:
        pytest.skip(NO_TESTBED)
    return SimpleNamespace(**runpy.run_path(str(folder.resolve() / "testbed.py")))

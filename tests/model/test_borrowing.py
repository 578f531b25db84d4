import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

import robfast
from robfast.store.folder import Folder
from tests import toys

FLAGS = """
import torch, robfast
b = torch.backends
switches = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv]

def flags():
    found = [switch.fp32_precision for switch in switches]
    for read in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found

def model(x):
    assert set(flags()[:5]) <= {"none", "ieee"}, flags()
    return x

for parent in (b, b.cudnn):
    parent.fp32_precision = "ieee"
    switched_off = flags()
    parent.fp32_precision = "tf32"
    before = flags()
    robfast.evaluate(model, [[0.9, 0.1]], [0], attack="pgd")
    assert flags() == before, (before, flags())
    parent.fp32_precision = "ieee"
    assert flags() == switched_off, (switched_off, flags())
    parent.fp32_precision = "none"
b.cudnn.allow_tf32 = True

for setting in [
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
]:
    exec(setting)
    before = flags()
    robfast.evaluate(model, [[0.9, 0.1]], [0], attack="pgd")
    assert flags() == before, (setting, before, flags())
"""


@pytest.mark.slow
def test_tf32_is_off_inside_and_as_found_after():
    """In a process of its own, since some of these flags cannot be put back to unset."""
    run = subprocess.run([sys.executable, "-c", FLAGS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(context):
    model, images, labels = toys.wavy()
    expected = robfast.evaluate(model, images, labels, 0.02, "pgd").adversarial
    with context():
        result = robfast.evaluate(model, images.clone(), labels.clone(), 0.02, "pgd")
    assert torch.equal(result.adversarial, expected)


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_a_fault_leaves_the_model_as_it_was_and_keeps_what_was_finished(fault, capsys):
    model, images, labels, worst = toys.linear()
    calls, settings = count(), {"eps": 0.02, "batch_size": 2}

    def fail_late(*_):
        if next(calls) == 120:
            raise fault

    model.register_forward_hook(fail_late)
    with pytest.raises(fault):
        robfast.evaluate(model, images, labels, **settings)
    assert (model.training, model[1].weight.grad) == (True, None)
    path = re.search(r"finished samples are kept in (.*);", capsys.readouterr().err)[1]
    assert 0 < len(Folder(Path(path)).records) < len(images)
    result = robfast.evaluate(model, images, labels, out=path, **settings)
    assert torch.equal(result.robust, worst > 0)

"""The Evaluator in real training loops."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import robfast
from robfast import bundled


@pytest.mark.parametrize("tune", ["channels-last", pytest.param("compile", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("quick_compiler")
def test_each_epoch_sees_the_current_weights_and_training_is_undisturbed(tune, device):
    torch.manual_seed(0)
    images, labels = (part.to(device) for part in bundled.data())
    layers = nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(392, 10)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    test_set = images[:60], labels[:60], 0.02
    evaluator = robfast.Evaluator(*test_set, tune=tune, batch_size=8)
    accuracies, copies = [], []
    for _ in range(3):
        for rows in torch.randperm(1000).split(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()

        def state():
            return model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

        before = copy.deepcopy(state())
        with torch.compiler.set_stance("fail_on_recompile" if copies else "default"):
            result = evaluator(model)
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        assert model.training
        assert result.tuning == f"frozen+{tune}"
        assert torch.equal(result.robust, robfast.evaluate(model, *test_set, tune="off").robust)
        accuracies.append(result.robust_accuracy)
        copies.append(weakref.ref(evaluator._tuner.copy))
    assert accuracies[0] < accuracies[-1]
    assert copies[0]() is copies[-1]()
    evaluator.free()
    assert copies[0]() is None


def test_another_model_gets_a_copy_of_its_own():
    images, labels = (part[:20] for part in bundled.data())
    evaluator = robfast.Evaluator(images, labels, 0.1, tune="frozen")
    evaluator(bundled.model())
    other = nn.Sequential(bundled.model(), nn.LogSoftmax(1))
    assert torch.equal(evaluator(other).robust, robfast.evaluate(other, images, labels, 0.1).robust)


DDP = """
import datetime, sys, torch, robfast
from robfast import bundled

rank = int(sys.argv[1])
torch.set_num_threads(1)
torch.distributed.init_process_group(
    "gloo", sys.argv[2], datetime.timedelta(seconds=60), world_size=2, rank=rank
)
images, labels = (part[:16] for part in bundled.data())
model = torch.nn.parallel.DistributedDataParallel(bundled.model().train())
optimizer = torch.optim.SGD(model.parameters(), 0.001)
evaluator = robfast.Evaluator(images, labels, 0.1, tune="frozen")
for epoch in range(2):
    torch.nn.functional.cross_entropy(model(images[rank::2]), labels[rank::2]).backward()
    optimizer.step()
    if rank == 0:
        assert evaluator(model).tuning == "frozen"
print(sum(p.sum().item() for p in model.parameters()))
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_rank_0_of_a_ddp_job_can_call_it_alone(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = ([sys.executable, "-c", DDP, rank, (tmp_path / "store").as_uri()] for rank in "01")
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    first, second = (worker.communicate(timeout=120)[0] for worker in workers)
    assert [worker.returncode for worker in workers] == [0, 0]
    assert float(first) == float(second)

"""Runs each job on the CPU and on a pretend CUDA device, and prints both outcomes as JSON.

A process of its own, since the device cannot be taken away again:

    python -m tests.engine.on_pretend_cuda
"""

import json
import traceback

import pytest
import torch
from torch.nn.functional import cross_entropy

import robfast
from robfast._core import BatchKind
from robfast.engine.loop import Engine
from robfast.kernels import dispatch
from robfast.tuning import cuda_graphs
from tests import pretend_cuda as pretend

generator = torch.Generator().manual_seed(0)
IMAGES = torch.rand(6, 1, 6, 6, generator=generator)
MASK = 0.1 * (torch.arange(36).view(1, 6, 6) % 2)


def network():
    torch.manual_seed(1)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))
    model[3].bias.data -= model(IMAGES).detach().mean(0)  # so that every class is in reach
    return model.eval()


LABELS = network()(IMAGES).argmax(1)


def evaluate(model, eps=0.03, tune="off", **options):
    options = {"attack": robfast.Race(effort="fast"), "batch_size": 16} | options
    result = robfast.evaluate(model, IMAGES, LABELS, eps, tune=tune, **options)
    assert result.tuning.removeprefix("frozen+") == tune
    return result.robust


def automatic(model):
    result = robfast.evaluate(model, IMAGES.repeat(3, 1, 1, 1), LABELS.repeat(3), 0.03)
    assert result.tuning == "frozen+channels-last+fp16+graphs"
    return result.robust[: len(IMAGES)]


class Switched(torch.nn.Module):
    """Branches on a buffer, as MeanSparse does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor(1.0))

    def forward(self, x):
        return x if self.gain == 0 else self.gain * x


class Uploading(torch.nn.Module):
    """Uploads a constant in every pass, as RaWideResNet does."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.mean = torch.zeros(1, 1, 1)

    def forward(self, x):
        return self.model(x - self.mean.to(x.device))


def with_waits(model):
    layers = model[0], Switched().to(model[0].weight.device), *model[1:]
    return evaluate(Uploading(torch.nn.Sequential(*layers)).eval(), tune="graphs")


def perturb(model, eps=0.03, **options):
    return robfast.perturb(model, IMAGES, LABELS, eps, seed=0, tune="off", **options)


def curve(model, tune="off"):
    job = model, IMAGES[:2], LABELS[:2], "L2"
    return robfast.curve(*job, effort="fast", tune=tune, batch_size=8).distances


def own_loss(outputs, labels, clean):
    return cross_entropy(outputs - clean, labels, reduction="none")


def moving(model):
    return lambda x: model(x.to(model[0].weight.device))


JOBS = {
    "evaluate": evaluate,
    "evaluate in L1": lambda model: evaluate(model, 0.4, norm="L1"),
    "evaluate with a mask": lambda model: evaluate(model, MASK / 2),
    "evaluate with graphs": lambda model: evaluate(model, tune="fp16+graphs"),
    "evaluate chooses graphs": automatic,
    "evaluate with graphs a model that waits": with_waits,
    "evaluate a function that moves its images": lambda model: evaluate(moving(model)),
    "evaluate logits on the CPU": lambda model: evaluate(lambda x: model(x).cpu()),
    "curve": curve,
    "curve with graphs": lambda model: curve(model, "fp16+graphs"),
    "perturb": perturb,
    "perturb with a mask": lambda model: perturb(model, MASK),
    "perturb with an own loss": lambda model: perturb(model, 0.2, norm="L2", loss=own_loss),
    "perturb by the engine": lambda model: perturb(model, attack=robfast.APGD(steps=5)),
    "perturb a function": lambda model: perturb(lambda x: model(x)),
    "perturb a function that moves its images": lambda model: perturb(moving(model)),
    "perturb NumPy's logits": lambda model: perturb(
        lambda x: model(x).detach().cpu().numpy(), attack=robfast.Square(queries=10)
    ),
}


def check_the_device():
    """It must refuse what CUDA refuses and count what CUDA does, or the jobs would show little."""
    counts = pretend.counts
    x = torch.ones(3, device=pretend.CUDA)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    counts.reset()
    assert (x[0].item(), counts.syncs.total()) == (1, 1)

    double = pretend.as_kernel("double", lambda tensor: torch.from_numpy(2 * tensor.numpy()))
    counts.reset()
    assert double(x).device == pretend.CUDA
    assert (counts.launches, counts.bytes) == ({"double": 1}, {"double": 24})

    total = torch.zeros(3, device=pretend.CUDA)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += double(x) + 1
        with pytest.raises(RuntimeError, match="synchronizing"):
            x[0].item()
    x.fill_(5)
    graph.replay()
    assert (total.tolist(), counts.replays) == ([11, 11, 11], 1)


def main():
    expected = {name: job(network()) for name, job in JOBS.items() if "graphs" not in name}
    expected |= {name: expected[name.split()[0]] for name in JOBS if "graphs" in name}
    models = {name: network() for name in JOBS}
    pretend.install()
    check_the_device()
    # The C++ step stands in for Triton's, and skips the trial that would be counted with the job.
    stand_in = pretend.as_kernel("step", dispatch.cpp_step)
    dispatch.load = lambda name, load=dispatch.load: stand_in if name == "triton" else load(name)
    dispatch.checked = lambda name, *_: name
    cuda_graphs.COMMON_CALLS = 1  # so that every step must replay a graph
    counts, waits, replays = pretend.counts, [], []

    def counted(engine, kind, step=Engine.step):
        before, replayed = counts.syncs.total(), counts.replays
        step(engine, kind)
        # Verification in TF32 waits once more, to learn which rows need strict float32.
        is_sifted = kind == BatchKind.VERIFY and engine.judge.probe.tf32_doubt is not None
        waits.append(counts.syncs.total() - before - (1 if is_sifted else 0))
        if kind != BatchKind.VERIFY and engine.model.tuned:
            replays.append((kind.name, counts.replays - replayed))

    Engine.step, outcomes = counted, {}
    for name, job in JOBS.items():
        counts.reset()
        waits.clear()
        replays.clear()
        try:
            found = job(models[name].to(pretend.CUDA)).tolist()
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
            continue
        outcomes[name] = {"found": found, "expected": expected[name].tolist(), "waits": [*waits]}
        outcomes[name] |= {"replays": sorted({*replays}), "places": dict(counts.syncs)}
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()

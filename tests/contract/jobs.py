"""A small job of every kind. The kinds come from the registries, so none can be left out."""

import copy
import inspect
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import robfast
from robfast import tasks
from robfast.attacks.access import ACCESS
from robfast.core.norms import THREATS
from robfast.core.tasks import TASKS
from robfast.data.corrupted import KINDS as CORRUPTIONS

SAMPLES = 12
SHAPE = 1, 5, 5
QUERIES = 150


def centred(layer):
    """So that the mean image is on every boundary."""
    layer.bias.data = -layer.weight.data.flatten(1).sum(1) / 2
    return layer


def flat_outputs():
    return nn.Sequential(nn.Flatten(), centred(nn.Linear(25, 4)))


def maps():
    return centred(nn.Conv2d(1, 3, 3, padding=1))


class TaskExample(NamedTuple):
    """A task that gives verdicts, a model for it, and the labels that suit its outputs."""

    task: object
    build: object
    labels: object


TASK_EXAMPLES = {
    "classification": TaskExample(None, flat_outputs, lambda z: z.argmax(1)),
    "segmentation": TaskExample(tasks.Segmentation(threshold=0.8), maps, lambda z: z.argmax(1)),
    "multilabel": TaskExample(tasks.MultiLabel(), flat_outputs, lambda z: z > 0),
    "regression": TaskExample(tasks.Regression(tolerance=0.15), flat_outputs, lambda z: z),
    "embedding": TaskExample(tasks.Embedding(threshold=0.8), flat_outputs, lambda z: z),
}


def changed_pixels(change):
    return (change != 0).any(1)


def patch_side(change):
    sides = []
    for pixels in changed_pixels(change):
        places = pixels.nonzero()
        sides.append(int((places.amax(0) - places.amin(0)).max()) + 1 if len(places) else 0)
    return torch.tensor(sides)


class ThreatExample(NamedTuple):
    """Two radii, and the size of a change, worked out apart from the threat's own code."""

    eps: float
    larger_eps: float
    size: object


THREAT_EXAMPLES = {
    "Linf": ThreatExample(0.06, 0.12, lambda change: change.flatten(1).abs().amax(1)),
    "L2": ThreatExample(0.25, 0.5, lambda change: change.flatten(1).norm(dim=1)),
    "L1": ThreatExample(0.8, 1.6, lambda change: change.flatten(1).abs().sum(1)),
    "L0": ThreatExample(2, 3, lambda change: changed_pixels(change).sum((1, 2))),
    "patch": ThreatExample(2, 3, patch_side),
}


class Kind(NamedTuple):
    task: str = "classification"
    threat: str = "Linf"
    access: str = "gradients"
    is_random: bool = False

    def __str__(self):
        words = [self.task, self.threat, self.access]
        return "-".join([*words, "random"] if self.is_random else words)


def is_offered(kind):
    if kind.access == "none":
        return kind.threat not in ("L0", "patch")
    return kind.access != "labels" or (kind.task, kind.threat) == ("classification", "Linf")


ALL_TASKS = ["classification", *TASKS]
# Each member of each registry once, with the usual member of the others.
KINDS = [
    *(Kind(task=task) for task in ALL_TASKS),
    *(Kind(threat=threat) for threat in THREATS if threat != "Linf"),
    *(Kind(access=access) for access in ACCESS if access != "gradients"),
    Kind(is_random=True),
]
EVERY_COMBINATION = [
    kind
    for kind in map(Kind._make, product(ALL_TASKS, THREATS, ACCESS, [False]))
    if is_offered(kind)
]


def takes_a_model(name):
    member = getattr(robfast, name)
    return inspect.isfunction(member) and "model" in inspect.signature(member).parameters


ENTRY_POINTS = [name for name in robfast.__all__ if takes_a_model(name)] + ["verify"]


def cells(*entry_points):
    """Each of these entry points, with each kind of job that it takes."""
    parameters = []
    for entry_point, kind in product(entry_points, KINDS):
        if entry_point == "corruptions" and kind not in (Kind(), Kind(is_random=True)):
            continue
        if entry_point in ("curve", "perturb") and kind.access != "gradients":
            continue
        if entry_point == "curve" and kind.is_random:
            continue
        parameters.append(pytest.param(entry_point, kind, id=f"{entry_point}-{kind}"))
    return parameters


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.002 * torch.randn_like(x)


class Job:
    def __init__(self, kind, samples=SAMPLES):
        self.kind = kind
        self.samples = samples
        self.example = TASK_EXAMPLES[kind.task]
        self.threat = THREAT_EXAMPLES[kind.threat]
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            self.images = torch.rand(samples, *SHAPE)
            self.network = self.example.build()
            self.labels = self.example.labels(self.network(self.images))
        self.model = self.around(self.network)

    def around(self, *layers):
        """A model of this job's kind, from these layers."""
        return nn.Sequential(*layers, Noise()) if self.kind.is_random else nn.Sequential(*layers)

    def surrogates(self):
        """Two networks that are like the job's own."""
        networks = [copy.deepcopy(self.network) for _ in range(2)]
        for shift, network in enumerate(networks, 1):
            weights = next(network.parameters()).data
            weights += 0.1 * (weights.roll(shift) - weights)
        return networks

    def run(self, entry_point, model=None, images=None, eps=None, **options):
        """At the least effort, unless the options say otherwise."""
        kind = self.kind
        arguments = model or self.model, self.images if images is None else images, self.labels
        eps = eps or self.threat.eps
        options = {"norm": kind.threat, "task": self.example.task, "tune": "off"} | options
        if entry_point == "perturb":
            return robfast.perturb(*arguments, eps, seed=0, **options)
        if kind.access in ("scores", "labels"):
            options = {"access": kind.access, "queries": QUERIES} | options
        elif kind.access == "none":
            options = {"access": "none", "surrogate": self.surrogates()} | options
        elif "attack" not in options:
            options = {"effort": "fast"} | options
        if entry_point == "curve":
            return robfast.curve(*arguments, max_eps=eps, **options)
        return robfast.evaluate(*arguments, eps, **options)

    def points(self, entry_point, **options):
        outcome = self.run(entry_point, **options)
        return outcome if entry_point == "perturb" else outcome.adversarial

    def robust(self, entry_point, **options):
        outcome = self.run(entry_point, **options)
        return outcome.distances.isinf() if entry_point == "curve" else outcome.robust


class CorruptionsJob(Job):
    """CIFAR-10-C's files, with the same images of four pixels under every corruption."""

    def __init__(self, kind, folder, samples=SAMPLES):
        self.kind = kind
        self.folder = folder
        self.samples = samples
        with torch.random.fork_rng([]), torch.no_grad():
            torch.manual_seed(0)
            self.images = torch.randint(256, (samples, 3, 2, 2)) / 255
            self.network = nn.Sequential(nn.Flatten(), centred(nn.Linear(12, 10)))
            self.labels = self.network(self.images).argmax(1)
        self.model = self.around(self.network)
        self.written = None

    def write(self, images):
        folder = self.folder / "CIFAR-10-C"
        folder.mkdir(exist_ok=True)
        pixels = (255 * images).round().byte().permute(0, 2, 3, 1).numpy()
        severity = np.resize(pixels, (10_000, *pixels.shape[1:]))
        np.save(folder / "labels.npy", np.resize(self.labels.numpy(), 10_000))
        for name in CORRUPTIONS:
            np.save(folder / f"{name}.npy", np.concatenate([severity] * 5))

    def run(self, entry_point, model=None, images=None, **options):
        images = self.images if images is None else images
        if images is not self.written:
            self.write(images)
            self.written = images
        options = {"n": self.samples} | options
        return robfast.corruptions(model or self.model, "cifar10", self.folder, **options)


def job_of(entry_point, kind, folder, samples=SAMPLES):
    if entry_point == "corruptions":
        return CorruptionsJob(kind, folder, samples)
    return Job(kind, samples)

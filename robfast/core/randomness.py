"""The global random generators, which belong to the caller and to the caller's other threads."""

import pickle
import random
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
LONGEST_PAUSE = 0.5  # seconds


class Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def generators(device: torch.device) -> dict[str, Generator]:
    """Of the GPUs' it has this one's alone."""

    def of_torch(generator: torch.Generator) -> Generator:
        return Generator(generator.get_state, generator.set_state, generator.manual_seed)

    found = {
        "python": Generator(random.getstate, random.setstate, random.seed),
        "numpy": Generator(np.random.get_state, np.random.set_state, np.random.seed),
        "torch": of_torch(torch.default_generator),
    }
    if device.type == "cuda":
        found["cuda"] = Generator(
            lambda: torch.cuda.get_rng_state(device),
            lambda state: torch.cuda.set_rng_state(state, device),
            lambda seed: torch.cuda.default_generators[device.index or 0].manual_seed(seed),
        )
    return found


def generator_states(device: torch.device) -> dict[str, bytes]:
    """In a form that can be compared."""
    states = {}
    for name, generator in generators(device).items():
        state = generator.get()
        states[name] = pickle.dumps(state.numpy() if isinstance(state, Tensor) else state)
    return states


def advanced_by(work: Callable[[], object], device: torch.device) -> set[str]:
    before = generator_states(device)
    work()
    return {name for name, state in generator_states(device).items() if state != before[name]}


def drawn_by(work: Callable[[], object], device: torch.device = CPU) -> set[str]:
    """The generators that the work draws from. One that also advances in a pause of the same
    length is another thread's."""
    started = time.perf_counter()
    if (drawn := advanced_by(work, device)) and threading.active_count() > 1:
        pause = min(2 * (time.perf_counter() - started) + 0.01, LONGEST_PAUSE)
        drawn -= advanced_by(lambda: time.sleep(pause), device)
        drawn &= advanced_by(work, device)
    return drawn


@contextmanager
def generators_kept(device: torch.device = CPU, *names: str) -> Iterator[set[str]]:
    """Puts the generators back. If other threads exist, that could rewind their draws, so then it
    puts back only those named: here, or in the set that it yields."""
    used, is_alone = set(names), threading.active_count() == 1
    before = {name: generator.get() for name, generator in generators(device).items()}
    try:
        yield used
    finally:
        for name, generator in generators(device).items():
            if name in used or (is_alone and threading.active_count() == 1):
                generator.set(before[name])


def seed_from(key: object, size: int) -> int:
    """Of so many bytes."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=size).digest())


def seed_generators(device: torch.device, names: Collection[str], *key: object) -> None:
    """Only within `generators_kept`."""
    for name, generator in generators(device).items():
        if name in names:
            generator.seed(seed_from(key, 4))


def with_one_draw(
    model: Callable[[Tensor], Tensor], device: torch.device, names: Collection[str], seed: int
) -> Callable[[Tensor], Tensor]:
    """A random model that draws the same numbers in every call, so that calls can be compared."""

    def frozen(images: Tensor) -> Tensor:
        with generators_kept(device, *names):
            seed_generators(device, names, seed, "frozen")
            return model(images)

    return frozen

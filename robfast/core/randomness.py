"""The global random generators, which belong to the caller."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def random_states(device: torch.device) -> bytes:
    """Of all of them, to compare."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return pickle.dumps([random.getstate(), np.random.get_state(), *(s.numpy() for s in states)])


@contextmanager
def generators_kept(device: torch.device = CPU) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


def seed_from(key: object, size: int) -> int:
    """Of so many bytes."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=size).digest())


def seed_generators(device: torch.device, *key: object) -> None:
    """Only within `generators_kept`. Of the GPUs it seeds this one alone."""
    seed = seed_from(key, 4)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def with_one_draw(
    model: Callable[[Tensor], Tensor], device: torch.device, seed: int
) -> Callable[[Tensor], Tensor]:
    """A random model that draws the same numbers in every call, so that calls can be compared."""

    def frozen(images: Tensor) -> Tensor:
        with generators_kept(device):
            seed_generators(device, seed, "frozen")
            return model(images)

    return frozen

"""The global random generators, which belong to the caller."""

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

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

"""The step in C++ SIMD, on torch's CPU threads. The kernel is csrc/step.cpp."""

import numpy as np
import torch
from torch import Tensor

from robfast import _core
from robfast.kernels.table import Commands, as_words

STATS = len(_core.Stat)


def step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    stats = np.empty((len(commands), STATS), np.float32)
    threads = torch.get_num_threads()
    _core.step(state.numpy(), gradient.numpy(), as_words(commands), seed, threads, stats)
    return torch.from_numpy(stats)

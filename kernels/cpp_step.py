"""The step in C++ SIMD, on torch's CPU threads. The kernel is csrc/step.cpp."""

import numpy as np
import torch
from torch import Tensor

from robfast import _core
from robfast.kernels.table import COLUMNS, Commands, as_words


def step(state: Tensor, gradient: Tensor, commands: Commands, seed: int) -> Tensor:
    stats = np.empty((len(commands), COLUMNS), np.float32)
    threads = torch.get_num_threads()
    _core.step(state.numpy(), gradient.numpy(), as_words(commands), seed, threads, stats)
    return torch.from_numpy(stats)

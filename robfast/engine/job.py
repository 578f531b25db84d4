"""What the engine is given, and what it gives back for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robfast.attacks.run import Attack


@dataclass(frozen=True)
class Job:
    attacks: Sequence[Attack]
    eps: float
    seed: int
    device: torch.device
    batch_size: int
    backend: str


@dataclass(slots=True)
class Record:
    id: int
    forwards: int = 0
    backwards: int = 0
    adversarial: Tensor | None = None  # verified, and on the CPU
    thin: bool = False

"""Wall time of work that may be queued on a device."""

import time
from collections.abc import Callable

import torch


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def timings(work: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    """The seconds of each call, after one call to warm up."""
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return seconds[1:]

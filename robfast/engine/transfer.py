"""The one place where a tick waits for its device."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

Arrival: TypeAlias = Callable[[], list[NDArray[Any]]]


def download(*tensors: Tensor) -> Arrival:
    """Start copying to the host. The function returned waits for these copies, and not for the
    work queued after them."""
    device = tensors[0].device
    if device.type != "cuda":
        return lambda: [tensor.contiguous().cpu().numpy() for tensor in tensors]
    # A non-blocking copy to the host goes to pinned memory.
    copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
    arrived = torch.cuda.current_stream(device).record_event()

    def wait() -> list[NDArray[Any]]:
        arrived.synchronize()
        return [copy.numpy() for copy in copies]

    return wait

"""Torch's global switches for float32 arithmetic. Each is put back as it was found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, and every other shortcut that torch may take with float32.

    Torch has an old and a new interface for this, and raises an error on reading the old one if
    they disagree. So both are set, and both restored.
    """
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as undo:
        # cuDNN would time its algorithms again for each of the search's many batch sizes.
        undo.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
        backends.cudnn.benchmark = False
        found = [switch.fp32_precision for switch in switches]
        undo.callback(set_precisions, switches, found)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        for switch in switches:
            if switch.fp32_precision not in ("none", "ieee"):
                switch.fp32_precision = "ieee"
        yield


def set_precisions(switches: list[Any], precisions: list[str]) -> None:
    for switch, precision in zip(switches, precisions, strict=True):
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision


class Tf32(NamedTuple):
    """Where the caller allows TF32. Torch's default, and so AutoAttack's, is in convolutions."""

    convolutions: bool = False
    products: bool = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Within `full_precision`."""
        with ExitStack() as undo:
            if self.convolutions:
                undo.callback(setattr, torch.backends.cudnn, "allow_tf32", False)
                torch.backends.cudnn.allow_tf32 = True
            if self.products:
                undo.callback(torch.set_float32_matmul_precision, "highest")
                torch.set_float32_matmul_precision("high")
            yield


NO_TF32 = Tf32()


def callers_tf32(device: torch.device) -> Tf32:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return NO_TF32
    backends: Any = torch.backends
    return Tf32(
        *(it.fp32_precision == "tf32" for it in (backends.cudnn.conv, backends.cuda.matmul))
    )

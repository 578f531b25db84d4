"""Torch's global switches for float32 arithmetic. Each is put back as it was found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

Switch = tuple[str, str]  # a back end and an operation
# A switch at "none" follows those above it, and reads as they do. Parents come first.
PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
LEAVES = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def read(switch: Switch) -> str:
    backend, operation = switch
    return torch._C._get_fp32_precision_getter(backend, operation)


def write(switch: Switch, precision: str) -> None:
    """`torch.backends` has no working setter for oneDNN's parent."""
    backend, operation = switch
    torch._C._set_fp32_precision_setter(backend, operation, precision)


def followers() -> list[Switch]:
    """The switches that follow a parent, though they have a value while none is set. In torch 2.14,
    cuDNN's untouched ones read "tf32" then. Call this while no parent is set."""
    write(PARENTS[0], "ieee")
    ieee_under_parent = [leaf for leaf in LEAVES if read(leaf) == "ieee"]
    write(PARENTS[0], "none")
    return [leaf for leaf in ieee_under_parent if read(leaf) != "ieee"]


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off TF32, and every other shortcut that torch may take with float32.

    Torch has an old and a new interface for this, and raises an error on reading the old one if
    they disagree. So both are set, and both restored.
    """
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        # cuDNN would time its algorithms again for each of the search's many batch sizes.
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = False
        has_cuda_parent = read(("cuda", "all")) != "none"
        for parent in PARENTS:
            undo.callback(write, parent, read(parent))
            write(parent, "none")
        following = followers() if has_cuda_parent else []
        for leaf in LEAVES:
            undo.callback(write, leaf, "none" if leaf in following else read(leaf))
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
            if precision != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for leaf in LEAVES:
            if read(leaf) not in ("none", "ieee"):
                write(leaf, "ieee")
        yield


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
        convolutions=backends.cudnn.conv.fp32_precision == "tf32",
        products=backends.cuda.matmul.fp32_precision == "tf32",
    )

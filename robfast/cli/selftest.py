"""`robfast selftest`."""

from statistics import median

import torch
from rich.console import Console
from rich.table import Table

from robfast.core.errors import RobfastError
from robfast.core.timing import timings
from robfast.kernels import available_backends, dispatch
from robfast.kernels.comparison import compare, hs_workload

SHAPES = ((64, 3072), (16, 150528))


def selftest() -> None:
    """Check each step back end against eager PyTorch on the CPU, and time it."""
    table = Table("device", "back end", "rows × length", box=None)
    for name in ("point error", "β error", "HS step", "speed-up", ""):
        table.add_column(name, justify="right")
    failed = set()
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        for rows, length in SHAPES:
            seconds = {}
            for name in reversed(available_backends(device)):  # eager first
                backend = dispatch.load(name)
                mismatch = compare(backend, device, length)
                work = hs_workload(backend, device, rows, length)
                interpreted = name == "triton" and device.type == "cpu"
                seconds[name] = median(timings(work, device, 1 if interpreted else 9))
                table.add_row(
                    *(device.type, name, f"{rows} × {length}"),
                    *(f"{error:.1g}" for error in mismatch),
                    f"{seconds[name] * 1e3:.2f} ms",
                    f"{seconds['eager'] / seconds[name]:.1f}×",
                    "[green]ok" if mismatch.passed else "[red]WRONG",
                )
                if not mismatch.passed:
                    failed.add(name)
    console = Console()
    console.print(table)
    if not torch.cuda.is_available():
        console.print("There is no CUDA device, so the compiled Triton step was not checked.")
    if failed:
        raise RobfastError(f"the {' and '.join(sorted(failed))} step is wrong; use --backend eager")

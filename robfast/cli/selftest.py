"""`robfast selftest`."""

from statistics import median

import torch
from rich.console import Console
from rich.table import Table

from robfast._core import Norm
from robfast.core.errors import RobfastError
from robfast.core.timing import timings
from robfast.kernels import available_backends, dispatch
from robfast.kernels.comparison import compare, hs_workload

SHAPES = ((64, 3072), (16, 150528))
NAMES = {Norm.LINF: "L∞", Norm.L2: "L2", Norm.L1: "L1"}


def step_seconds(name: str, device: torch.device, rows: int, length: int) -> dict[Norm, float]:
    works = {norm: hs_workload(dispatch.load(name), device, rows, length, norm) for norm in NAMES}
    repeats = {"cpp": 9, "eager": 3, "triton": 9 if device.type == "cuda" else 1}[name]
    return {norm: median(timings(work, device, repeats)) for norm, work in works.items()}


def selftest() -> None:
    """Check each step back end against eager PyTorch on the CPU, and time it."""
    table = Table("device", "back end", "rows × length", "norm", box=None, pad_edge=False)
    for name in ("point\nerror", "β\nerror", "HS step", "speed-up", ""):
        table.add_column(name, justify="right")
    failed = set()
    for device in map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]):
        for rows, length in SHAPES:
            seconds = {}
            for name in reversed(available_backends(device)):  # eager first
                backend = dispatch.load(name)
                plain, searched = (
                    compare(backend, device, length, thresholds=t) for t in (False, True)
                )
                seconds[name] = step_seconds(name, device, rows, length)
                for norm, taken in seconds[name].items():
                    mismatch = plain if norm == Norm.LINF else searched
                    table.add_row(
                        *(device.type, name, f"{rows} × {length}", NAMES[norm]),
                        *(f"{mismatch.state:.1g}", f"{mismatch.stats:.1g}"),
                        f"{taken * 1e3:.2f} ms",
                        f"{seconds['eager'][norm] / taken:.1f}×",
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

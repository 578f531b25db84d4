"""Runs the GPU's tests and benchmarks, and writes one report that can be sent in.

python -m scripts.gpu_check REPORT [pytest's options]
"""

import os
import platform
import signal
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import torch


class Part(NamedTuple):
    name: str
    seconds: int  # after which it is stopped
    arguments: list[str]  # Python's


def parts(options: list[str]) -> list[Part]:
    """The most telling first. Their limits leave a few seconds of nine minutes."""

    def tests(name: str, seconds: int, patterns: str, *more: str) -> Part:
        files = [str(path) for pattern in patterns.split() for path in sorted(Path().glob(pattern))]
        pytest = ["-m", "pytest", "--slow", "--device=cuda", "--tb=short", *options]
        return Part(name, seconds, [*pytest, *files, *more])

    copies, speeds = "tests/tuning/test_search_copy.py", "benchmarks/test_evaluations.py"
    passes = "benchmarks/test_passes.py::test_gradient_pass"
    return [
        Part("self-test", 45, ["-m", "robfast", "selftest"]),
        tests("engine and graphs", 75, f"tests/engine {copies}", "-k", "not compile"),
        tests("steps", 65, "tests/kernels/test_step.py tests/kernels/test_thresholds.py"),
        tests("activations", 60, "tests/kernels/test_activation*.py tests/model/test_soft_*.py"),
        tests("curve and perturb", 50, "tests/test_curves.py tests/test_perturbation.py"),
        tests("evaluations' speed", 120, speeds, "-k", "on_a_gpu or by_precision"),
        tests("kernels' speed", 55, "benchmarks/test_step.py", passes),
        tests("compilation", 55, copies, "-k", "compile"),
    ]


def machine() -> str:
    lines = [platform.platform(), f"Python {platform.python_version()}"]
    packages = {package.name: package.version for package in distributions()}
    lines += [f"{name} {packages.get(name)}" for name in ("robfast", "torch", "triton", "numpy")]
    if not torch.cuda.is_available():
        return "\n".join([*lines, "no GPU"])
    card = torch.cuda.get_device_properties(0)
    lines.append(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")  # type: ignore[no-untyped-call]
    lines.append(f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    return "\n".join(lines)


def run(part: Part) -> tuple[str, str]:
    """Its outcome and its output."""
    command = [sys.executable, "-u", *part.arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=part.seconds)[0]
            return "FAILED" if process.returncode else "passed", output
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # a compiler's workers hold the pipe too
            return "OUT OF TIME", process.communicate()[0]
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def check(report: Path, chosen: list[Part]) -> bool:
    """The report is written after each part, so that a check cut short leaves one."""
    summary, outputs, has_passed = [machine(), ""], [], True
    for part in chosen:
        started = time.monotonic()
        outcome, output = run(part)
        has_passed &= outcome == "passed"
        summary.append(f"{part.name}: {outcome} after {time.monotonic() - started:.0f} s")
        outputs.append(f"\n# {part.name}\npython {' '.join(part.arguments)}\n{output}")
        report.write_text("\n".join([*summary, *outputs]), encoding="utf-8")
        print(summary[-1], flush=True)
    print(f"The report is in {report}.")
    return has_passed


if __name__ == "__main__":
    sys.exit(not check(Path(sys.argv[1]), parts(sys.argv[2:])))

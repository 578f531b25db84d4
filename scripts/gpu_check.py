"""Runs the GPU's tests and benchmarks, and writes one report that can be sent in.

python -m scripts.gpu_check REPORT [PART ...]
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

import robfast

SECONDS_TO_SUM_UP = 10  # that an interrupted part gets before it is killed
# Compiling takes most of the tests' time, and each worker compiles on a core of its own.
WORKERS = ["--numprocesses=auto", "--maxprocesses=6"]


class Part(NamedTuple):
    seconds: int  # after which it is stopped
    arguments: list[str]  # Python's


def pytest_part(seconds: int, paths: str, *options: str) -> Part:
    pytest = ["-m", "pytest", "--slow", "--device=cuda", "--tb=short", "--verbose"]
    return Part(seconds, [*pytest, "-p", "scripts.failures_at_once", *paths.split(), *options])


def tests(seconds: int, paths: str) -> Part:
    return pytest_part(seconds, paths, "--only-on-device", *WORKERS)


# The most telling first. The first two fit in ten minutes, with the extension's build.
PARTS = {
    "selftest": Part(150, ["-m", "robfast", "selftest"]),
    "families": Part(360, ["-m", "benchmarks.families"]),
    "kernels": tests(240, "tests/kernels tests/search"),
    "engine": tests(240, "tests/engine tests/tuning"),
    "attacks": tests(240, "tests/attacks tests/core tests/pipeline tests/studies"),
    "entry-points": tests(
        180,
        "tests/test_evaluation.py tests/test_curves.py tests/test_perturbation.py "
        "tests/test_profiling.py",
    ),
    "speed": pytest_part(
        180, "benchmarks/test_step.py benchmarks/test_passes.py::test_gradient_pass"
    ),
}


def machine() -> str:
    lines = [platform.platform(), f"Python {platform.python_version()}"]
    lines.append(f"robfast {robfast.__version__}")
    packages = {package.name: package.version for package in distributions()}
    lines += [f"{name} {packages.get(name)}" for name in ("torch", "triton", "numpy")]
    if not torch.cuda.is_available():
        return "\n".join([*lines, "no GPU"])
    card = torch.cuda.get_device_properties(0)
    lines.append(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")  # type: ignore[no-untyped-call]
    lines.append(f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    return "\n".join(lines)


def run(part: Part, report: TextIO) -> str:
    """Its outcome. It writes straight to the report, which so survives any kill."""
    command = [sys.executable, "-u", *part.arguments]
    with subprocess.Popen(command, stdout=report, stderr=report, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(part.seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # Python then says where it was
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_SUM_UP)
            return "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and its workers and compilers


def check(path: Path, parts: dict[str, Part]) -> bool:
    """Adds to the report, so that the parts can be run in several calls."""
    has_passed = True
    with path.open("a", encoding="utf-8", buffering=1) as report:
        print(f"\n# Machine\n{machine()}", file=report)
        for name, part in parts.items():
            print(f"\n# {name}\npython {' '.join(part.arguments)}", file=report)
            started = time.monotonic()
            outcome = run(part, report)
            has_passed &= outcome == "passed"
            line = f"{name}: {outcome} after {time.monotonic() - started:.0f} s"
            print(f"\n{line}", file=report)
            print(line, flush=True)
    print(f"The report is in {path}.")
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error(f"the torch of {sys.executable} finds no GPU; name another Python with PY=")
    sys.exit(not check(options.report, {name: PARTS[name] for name in options.parts or PARTS}))


if __name__ == "__main__":
    main()

"""Builds `robfast._core` with ninja. It links no libtorch, so one wheel serves every torch."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
import ninja
from ninja.ninja_syntax import Writer
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NANOBIND = Path(nanobind.include_dir()).parent
INCLUDES = [NANOBIND / "include", NANOBIND / "ext/robin_map/include", sysconfig.get_path("include")]
COMPILE = [
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-fno-strict-aliasing"),
    # Without contraction the step rounds alike on every CPU; without traps selects vectorise.
    *("-ffp-contract=off", "-fno-trapping-math"),
    *(f"-I{folder}" for folder in INCLUDES),
]
if sys.platform == "darwin":  # Apple's clang has no OpenMP runtime
    COMPILE, LINK = [*COMPILE, "-fopenmp-simd"], ["-undefined", "dynamic_lookup"]
else:
    COMPILE, LINK = [*COMPILE, "-fopenmp"], ["-fopenmp"]

# The layers are compiled once for each instruction set. The linker keeps the first copy of a shared
# inline function, so the baseline goes first.
LAYERS = Path("csrc/cpu/layers/run.cpp")
INSTRUCTION_SETS = {"baseline": ""}
if sys.platform == "linux" and platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-mavx2 -mfma", "avx512": "-mavx512f -mfma"}
    COMPILE.append("-DROBFAST_X86")


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        sources = [
            *(Path(name).resolve() for name in ext.sources),
            NANOBIND / "src/nb_combined.cpp",
        ]
        compiler = f"{os.environ.get('CXX', 'c++')} {os.environ.get('CXXFLAGS', '')}"
        with (folder / "build.ninja").open("w") as file:
            writer = Writer(file)
            command = f"{compiler} {shlex.join(COMPILE)} $extra -MD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, depfile="$out.d")
            writer.rule("link", f"{compiler} -shared $in {shlex.join(LINK)} -o $out")
            objects = {f"{source.stem}.o": (source, "") for source in sources}
            for name, flags in INSTRUCTION_SETS.items():
                extra = f"-ffp-contract=fast -DISA={name} {flags}"
                objects[f"{name}.o"] = LAYERS.resolve(), extra
            for target, (source, extra) in objects.items():
                writer.build(target, "compile", str(source), variables={"extra": extra})
            library = Path(self.get_ext_fullpath(ext.name)).resolve()
            writer.build(str(library), "link", list(objects))
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "--quiet", "-C", folder], check=True)


SOURCES = set(Path("csrc").rglob("*.cpp")) - {LAYERS}
setup(
    ext_modules=[Extension("robfast._core", sorted(map(str, SOURCES)))],
    cmdclass={"build_ext": NinjaBuild},
)

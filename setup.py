"""Builds `robfast._core` with ninja. It links no libtorch, so one wheel serves every torch."""

import os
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
            for source in sources:
                flags = {"extra": "-ffp-contract=fast" if source.name == "conv.cpp" else ""}
                writer.build(f"{source.stem}.o", "compile", str(source), variables=flags)
            library = Path(self.get_ext_fullpath(ext.name)).resolve()
            writer.build(str(library), "link", [f"{source.stem}.o" for source in sources])
        subprocess.run([Path(ninja.BIN_DIR) / "ninja", "--quiet", "-C", folder], check=True)


setup(
    ext_modules=[Extension("robfast._core", sorted(map(str, Path("csrc").glob("*.cpp"))))],
    cmdclass={"build_ext": NinjaBuild},
)

"""A file system whose locks fail with ENOSYS, as Lustre's do unless it is mounted with `flock`."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import robfast
from robfast import RobfastError
from tests import toys

NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
int flock(int file, int operation) { return errno = ENOSYS, -1; }
int without(const char* name, int file, int command, void* argument) {
  if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) return errno = ENOSYS, -1;
  return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, name))(file, command, argument);
}
int old(int f, int c, void* a) __asm__("fcntl");
int old(int f, int c, void* a) { return without("fcntl", f, c, a); }
int wide(int f, int c, void* a) __asm__("fcntl64");
int wide(int f, int c, void* a) { return without("fcntl64", f, c, a); }
"""
JOB = """
import sqlite3, sys, pytest, robfast, robfast.bundled as b
with pytest.raises(sqlite3.OperationalError):  # so the locks do fail
    sqlite3.connect("probe").execute("CREATE TABLE t (c)")
job = b.model(), *(part[:30] for part in b.data()), 0.1, "pgd"
first, again = (robfast.evaluate(*job, survivors_of=sys.argv[1], out="out") for _ in range(2))
assert first.summary() == again.summary() and len(again.adversarial) == 30
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_job_runs_resumes_and_reads_format_1(tmp_path):
    library = tmp_path / "no_locks.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=NO_LOCKS, text=True, check=True)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".lock").write_text("1234\nanother-node\n")  # as a killed job leaves it
    subprocess.run(
        [sys.executable, "-c", JOB, Path(__file__).with_name("version-1")],
        env=os.environ | {"LD_PRELOAD": str(library)},
        cwd=tmp_path,
        check=True,
    )
    assert robfast.load(tmp_path / "out").clean.sum() == 23


def test_an_io_error_is_not_called_damage(tmp_path, monkeypatch):
    robfast.evaluate(*toys.wavy(), 0.02, out=tmp_path)
    opened = Path.open

    def failing(path, *arguments, **options):
        if path.name.startswith("records"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing)
    with pytest.raises(RobfastError, match=r"cannot read .* try again"):
        robfast.load(tmp_path)

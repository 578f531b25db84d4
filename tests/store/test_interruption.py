"""Real processes: killed, resumed, spread over workers, and short of disk."""

import os
import random
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import robfast
from robfast.store.folder import Folder
from tests import toys
from tests.store import slow_model

pytestmark = pytest.mark.slow

MODEL = f"{slow_model.__file__}:build"
ROOT = Path(__file__).parents[2]
N = 400


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The job's arguments, its data, and the result of an undisturbed run."""
    images = toys.pictures(N, (3, 4, 4), torch.Generator().manual_seed(5))
    labels = slow_model.build()(images).argmax(1)
    labels[::9] = 0
    data = tmp_path_factory.mktemp("data") / "test.npz"
    np.savez(data, images=images, labels=labels)
    expected = robfast.evaluate(slow_model.build(), images, labels, 0.02, tune="off")
    arguments = [
        "evaluate",
        MODEL,
        "--data",
        data,
        "--layout=nchw",
        "--eps",
        "0.02",
        "--tune",
        "off",
        "--device",
        "cpu",
    ]
    return arguments, expected


def start(*arguments, launcher=(), **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | options.pop("env", {})
    command = [sys.executable, *launcher, "-m", "robfast", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True, **options
    )


def finish(*arguments, **options):
    process = start(*arguments, **options)
    errors = process.communicate(timeout=240)[1]
    assert process.returncode == 0, errors


def interrupt(arguments, out, how, gradients, delay):
    """Send the signal a moment after so many gradient passes."""
    marker = out.with_name("started")
    marker.unlink(missing_ok=True)
    process = start(
        *arguments,
        "--out",
        out,
        env={"STARTED_MARKER": str(marker), "STARTED_AFTER": str(gradients)},
        # A shell's background job ignores SIGINT, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not marker.exists() and process.poll() is None:
        time.sleep(0.005)
    time.sleep(delay)
    process.send_signal(how)
    process.communicate()
    assert process.returncode != 0, "the job ended before the signal"


def assert_same_and_verified(run, arguments, out, expected):
    """Runs what is left of the job in this process."""
    status, _, errors = run(shlex.join(map(str, [*arguments, "--out", out])))
    assert status == 0, errors
    result = robfast.load(out)
    for field in ("clean", "robust", "forwards", "backwards", "margin", "adversarial"):
        assert torch.equal(getattr(result, field), getattr(expected, field)), field
    assert result.audit == expected.audit
    assert run(shlex.join(["verify", str(out), MODEL, "--device", "cpu"]))[0] == 0


def test_killed_three_times_then_stopped_twice(job, run, tmp_path):
    (arguments, expected), out, rng = job, tmp_path / "out", random.Random(0)
    kept = {}
    for how in [signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]:
        size = ["--batch-size", rng.choice([2, 3, 4])]
        interrupt([*arguments, *size], out, how, rng.randrange(20), rng.uniform(0, 0.05))
        now = Folder(out).records
        assert kept.items() <= now.items()
        kept = now
    assert 0 < len(kept) < N
    assert_same_and_verified(run, arguments, out, expected)


def test_two_workers_take_over_from_one(job, run, tmp_path):
    (arguments, expected), out = job, tmp_path / "out"
    interrupt([*arguments, "--batch-size", 4], out, signal.SIGKILL, 30, 0)
    before = set(out.glob("records-*"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    finish(*arguments, "--batch-size", 4, "--out", out, launcher=torchrun, env=loopback)
    logs = {place.log for place in Folder(out).examples.places.values()}
    assert len(logs - before) == 2  # both broke some
    assert Folder(out).is_finished
    assert_same_and_verified(run, arguments, out, expected)


def test_a_full_disk_is_named_and_loses_nothing(job, run, tmp_path):
    (arguments, expected), out = job, tmp_path / "out"
    process = start(
        *(*arguments, "--out", out, "--batch-size", 16),
        env={"STARTED_MARKER": str(tmp_path / "started")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
    )
    (line,) = process.communicate()[1].splitlines()
    assert line.startswith("error: cannot write")
    assert 0 < len(Folder(out).records) < N
    assert_same_and_verified(run, arguments, out, expected)

"""What lasting results cost: writing them, streaming large images, and a second worker."""

import json
import os
import subprocess
import sys
from statistics import median

import pytest
import torch
from torch import nn

import robfast
from benchmarks.bare import in_new_process, peak_bytes
from benchmarks.peers import CASES, seconds
from robfast.core.workers import Workers
from robfast.data.recipe import DataRecipe


@pytest.mark.parametrize("case", CASES)
def test_writing(report, testbed, tmp_path, device, case):
    job, settings = testbed.load(case), {"device": device}
    settings["tune"] = robfast.evaluate(*job, device=device).tuning

    def timed(out):
        return seconds(lambda: robfast.evaluate(*job, out=out, **settings))

    report(
        case, **{"with/without": median(timed(tmp_path / str(i)) / timed(None) for i in range(7))}
    )


def pooling_model():
    """Next to no work of its own, so that the data decides the memory."""
    torch.manual_seed(0)
    head = nn.Linear(3 * 49, 2)
    head.weight.data -= head.weight.data.mean(1, keepdim=True)
    head.bias.data = torch.tensor([0.01, 0])
    return nn.Sequential(nn.AvgPool2d(32), nn.Flatten(), head)


def command_line(*arguments, launcher=(), threads=None):
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [
        sys.executable,
        *launcher,
        "-m",
        "robfast",
        "evaluate",
        "--json",
        *map(str, arguments),
    ]
    return json.loads(subprocess.check_output(command, env=environment))


def stream(pictures, n, out):
    source = DataRecipe(path=str(pictures), n=n).open(Workers())
    decoding = seconds(source.digest)
    result = robfast.evaluate(
        pooling_model(), source, attack=robfast.PGD(steps=3), tune="off", out=out
    )
    return {
        "decoding s": decoding,
        "evaluation s": result.seconds,
        "peak MB": peak_bytes() / 1e6,
        "examples stored": int((result.clean & ~result.robust).sum()),
    }


def test_streaming_memory(report, tmp_path):
    from torchvision.transforms.functional import to_pil_image

    (tmp_path / "pictures" / "0").mkdir(parents=True)
    torch.manual_seed(0)
    for i in range(5000):
        blocks = torch.randint(118, 138, (3, 7, 7), dtype=torch.uint8)
        to_pil_image(blocks).resize((224, 224)).save(tmp_path / f"pictures/0/{i}.jpg")
    for n in (500, 5000):
        report(f"{n} images", **in_new_process(stream, tmp_path / "pictures", n, tmp_path / str(n)))


def test_two_workers(report, tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    torchrun += "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    job = "--attack", "cr", "--device", "cpu", "--out"
    one = command_line(*job, tmp_path / "one", threads=1)
    two = command_line(*job, tmp_path / "two", launcher=torchrun, threads=1)
    report(
        "CR on the bundled model",
        **{"one s": one["seconds"], "one/two": one["seconds"] / two["seconds"]},
    )

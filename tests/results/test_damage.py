"""A damaged folder gets one line that names the fix, and never a wrong example."""

import errno
import json
import os
import shutil

import pytest
import torch

import robfast
from robfast import InputError
from tests.results.stored_jobs import IMAGES, LABELS, RELEASED, run


@pytest.mark.parametrize("is_old", [False, True])
def test_a_damaged_example_is_refused_and_the_named_fix_works(tmp_path, is_old):
    if is_old:
        shutil.copytree(RELEASED / "race", tmp_path, dirs_exist_ok=True)
    first = run("race", out=tmp_path).robust
    data = bytearray((file := next(tmp_path.glob("examples-*"))).read_bytes())
    data[-4:] = bytes(4) if is_old else bytes([data[-4] ^ 1]) + data[-3:]
    file.write_bytes(data)
    for result in (
        lambda: robfast.load(tmp_path, IMAGES, LABELS),
        lambda: run("race", out=tmp_path),
    ):
        with pytest.raises(InputError, match=r"examples-.* is damaged .*; remove it and records-"):
            _ = result().adversarial
    file.unlink()
    next(tmp_path.glob("records-*")).unlink()
    assert torch.equal(run("race", out=tmp_path).robust, first)


def damaged(content):
    """Copies with one key misspelt, or one value of another type."""
    if isinstance(content, list) and content:
        yield from ([part, *content[1:]] for part in ["?", *damaged(content[0])])
    for key, value in content.items() if isinstance(content, dict) else ():
        yield {name + "_" * (name == key): part for name, part in content.items()}
        for other in ("?", None, 1.5, [[]], *damaged(value)):
            yield content | {key: other}


@pytest.mark.parametrize("name", ["job.json", "records-*"])
def test_any_damaged_key_or_value_gets_one_line_or_does_no_harm(tmp_path, name):
    first = run("mask", out=tmp_path)
    file, refused = next(tmp_path.glob(name)), 0
    head, *rest = [file.read_text()] if name == "job.json" else file.read_text().splitlines()
    for content in damaged(json.loads(head)):
        file.write_text("\n".join([json.dumps(content), *rest, ""]))
        try:
            result = robfast.load(tmp_path, IMAGES, LABELS)
            _ = result.summary(), result.methods(), result.adversarial
        except InputError as error:
            refused += "\n" not in str(error)
        else:
            assert torch.equal(result.robust, first.robust)
    assert refused > 50


def test_a_full_disk_leaves_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(robfast.RobfastError, match="No space"):
        run("race", out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]

"""A damaged folder gets one line that names the fix, and never a wrong example."""

import errno
import json
import os
import shutil

import pytest
import torch

import robfast
from robfast import InputError
from robfast.pipeline.resume import SPOT_CHECKS
from robfast.store import writers
from tests import toys
from tests.store.stored_jobs import IMAGES, LABELS, RELEASED, run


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


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("race", "records-*", '"robust"', '"wrong"'),
        ("race", "job.json", '"eps": 0.02', '"eps": 0.03'),
        ("random", "records-*", '"hits": ["', '"hits": ["1'),
        ("0.3-segmentation", "records-*", '"counts": [[0, ', '"counts": [[0, 1'),
    ],
)
def test_an_edit_that_leaves_a_valid_file_is_noticed(tmp_path, name, file, old, new):
    run(name, out=tmp_path)
    path = next(tmp_path.glob(file))
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        robfast.load(tmp_path)


def test_a_lost_line_is_noticed_and_other_spacing_is_no_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "COMMIT_SECONDS", 0)
    first = run("race", out=tmp_path, batch_size=1)
    log = next(tmp_path.glob("records-*"))
    lines = log.read_text().replace(", ", ",").splitlines(keepends=True)
    log.write_text("".join(lines))
    assert torch.equal(robfast.load(tmp_path).robust, first.robust)
    log.write_text("".join([lines[0], *lines[2:]]))
    with pytest.raises(InputError, match="line 2 is not as it was written"):
        robfast.load(tmp_path)


def test_an_older_folder_holds_its_measurements_to_the_model(tmp_path):
    out = shutil.copytree(RELEASED / "0.3-segmentation", tmp_path / "old")
    log = next(out.glob("records-*"))
    log.write_text(log.read_text().replace('"counts": [[0, ', '"counts": [[0, 1', 1))
    with pytest.raises(InputError, match=r"sample \d measures"):
        run("0.3-segmentation", out=out)


def test_a_cut_file_of_examples_is_named_however_late_the_cut(tmp_path):
    job = *toys.wavy(n=40), 0.2, "pgd"
    assert (~robfast.evaluate(*job, out=tmp_path).robust).sum() > SPOT_CHECKS
    file = next(tmp_path.glob("examples-*"))
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(InputError, match=rf"{file.name} is damaged \(.* is cut off"):
        robfast.evaluate(*job, out=tmp_path)

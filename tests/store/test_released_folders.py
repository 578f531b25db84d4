"""Folders that a release wrote open whole, and resume. test_folder.py has those of format 1."""

import json
import shutil

import pytest
import torch

import robfast
from robfast.cli import verify
from robfast.store.folder import Folder
from tests.store import stored_jobs
from tests.store.stored_jobs import IMAGES, JOBS, RELEASED, figures, labels_of

UNFINISHED = [name for name in JOBS if name.startswith("unfinished")]
FINISHED = [name for name in JOBS if name not in UNFINISHED]


def assert_as_released(result, name):
    """A summary may gain keys, and its warnings may be reworded."""
    now, then = figures(result), json.loads((RELEASED / f"{name}.json").read_text())
    summary, released = now.pop("summary"), then.pop("summary")
    assert now == then
    assert len(summary["warnings"]) == len(released.pop("warnings"))
    if released.get("expected"):  # a random model's intervals have come to cover its draws
        for key in ("clean_interval", "robust_interval"):
            assert summary[key] == pytest.approx(released.pop(key), abs=0.06)
    assert {key: summary[key] for key in released} == released


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[re]*-*")}


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_folder_opens_with_its_figures_and_examples(name, tmp_path):
    result = robfast.load(
        shutil.copytree(RELEASED / name, tmp_path / name), IMAGES, labels_of(name)
    )
    assert_as_released(result, name)
    assert not torch.equal(result.adversarial, IMAGES)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_folder_is_returned_by_its_job(name, tmp_path):
    out = shutil.copytree(RELEASED / name, tmp_path / name)
    assert_as_released(stored_jobs.run(name, out=out), name)
    assert files(out) == files(RELEASED / name)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_folder_keeps_its_samples_and_gets_the_rest(name, tmp_path):
    out = shutil.copytree(RELEASED / name, tmp_path / name)
    with pytest.raises(robfast.InputError, match=f"only [1-7] of {len(IMAGES)}"):
        robfast.load(out)
    resumed = stored_jobs.run(name, out=out)
    assert files(RELEASED / name).items() < files(out).items()
    assert figures(robfast.load(out, IMAGES, labels_of(name))) == figures(resumed)
    kept = Folder(RELEASED / name).records
    assert {index: Folder(out).records[index] for index in kept} == kept
    if name.endswith("random"):  # its draws depend on which samples share a batch
        return
    fresh = stored_jobs.run(name)
    added = sorted(set(range(1, len(IMAGES))) - kept.keys())
    assert torch.equal(resumed.backwards[added], fresh.backwards[added])
    assert torch.equal(resumed.adversarial[added], fresh.adversarial[added])


@pytest.mark.parametrize("name", [name for name in JOBS if "0.3" in name])
def test_a_folder_verifies_and_so_does_one_that_was_continued(name, run, monkeypatch):
    shutil.copytree(RELEASED / name, "old")
    if name in UNFINISHED:
        stored_jobs.run(name, out="old")
    monkeypatch.setattr(verify, "model_of", lambda *_: stored_jobs.model_of(name))
    labels = {} if labels_of(name) is None else {"labels": labels_of(name)}
    torch.save({"images": IMAGES, **labels}, "data.pt")
    status, _, err = run("verify old --data data.pt")
    assert status == 0, err


@pytest.mark.parametrize("name", [n for n in FINISHED if "0.3" in n and "curve" not in n])
def test_a_finished_folder_serves_as_a_start(name, tmp_path):
    earlier = robfast.load(RELEASED / name)
    later = stored_jobs.run(name, survivors_of=RELEASED / name, out=tmp_path, seed=1)
    assert Folder(tmp_path).spec.survivors_of == Folder(RELEASED / name).spec
    assert (later.forwards >= earlier.forwards).all()
    if not name.endswith("random"):
        assert (later.margin <= earlier.margin + 1e-5).all()


def test_a_random_model_without_a_fingerprint_is_known_by_its_accuracy(tmp_path):
    edited = stored_jobs.model_of("random")
    edited.register_forward_hook(lambda _, __, logits: logits.roll(1, 1))
    out = shutil.copytree(RELEASED / "0.3-random", tmp_path / "old")
    with pytest.raises(robfast.InputError, match="another model: its accuracy"):
        stored_jobs.run("0.3-random", edited, out=out)

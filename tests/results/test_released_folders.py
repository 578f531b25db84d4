"""Folders that a release wrote open whole, and resume. test_folder.py has those of format 1."""

import json
import shutil

import pytest
import torch

import robfast
from robfast.store.folder import Folder
from tests.results import stored_jobs
from tests.results.stored_jobs import IMAGES, JOBS, LABELS, RELEASED, figures

UNFINISHED = [name for name in JOBS if name.startswith("unfinished")]
FINISHED = [name for name in JOBS if name not in UNFINISHED]


def assert_as_released(result, name):
    """A summary may gain keys, and its warnings may be reworded."""
    now, then = figures(result), json.loads((RELEASED / f"{name}.json").read_text())
    summary, released = now.pop("summary"), then.pop("summary")
    assert now == then
    assert len(summary["warnings"]) == len(released.pop("warnings"))
    assert {key: summary[key] for key in released} == released


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[re]*-*")}


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_folder_opens_with_its_figures_and_examples(name, tmp_path):
    result = robfast.load(shutil.copytree(RELEASED / name, tmp_path / name), IMAGES, LABELS)
    assert_as_released(result, name)
    assert not torch.equal(result.adversarial, IMAGES)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_folder_is_returned_by_its_job(name, tmp_path):
    out = shutil.copytree(RELEASED / name, tmp_path / name)
    assert_as_released(stored_jobs.run(name, out=out), name)
    assert files(out) == files(RELEASED / name)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_folder_resumes_to_the_result_of_a_fresh_run(name, tmp_path):
    out = shutil.copytree(RELEASED / name, tmp_path / name)
    with pytest.raises(robfast.InputError, match=f"only [1-7] of {len(IMAGES)}"):
        robfast.load(out)
    resumed, fresh = stored_jobs.run(name, out=out), stored_jobs.run(name)
    assert files(RELEASED / name).items() < files(out).items()
    assert figures(robfast.load(out, IMAGES, LABELS)) == figures(resumed)
    # The stored samples come from an earlier race, and perhaps from another processor.
    # Their distances also lack the lead against rounding.
    own = ["distances"] if "curve" in name else ["robust"]
    for field in ("clean", *own):
        torch.testing.assert_close(
            getattr(resumed, field), getattr(fresh, field), rtol=0.01, atol=2e-4
        )
    added = sorted(set(range(1, len(IMAGES))) - Folder(RELEASED / name).records.keys())
    assert torch.equal(resumed.backwards[added], fresh.backwards[added])
    assert torch.equal(resumed.adversarial[added], fresh.adversarial[added])

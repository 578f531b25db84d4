"""A folder knows a margin and a surrogate by what they do, and probes within the threat."""

import shutil

import pytest
import torch

import robfast
from robfast import InputError
from robfast.core.norms import Linf
from robfast.core.workers import Workers
from robfast.data.sources import as_source
from robfast.model.opening import Purpose, open_model
from robfast.results.verification import check_fingerprints
from robfast.store.folder import Folder
from tests.store.stored_jobs import IMAGES, LABELS, RADII, RELEASED, lead, model_of

MODEL = model_of("race")


def run(model=MODEL, eps=0.02, **options):
    return robfast.evaluate(model, IMAGES, LABELS, eps, tune="off", device="cpu", **options)


def lead_by(more):
    def changed(logits, labels):
        return lead(logits, labels) + more

    changed.__name__ = "lead"
    return changed


@pytest.mark.parametrize("option", ["out", "survivors_of"])
@pytest.mark.parametrize("is_old", [False, True])
def test_another_margin_of_the_same_name_is_refused(tmp_path, option, is_old):
    if is_old:
        shutil.copytree(RELEASED / "margin", tmp_path, dirs_exist_ok=True)
    first = run(margin=lead, out=tmp_path)
    assert torch.equal(run(margin=lead_by(1e-7), **{option: tmp_path}).robust, first.robust)
    with pytest.raises(InputError, match="another margin function"):
        run(margin=lead_by(-0.01), **{option: tmp_path})


def test_a_surrogate_is_known_by_its_outputs_and_its_gradient(tmp_path):
    first = run(surrogate=lambda x: MODEL(x), out=tmp_path)
    again = run(surrogate=lambda x: MODEL(x) * (1 + 1e-6), out=tmp_path)
    assert torch.equal(again.forwards, first.forwards)
    for other in (lambda x: MODEL(x) + 1, lambda x: MODEL(x.detach() + (x - x.detach()).flip(3))):
        with pytest.raises(InputError, match="another surrogate"):
            run(surrogate=other, out=tmp_path)


def test_a_fingerprint_keeps_to_a_mask(tmp_path):
    first, moved = run(eps=RADII, out=tmp_path), []
    assert Folder(tmp_path).fingerprints.model.eps == first.eps

    def watched(x):
        moved.extend((x[:, None] - IMAGES).abs().sub(RADII).flatten(2).amax(2).amin(1).tolist())
        return MODEL(x)

    folder = Folder(tmp_path)
    source = as_source(IMAGES, LABELS, Workers(), Linf(0).bounds)
    with open_model(
        watched, source, IMAGES.device, threat=folder.threat, purpose=Purpose.INSPECT
    ) as judge:
        moved.clear()
        check_fingerprints(folder, judge)
    assert -1 < max(moved) < 1e-6


def test_a_fingerprint_within_bounds_by_element_matches_at_each_larger_eps(tmp_path):
    bounds, earlier, counts = (IMAGES.amin(0), IMAGES.amax(0)), None, []
    for eps in (0.005, 0.01, 0.02):
        result = run(eps=eps, bounds=bounds, survivors_of=earlier, out=tmp_path / str(eps))
        earlier, counts = tmp_path / str(eps), [*counts, int(result.robust.sum())]
    assert counts == sorted(counts, reverse=True)

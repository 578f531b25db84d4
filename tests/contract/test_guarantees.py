"""Every guarantee, for every kind of job and every entry point. test_coverage.py says why the other
cells cannot apply."""

import pytest
import torch

from robfast.core import limits
from tests.contract import guarantees
from tests.contract.jobs import EVERY_COMBINATION, KINDS, SAMPLES, Job, Kind, cells, job_of

pytestmark = pytest.mark.filterwarnings("ignore:The model is random")
TESTED = {}


def holds_for(guarantee, *entry_points):
    TESTED.setdefault(guarantee, set()).update(entry_points)
    return pytest.mark.parametrize(("entry_point", "kind"), cells(*entry_points))


@pytest.fixture
def job(entry_point, kind, tmp_path):
    return job_of(entry_point, kind, tmp_path)


@holds_for("points", "evaluate", "curve", "perturb")
def test_points_are_allowed(entry_point, job):
    guarantees.points_are_allowed(entry_point, job)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(set(EVERY_COMBINATION) - set(KINDS)), ids=str)
def test_points_are_allowed_in_every_combination(kind):
    guarantees.points_are_allowed("evaluate", Job(kind))


@pytest.mark.parametrize("entry_point", ["evaluate", "perturb"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[1:3] == Kind()[1:3]], ids=str)
def test_a_faulty_threat_is_refused(entry_point, job):
    guarantees.a_faulty_threat_is_refused(entry_point, job)


@holds_for("checks", "evaluate", "curve", "corruptions")
def test_the_model_is_checked(entry_point, job):
    guarantees.a_model_that_depends_on_its_batch_is_refused(entry_point, job)


@holds_for("as_found", "evaluate", "curve", "perturb", "corruptions")
def test_the_model_is_left_as_found(entry_point, job):
    guarantees.the_model_is_left_as_found(entry_point, job)


@holds_for("hidden_gradient", "evaluate", "curve", "perturb")
def test_a_hidden_gradient_is_attacked_or_reported(entry_point, job):
    guarantees.a_hidden_gradient_is_attacked_or_reported(entry_point, job)


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "cr"])
def test_a_lone_attack_reports_a_hidden_gradient(attack):
    guarantees.a_hidden_gradient_is_attacked_or_reported("evaluate", Job(Kind()), attack=attack)


@holds_for("monotony", "evaluate", "curve")
def test_more_is_never_weaker(entry_point, job, tmp_path):
    guarantees.more_is_never_weaker(entry_point, job, tmp_path)


@holds_for("interruption", "evaluate", "curve", "corruptions")
def test_finished_samples_survive(entry_point, kind, tmp_path, monkeypatch):
    job = job_of(entry_point, kind, tmp_path, samples=2 * SAMPLES)
    guarantees.finished_samples_survive(entry_point, job, tmp_path, monkeypatch)


@holds_for("folder", "evaluate", "curve", "corruptions")
def test_a_folder_notices_changes(entry_point, job, tmp_path):
    guarantees.a_folder_notices_changes(entry_point, job, tmp_path / "out")


@holds_for("limits", "evaluate", "curve", "corruptions")
def test_too_much_is_refused_early(entry_point, kind, tmp_path, monkeypatch):
    job = job_of(entry_point, kind, tmp_path, samples=50 * SAMPLES)
    guarantees.too_much_is_refused_early(entry_point, job, monkeypatch)


@holds_for("rows", "evaluate", "corruptions")
def test_only_like_figures_share_a_table(entry_point, job, tmp_path, run):
    guarantees.only_like_figures_share_a_table(entry_point, job, tmp_path / "board", run)


@holds_for("points", "verify")
def test_verify_holds_points_to_the_threat(job, verify, tmp_path):
    job.run("evaluate", out="out")
    assert verify(job, "out")[0] == 0
    examples = next((tmp_path / "out").glob("examples-*"))
    pixels = torch.frombuffer(bytearray(examples.read_bytes()), dtype=torch.float32)
    examples.write_bytes((1 - pixels).numpy().tobytes())
    assert verify(job, "out")[0] != 0


@holds_for("as_found", "verify")
def test_verify_leaves_the_model_as_found(job, verify):
    model = guarantees.in_training(job)
    job.run("evaluate", model, out="out")
    before = guarantees.state_of(model, job)
    assert verify(job, "out", model)[0] == 0
    assert guarantees.state_of(model, job) == before


@holds_for("checks", "verify")
def test_verify_checks_the_model(job, verify):
    job.run("evaluate", out="out")
    status, error = verify(job, "out", job.around(guarantees.BatchMean(), job.network))
    assert status != 0
    assert "depends on" in error


@holds_for("folder", "verify")
def test_verify_notices_changes(job, verify, tmp_path):
    job.run("evaluate", out="out")
    for model in guarantees.other_models(job):
        assert verify(job, "out", model)[0] != 0
    assert verify(job, "out", images=job.images.flip(3))[0] != 0
    guarantees.damage(tmp_path / "out")
    assert "damaged" in verify(job, "out")[1]


@holds_for("limits", "verify")
def test_verify_refuses_too_much(job, verify, monkeypatch):
    job.run("evaluate", out="out")
    monkeypatch.setattr(limits, "LOGITS", SAMPLES)
    assert "limit" in verify(job, "out")[1]

"""The guarantees for `audit`, which takes a result where the other entry points take data."""

import pytest

import robfast
from robfast.core import limits
from robfast.store import writers
from tests.contract import guarantees
from tests.contract.jobs import SAMPLES, Job
from tests.contract.test_guarantees import holds_for

pytestmark = pytest.mark.usefixtures("short_audit")
GRADED = "segmentation", "regression", "embedding"  # whose figure is no count of survivors


@pytest.fixture
def job(entry_point, kind):
    job = Job(kind)
    if kind.threat in ("L0", "patch"):  # at two pixels, even one weak step leaves no survivor
        job.threat = job.threat._replace(eps=1)
    return job


def weak_result(job, model=None, **options):
    if job.kind.threat == "L0":  # where one step is a whole pixel
        options["attack"] = robfast.Square(queries=1)
    elif job.kind.access == "gradients":
        options["attack"] = robfast.PGD(steps=1, relative_step=0.01, random_start=False)
    elif job.kind.access != "none":
        options["queries"] = 10
    return job.run("evaluate", model, **options)


def has_gradient_rows(job):
    return job.kind.access == "gradients" and job.kind.task not in GRADED


@holds_for("points", "audit")
def test_added_points_are_allowed(job):
    report = robfast.audit(weak_result(job), job.model)
    assert report.found or not has_gradient_rows(job)
    points = report.add_examples().adversarial
    assert job.threat.size(points.double() - job.images.double()).max() <= job.threat.eps
    assert 0 <= points.min() <= points.max() <= 1


@holds_for("monotony", "audit")
def test_added_examples_only_lower_the_figure(job, tmp_path):
    result = weak_result(job, out=tmp_path)
    report = robfast.audit(result, job.model)
    report.add_examples()
    stored = robfast.load(tmp_path)
    assert (result.robust != stored.robust).nonzero()[:, 0].tolist() == report.found
    assert not stored.robust[report.found].any()


@holds_for("checks", "audit")
def test_the_model_is_checked(job):
    with pytest.raises(robfast.InputError, match="depends on"):
        robfast.audit(weak_result(job), job.around(guarantees.BatchMean(), job.network))


@holds_for("as_found", "audit")
def test_the_model_is_left_as_found(job):
    model = guarantees.in_training(job)
    result = weak_result(job, model)
    before = guarantees.state_of(model, job)
    robfast.audit(result, model)
    assert guarantees.state_of(model, job) == before


@pytest.mark.slow
@holds_for("hidden_gradient", "audit")
def test_a_result_on_a_hidden_gradient_does_not_pass(job):
    model = job.around(guarantees.Hiding(1), job.network)
    report = robfast.audit(weak_result(job, model), model)
    verdict = "failed" if has_gradient_rows(job) else "does not apply"
    assert report.rows["adaptive attack"].verdict == verdict
    assert not report.passed


@pytest.mark.slow
@holds_for("interruption", "audit")
def test_finished_rows_survive(job, tmp_path, monkeypatch):
    if not has_gradient_rows(job):
        pytest.skip("it has too little work to interrupt")
    monkeypatch.setattr(writers, "COMMIT_SECONDS", 0)
    counter = guarantees.Interrupting(folder=tmp_path / "interrupted")
    model = job.around(counter, job.network)
    result = weak_result(job, model)

    def audited(name):
        counter.state["seen"] = 0
        report = robfast.audit(result, model, out=tmp_path / name)
        return report.found, counter.state["seen"]

    found, whole = audited("whole")
    counter.state["rows"] = 0.9 * whole
    with pytest.raises(KeyboardInterrupt):
        audited("interrupted")
    kept = {log: log.read_bytes() for log in tmp_path.glob("killed/*/records-*")}
    assert len(kept) >= 3
    assert audited("killed")[0] == found
    assert {log: log.read_bytes() for log in kept} == kept
    assert len(list(tmp_path.glob("killed/*/records-*"))) <= len(list(tmp_path.glob("whole/*"))) + 1


@holds_for("folder", "audit")
def test_another_model_other_data_and_damage_are_noticed(job, tmp_path):
    result = weak_result(job, out=tmp_path)
    for model in guarantees.other_models(job):
        with pytest.raises(robfast.InputError, match="another model"):
            robfast.audit(result, model)
    with pytest.raises(robfast.InputError, match="not the images"):
        robfast.audit(robfast.load(tmp_path, job.images.flip(3), job.labels), job.model)
    robfast.audit(result, job.model)
    file = tmp_path / "audit" / "audit.json"
    file.write_text(file.read_text().replace('"seed": 0', '"seed": 1'))
    with pytest.raises(robfast.InputError, match="damaged"):
        robfast.load(tmp_path)


@holds_for("limits", "audit")
def test_too_much_is_refused(job, monkeypatch):
    if job.kind.task in GRADED:
        pytest.skip("no row applies, so no memory is taken")
    result = weak_result(job)
    monkeypatch.setattr(limits, "LOGITS", SAMPLES)
    with pytest.raises(robfast.InputError, match="limit"):
        robfast.audit(result, job.model)

"""The race, its audit and its masking check."""

import random

import pytest
import torch

import robfast
from benchmarks import linear
from robfast import InputError, bundled
from robfast.attacks.race.efforts import EFFORTS
from robfast.attacks.run import Attack
from robfast.core.record import Note, Record
from robfast.pipeline import stages
from robfast.pipeline.stages import Stages
from robfast.results.findings import Audit, audit_of
from robfast.results.statistics import upper_bound
from tests import toys

EPS = 0.02


@pytest.fixture(scope="module")
def fashion(device):
    images, labels = bundled.data()
    return bundled.model().to(device), images[:60].to(device), labels[:60]


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize("effort", ["fast", "standard", "thorough"])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_finds_a_linear_models_exact_robust_set(effort, classes, device):
    model, images, labels, worst = toys.linear(200, classes, device=device)
    result = robfast.evaluate(model, images, labels, EPS, effort=effort)
    assert torch.equal(result.robust, worst > 0)
    assert not result.warnings


def test_a_thousand_classes_cost_no_more_than_ten(device):
    model, images, labels, worst = toys.linear(300, 1000, eps=0.01, device=device)
    result = robfast.evaluate(model, images, labels, 0.01)
    assert torch.equal(result.robust, worst > 0)
    assert (result.forwards + result.backwards)[result.robust].median() < 50


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("1000" in name)) for name in linear.CLASSES],
)
def test_a_class_with_a_low_logit_and_a_steep_slope_is_found(name):
    job = linear.load(name)
    exact = linear.exactly_robust(*job)
    assert torch.equal(robfast.evaluate(*job).robust, exact)
    by_logit = robfast.evaluate(*job, robfast.APGD(steps=2, loss="margin-t"))
    assert by_logit.robust.sum() > exact.sum() + 10


def test_an_attack_that_asks_for_no_survey_can_still_run_the_race():
    class Wrapper(Attack):
        search, shelves = robfast.Race().search, robfast.Race().shelves

    model, images, labels, worst = toys.linear()
    assert torch.equal(robfast.evaluate(model, images, labels, EPS, Wrapper()).robust, worst > 0)


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("factor", [2**-10, 2**10])
def test_scaling_logits_by_a_power_of_two_changes_nothing_at_all(factor, device):
    model, images, labels = toys.wavy(n=60, device=device)
    plain = robfast.evaluate(model, images, labels, EPS)
    scaled = robfast.evaluate(lambda x: factor * model(x), images, labels, EPS)
    assert torch.equal(plain.adversarial, scaled.adversarial)
    assert torch.equal(plain.forwards, scaled.forwards)


@pytest.mark.parametrize(
    "output", [lambda z: z + 100, lambda z: z.softmax(1), lambda z: z.log_softmax(1)]
)
def test_shifted_logits_and_probabilities_work(output, device):
    model, images, labels, worst = toys.linear(200, 10, device=device)
    result = robfast.evaluate(lambda x: output(5 * model(x)), images, labels, EPS)
    assert torch.equal(result.robust, worst > 0)
    assert not result.warnings


@pytest.mark.usefixtures("tuned")
def test_a_healthy_model_gets_no_warning_and_the_race_is_near_cr_for_less(fashion):
    race, cr = (robfast.evaluate(*fashion, bundled.EPS, name) for name in ("race", "cr"))
    assert not race.warnings
    assert "off" not in (race.tuning, cr.tuning)
    assert race.robust.sum() <= cr.robust.sum() + 1
    assert 2 * (race.forwards + race.backwards).sum() < (cr.forwards + cr.backwards).sum()


def ambush(x):
    """Nine rivals. One far behind is flat at the clean image, and wins away from it."""
    decoys = -torch.arange(1.0, 10, device=x.device) + x[:, :1]
    away = (x - 0.5).abs().mean(1, keepdim=True)
    rivals = decoys + (torch.arange(9, device=x.device) == 5) * 400 * (away - 0.02).relu()
    return torch.cat([torch.ones_like(away), rivals], 1)


AMBUSHED = torch.full((800, 16), 0.5), [0] * 800, 0.1


def test_a_fall_in_the_audit_gives_its_search_to_the_other_survivors(device):
    images, labels, eps = AMBUSHED
    result = robfast.evaluate(ambush, images.to(device), labels, eps)
    assert result.audit.fell == result.audit.audited == 800
    assert (result.robust_accuracy, result.warnings) == (0, [])
    assert (ambush(result.adversarial).argmax(1) != 0).all()


def test_fast_effort_only_warns_of_a_fall_in_the_audit(capsys):
    result = robfast.evaluate(ambush, *AMBUSHED, effort="fast")
    assert 0 < result.audit.fell == (~result.robust).sum() < 20
    assert "standard" in result.warnings[0]
    assert result.warnings[0] in capsys.readouterr().err


def test_a_job_that_stopped_before_its_full_audit_finishes_it(tmp_path, monkeypatch):
    whole = robfast.evaluate(ambush, *AMBUSHED)
    with monkeypatch.context() as patch:
        patch.setattr(Stages, "full_audit", lambda self, finished: [])
        assert robfast.evaluate(ambush, *AMBUSHED, out=tmp_path).warnings
    resumed = robfast.evaluate(ambush, *AMBUSHED, out=tmp_path)
    assert (resumed.audit, resumed.warnings) == (whole.audit, [])
    assert torch.equal(resumed.adversarial, whole.adversarial)


def test_a_later_stage_does_not_inherit_the_audit(tmp_path):
    model, data = torch.nn.Identity(), (torch.full((800, 16), 0.5), [0] * 800, 0.1)
    model.forward = ambush
    assert robfast.evaluate(model, *data, effort="fast", out=tmp_path).audit.fell
    later = robfast.evaluate(model, *data, robfast.PGD(steps=1), survivors_of=tmp_path)
    assert (later.audit.audited, later.warnings) == (0, [])


@pytest.mark.usefixtures("untuned")
def test_the_audit_takes_its_share_and_no_verdict_depends_on_another_sample(device):
    model, images, labels, _ = toys.linear(3000, 10, device=device)
    whole = robfast.evaluate(model, images, labels, EPS)
    assert 1 / 400 < whole.audit.audited / whole.robust.sum() < 1 / 50
    assert whole.audit.fell == 0
    part = robfast.evaluate(model, images[:500], labels[:500], EPS)
    assert torch.equal(part.forwards, whole.forwards[:500])


def test_thin_successes_raise_no_alarm(monkeypatch):
    def barely(x):
        return torch.stack([torch.ones_like(x[:, 0]), 1 + (x[:, 0] - 0.75 + 1e-6)], 1)

    monkeypatch.setitem(EFFORTS, "standard", EFFORTS["standard"]._replace(audited=4))
    result = robfast.evaluate(barely, [[0.5]] * 3, [0] * 3, 0.25, robfast.Race())
    assert result.thin.all()
    assert (result.audit.audited, result.warnings) == (0, [])


def test_the_audit_speaks_in_points_only_when_it_has_something_to_say():
    assert "at most 1.4 points" in Audit(182, 0, upper_bound(0, 182)).verdict(0.84)
    assert not Audit(1, 0, upper_bound(0, 1)).is_telling(0.84)
    assert Audit(1, 1, 1).is_telling(0.84)


def test_the_audits_bound_holds_though_close_survivors_are_drawn_more_often():
    """Every miss is among those that are drawn least."""
    rng, covered = random.Random(0), 0
    for _ in range(60):
        records = [
            Record(index, 0, notes={Note.CLOSE} if index < 200 else set()) for index in range(1000)
        ]
        for record in records:
            if rng.random() < (0.4 if Note.CLOSE in record.notes else 0.05):
                is_miss = record.id >= 900
                record.notes |= {Note.AUDITED} if is_miss else {Note.AUDITED, Note.AUDIT_SURVIVED}
                record.verdict = "broken" if is_miss else "robust"
        left = [record for record in records if record.robust]
        covered += audit_of(records).bound >= sum(record.id >= 900 for record in left) / len(left)
    assert covered >= 57


def test_a_class_that_is_steep_on_one_image_alone_is_opened():
    """The calibration's images never switch on the unit that the last class depends on."""

    def model(x):
        decoys = -torch.arange(1.0, 6) / 10 + x[:, :5] - 0.75
        steep = 40 * (x[:, 5:6] - 0.6).relu() - 1
        return torch.cat([torch.zeros_like(steep), decoys, steep], 1)

    images = torch.full((20, 6), 0.3)
    images[:, :5], images[-1, 5] = 0.5, 0.601
    result = robfast.evaluate(model, images, [0] * 20, 0.1)
    assert result.robust.tolist() == [True] * 19 + [False]
    assert robfast.evaluate(model, images, [0] * 20, 0.1, effort="fast").robust.all()


def test_the_bound_is_clopper_pearsons():
    assert upper_bound(0, 100) == pytest.approx(1 - 0.05**0.01)
    assert upper_bound(9, 10) == pytest.approx(0.95**0.1)
    assert upper_bound(1, 10) == pytest.approx(0.3942, abs=1e-4)
    assert upper_bound(0, 0) == 1


class Backward(torch.autograd.Function):
    """The identity, with its gradient multiplied by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (lambda x: Backward.apply(x, 0), "are zero"),
        (lambda x: Backward.apply(x, torch.nan), "are not finite"),
        (lambda x: Backward.apply(x, -1), "do not predict"),
        (lambda x: x + 1e-4 * (1e6 * x).sin(), "do not predict"),
    ],
)
def test_masked_gradients_go_to_square_with_a_warning(mask, reason, device, monkeypatch):
    monkeypatch.setattr(stages, "bridged", lambda search, threat, seed: search)
    monkeypatch.setattr(stages, "proxy_searches", lambda search, threat, seed: [])
    model, images, labels, worst = toys.linear(40, eps=5 / 255, device=device)
    result = robfast.evaluate(lambda x: model(mask(x)), images, labels, 5 / 255)
    assert any(reason in warning for warning in result.warnings)
    assert result.robust.sum() <= (worst > 0).sum() + 1 < 35


def test_other_attacks_warn_of_a_missing_gradient():
    model, images, labels, _ = toys.linear()
    flat = robfast.evaluate(lambda x: model(x.detach() + 0 * x), images, labels, EPS, "cr")
    (warning,) = flat.warnings
    assert "zero or not finite" in warning
    assert not robfast.evaluate(model, images, labels, EPS, "cr").warnings


def test_the_gradients_of_checks_and_tuning_raise_no_warning(tmp_path):
    model, images, labels, _ = toys.linear()
    square = robfast.Square(queries=5)
    result = robfast.evaluate(model, images, labels, 1e-4, square, tune="frozen", out=tmp_path)
    assert result.backwards[result.robust].sum() > 1
    assert result.warnings == robfast.load(tmp_path).warnings == []


def test_effort_needs_the_race():
    with pytest.raises(InputError, match="a setting of the race"):
        robfast.evaluate(*toys.wavy(), attack="cr", effort="thorough")
    with pytest.raises(InputError, match="unknown effort"):
        robfast.evaluate(*toys.wavy(), effort="heroic")

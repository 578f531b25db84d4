import math

import pytest
import torch

import robfast
from benchmarks import linear
from robfast import InputError, stop_rules
from robfast.core.norms import THREATS
from tests import toys

norms = pytest.mark.parametrize("norm", toys.RADII)


@pytest.fixture
def on_the_boundary(monkeypatch):
    """Examples take no lead against rounding, so that a distance is the search's alone."""
    monkeypatch.setattr(stop_rules, "LEAST_LEAD", 0)


def assert_verified(found, model, images, labels):
    points, broken = found.adversarial, found.distances.isfinite()
    change = (points.double() - images.double()).flatten(1).cpu()
    lengths = torch.linalg.vector_norm(change, THREATS[found.norm].order, 1)
    torch.testing.assert_close(lengths, found.distances.where(broken, 0), atol=0, rtol=1e-12)
    assert torch.equal((model(points).argmax(1) != labels).cpu(), broken)
    assert 0 <= points.min() <= points.max() <= 1


@pytest.mark.usefixtures("on_the_boundary")
@norms
@pytest.mark.parametrize("effort", ["fast", "standard", "thorough"])
def test_a_linear_models_distances_are_found(norm, effort):
    model, images, labels, _ = toys.linear()
    found = robfast.curve(model, images, labels, norm, effort=effort)
    assert_verified(found, model, images, labels)
    ratios = found.distances / linear.smallest_distances(model, images, labels, norm)
    assert ratios.min() > 0.9999
    assert ratios.mean() < (1.01 if effort == "fast" else 1.003)


@pytest.mark.usefixtures("untuned")
@norms
def test_every_pass_is_counted_and_wrong_images_are_at_zero(norm, device):
    (model, images, labels), rows = toys.wavy(device=device), []
    labels[3] = (labels[3] + 1) % 5
    hook = model.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    found = robfast.curve(model, images, labels, norm)
    hook.remove()
    assert found.forwards.sum() == sum(rows)
    assert (found.distances == 0).nonzero().tolist() == [[3]]
    assert found.robust_accuracy(0) == found.clean_accuracy == 23 / 24
    assert found.robust_accuracy(found.median) == 0.5
    assert_verified(found, model, images, labels)


@norms
def test_examples_lead_clearly_at_little_cost(norm):
    model, images, labels, _ = toys.linear()
    found, clean = robfast.curve(model, images, labels, norm), model(images)
    logits = model(found.adversarial)
    leads = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
    assert (leads / (clean.amax(1) - clean.amin(1))).min() > 0.99 * stop_rules.LEAST_LEAD
    exact = linear.smallest_distances(model, images, labels, norm)
    assert found.distances.mean() < 1.01 * exact.mean()


@pytest.mark.usefixtures("untuned", "on_the_boundary")
@norms
def test_max_eps_saves_the_work_beyond_it(norm):
    (model, images, labels, _), eps = toys.linear(), toys.RADII[norm] / 3
    whole, short = (robfast.curve(model, images, labels, norm, max_eps=e) for e in (None, eps))
    assert_verified(short, model, images, labels)
    assert torch.equal(short.distances.isinf(), whole.distances > eps)
    assert short.backwards.sum() < 0.7 * whole.backwards.sum()
    assert short.summary()["median"] is None
    assert short.plot().axes[0].get_xlim()[1] == pytest.approx(eps)
    with pytest.raises(InputError, match="raise max_eps"):
        short.robust_accuracy(2 * eps)


@pytest.mark.usefixtures("untuned")
def test_distances_do_not_depend_on_the_batch():
    model, images, labels = toys.wavy(8)
    first, second = (
        robfast.curve(toys.RowByRow(model), images, labels, "L2", batch_size=n) for n in (3, 64)
    )
    assert torch.equal(first.distances, second.distances)


@norms
def test_a_model_without_gradients_is_queried_with_a_warning(norm):
    model, images, labels, _ = toys.linear(8)
    weight = model[1].weight.detach().numpy()

    def black_box(x):
        return torch.from_numpy(x.detach().flatten(1).numpy() @ weight.T)

    found = robfast.curve(black_box, images, labels, norm, effort="fast")
    assert_verified(found, black_box, images, labels)
    assert found.distances.isfinite().all()
    assert "gradient is masked" in found.warnings[0]


def test_a_constant_model_has_no_boundary():
    images, labels = toys.linear(4)[1], torch.zeros(4).long()
    logits = torch.tensor([1.0, 0])
    found = robfast.curve(lambda x: logits + 0 * x[:, 0, 0, :2], images, labels, effort="fast")
    assert found.distances.tolist() == [math.inf] * 4
    assert found.plot().axes


@pytest.mark.usefixtures("untuned")
@pytest.mark.slow
def test_a_curve_cut_short_resumes_to_the_same_distances(tmp_path):
    (inner, images, labels), calls, limit = toys.wavy(24), [], [math.inf]

    def model(x):
        calls.append(len(x))
        if sum(calls) > limit[0]:
            raise KeyboardInterrupt
        return toys.RowByRow(inner)(x)

    whole = robfast.curve(model, images, labels, "L1", batch_size=2)
    total = sum(calls)
    limit[0], calls[:] = 0.7 * total, []
    with pytest.raises(KeyboardInterrupt):
        robfast.curve(model, images, labels, "L1", batch_size=2, out=tmp_path)
    limit[0], calls[:] = math.inf, []
    resumed = robfast.curve(model, images, labels, "L1", batch_size=2, out=tmp_path)
    assert sum(calls) < 0.8 * total
    for found in (resumed, robfast.load(tmp_path, images, labels)):
        assert torch.equal(found.distances, whole.distances)
        assert torch.equal(found.adversarial, whole.adversarial)
    with pytest.raises(InputError, match="another job"):
        robfast.evaluate(model, images, labels, 48, norm="L1", out=tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_eps": 0}, "above 0"),
        ({"max_eps": torch.ones(2)}, "one number"),
        ({"effort": "hard"}, "effort"),
        ({"norm": "L3"}, "unknown norm"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        robfast.curve(*toys.wavy(), **settings)


def test_a_random_model_is_refused():
    model, images, labels = toys.wavy()
    with pytest.raises(robfast.InputError, match="run `evaluate` at each radius"):
        robfast.curve(lambda x: model(x + 0.1 * torch.randn_like(x)), images, labels)

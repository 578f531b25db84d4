"""Each task, on models whose worst case is known exactly."""

import json
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, interpolate
from torch.utils.data import DataLoader, TensorDataset

import robfast
from robfast import InputError
from robfast.core.norms import THREATS
from robfast.data.sources import TensorSource
from robfast.model.batching import BatchSize
from robfast.model.opening import Purpose, open_model
from robfast.tasks import Embedding, MultiLabel, Regression, Segmentation

RADII = {"Linf": 0.01, "L2": 0.06, "L1": 0.15}
DUALS = {"Linf": 1, "L2": 2, "L1": torch.inf}


def linear(outputs):
    """The images are far enough from the pixel range's ends that it cuts no ball."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, outputs)).requires_grad_(False)
    model[1].weight.normal_().mul_(torch.rand(outputs, 1) + 0.3)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    return model, 0.3 + 0.4 * torch.rand(40, 3, 4, 4)


def segmenter():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1))
    images = torch.rand(6, 3, 12, 16)
    model.requires_grad_(False)[2].bias -= model(images).mean((0, 2, 3))
    labels = model(images).argmax(1)
    labels[:, :2], labels[:, 3] = 255, 1
    return model, images, labels


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("outputs", [1, 20])
def test_regression_is_exact(norm, outputs):
    model, images = linear(outputs)
    labels = model(images) + 0.1 * torch.randn(40, outputs)
    errors = (model(images) - labels).abs()
    worst = (errors + RADII[norm] * model[1].weight.norm(DUALS[norm], 1)).amax(1)
    task = Regression(tolerance=float(worst.quantile(0.5)))
    result = robfast.evaluate(model, images, labels.squeeze(1), RADII[norm], norm=norm, task=task)
    torch.testing.assert_close(
        (model(result.adversarial) - labels).abs().amax(1), worst, rtol=1e-3, atol=0
    )
    assert torch.equal(result.robust, worst <= task.tolerance)
    expected = errors.amax(1).mean().item(), worst.mean().item()
    assert result.metrics["mean_error"] == pytest.approx(expected, rel=1e-3)
    assert result.metrics["worst_error"].attacked == pytest.approx(worst.max().item(), rel=1e-3)
    assert THREATS[norm](RADII[norm]).allows(result.adversarial, images).all()


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize(("outputs", "share"), [(3, 0.5), (40, 0.03)])
def test_multilabel_is_exact(norm, outputs, share):
    (model, images), eps = linear(outputs), share * RADII[norm]
    labels = model(images) > 0
    labels[0, 0] ^= True
    exact = (model(images).abs() > eps * model[1].weight.norm(DUALS[norm], 1)).all(1)
    exact[0] = False
    result = robfast.evaluate(model, images, labels, eps, norm=norm, task="multilabel")
    assert 5 < exact.sum() < 35
    assert torch.equal(result.robust, exact)
    assert torch.equal(((model(result.adversarial) > 0) == labels).all(1), exact)
    assert result.metrics["accuracy"] == (39 / 40, int(exact.sum()) / 40)


@pytest.mark.parametrize("norm", RADII)
def test_segmentation_figures_are_those_of_its_points(norm):
    model, images, labels = segmenter()
    result = robfast.evaluate(
        model, images, labels, 10 * RADII[norm], norm=norm, task="segmentation"
    )
    for side, points in enumerate((images, result.adversarial)):
        chosen, truth = (maps[labels != 255] for maps in (model(points).argmax(1), labels))
        pairs = [(chosen == k, truth == k) for k in range(4)]
        iou = [int((a & b).sum()) / int((a | b).sum()) for a, b in pairs]
        assert result.metrics["pixel_accuracy"][side] == int((chosen == truth).sum()) / len(truth)
        assert result.metrics["iou"][side] == pytest.approx(dict(enumerate(iou)))
        assert result.metrics["miou"][side] == pytest.approx(sum(iou) / 4)
    assert result.metrics["miou"].attacked < 0.8 * result.metrics["miou"].clean
    with pytest.raises(InputError, match="read `metrics`"):
        _ = result.robust_accuracy
    assert json.loads(json.dumps(result.summary()))["robust_accuracy"] is None
    assert pickle.loads(pickle.dumps(result)).metrics == result.metrics


def test_segmentation_ignores_the_logits_scale_and_form():
    model, images, labels = segmenter()
    forms = model, lambda x: {"out": 1024 * model(x), "aux": x}, lambda x: model(x) / 1024
    first, *others = (
        robfast.evaluate(form, images, labels, 0.03, task=Segmentation(threshold=0.5), tune="off")
        for form in forms
    )
    assert all(other.metrics == first.metrics for other in others)


def test_logits_at_a_lower_resolution_are_enlarged():
    model, images, labels = segmenter()
    small = nn.Sequential(model, nn.AvgPool2d(4))
    result = robfast.evaluate(small, images, labels, 0, task="segmentation")
    right = interpolate(small(images), (12, 16), mode="bilinear").argmax(1) == labels
    assert result.metrics["pixel_accuracy"].clean == int(right.sum()) / int((labels != 255).sum())


@pytest.mark.parametrize("norm", RADII)
def test_an_embedding_moves_away_from_its_own_or_towards_a_strangers(norm):
    (model, images), eps = linear(8), 2 * RADII[norm]
    own = robfast.evaluate(model, images, None, eps, norm=norm, task="embedding")
    apgd = robfast.evaluate(model, images, None, eps, "apgd-ce", norm=norm, task="embedding")
    cosines = cosine_similarity(model(own.adversarial), model(images))
    assert own.metrics["cosine"] == pytest.approx((1, cosines.mean().item()))
    assert 1 - own.metrics["cosine"].attacked > 0.97 * (1 - apgd.metrics["cosine"].attacked)
    match, references = torch.arange(40) % 2 == 0, model(images).roll(1, 0)
    pairs = robfast.evaluate(model, images, references, eps, norm=norm, task=Embedding(0.1, match))
    before, after = (cosine_similarity(model(x), references) for x in (images, pairs.adversarial))
    assert torch.equal(after < before, match)
    assert torch.equal(pairs.robust, (after > 0.1) == match)


@pytest.mark.parametrize("task", ["segmentation", "multilabel", "regression", "embedding"])
def test_a_task_is_stored_and_perturbs(task, tmp_path):
    model, images, labels = segmenter() if task == "segmentation" else (*linear(5), None)
    job = model, images, labels, 0.05
    first = robfast.evaluate(*job, task=task, out=tmp_path)
    for again in (
        robfast.evaluate(*job, task=task, out=tmp_path),
        robfast.load(tmp_path, *job[1:3]),
    ):
        assert again.metrics == first.metrics
        assert torch.equal(again.adversarial, first.adversarial)
    assert (robfast.perturb(*job, task=task) - images).abs().max() == pytest.approx(0.05, abs=1e-6)


def test_data_sets_and_loaders_give_the_same_figures():
    model, images, labels = segmenter()
    pairs = TensorDataset(images, labels)
    forms = (
        (images, labels),
        (pairs,),
        (list(pairs),),
        (DataLoader(pairs, 4, collate_fn=lambda b: torch.utils.data.default_collate(b)),),
    )
    first, *others = (
        robfast.evaluate(model, *form, eps=0.03, task="segmentation", tune="off") for form in forms
    )
    assert all(other.metrics == first.metrics for other in others)


def test_what_suits_another_task_names_it():
    (model, images), (maps, pictures, masks) = linear(5), segmenter()
    for job, task, words in [
        ((maps, pictures, masks), None, "segmentation"),
        ((maps, pictures, [0] * 6), None, "segmentation"),
        ((maps, pictures, masks), "regression", "segmentation"),
        ((model, images, model(images) > 0), None, "multilabel"),
        ((model, images, model(images)[:, 0]), None, "regression"),
        ((model, images, model(images)), "multilabel", "regression"),
        ((lambda x: {"pooler_output": model(x)}, images, [0] * 40), None, "embedding"),
        ((model, images, [0] * 40), "segmentation", "for a classifier"),
        ((lambda x: model(x).sigmoid(), images, None), MultiLabel(), "threshold=0.5"),
        ((maps, pictures, masks), Segmentation(ignore=-1), "the value 255"),
    ]:
        with pytest.raises(InputError, match=words):
            robfast.evaluate(*job, 0.01, task=task)


def test_large_maps_neither_fill_the_first_batch_nor_are_fused(capsys):
    model, images = nn.Conv2d(3, 150, 1), torch.rand(2, 3, 64, 64)
    source = TensorSource(images, torch.zeros(2, 64, 64), has_classes=False)
    batch = BatchSize(64, is_provisional=True)
    with open_model(
        model, source, images.device, objective=Segmentation(), batch=batch, purpose=Purpose.INSPECT
    ):
        assert batch.rows < 32
    robfast.evaluate(model, images, None, 0.01, "fgsm", task="segmentation", tune="frozen+fused")
    assert "so large a map" in capsys.readouterr().err


def test_a_lone_probability_map_is_not_measured_as_a_logit():
    model, images, _ = segmenter()

    def squashed(x):
        return model(x)[:, :1].sigmoid()

    with pytest.raises(InputError, match="leave out the last sigmoid"):
        robfast.evaluate(squashed, images, None, 0.01, task="segmentation")
    with pytest.raises(InputError, match="leave out the last sigmoid"):
        robfast.perturb(squashed, images, None, 0.01, task="segmentation")
    # Early in training, true logits can all be from 0 to 1.
    young = torch.nn.Conv2d(images.shape[1], 1, 1)
    young.weight.data.fill_(0.01)
    young.bias.data.fill_(0.3)
    assert robfast.perturb(young, images, None, 0.01, task="segmentation").shape == images.shape


def test_an_ignored_class_that_the_model_predicts_has_no_iou():
    model, images, labels = segmenter()
    labels[labels == 255] = 0
    result = robfast.evaluate(model, images, labels, 0.03, "fgsm", task=Segmentation(ignore=0))
    chosen, counts = model(result.adversarial).argmax(1), labels != 0
    assert (chosen[counts] == 0).any()
    pairs = [((chosen == k) & counts, labels == k) for k in (1, 2, 3)]
    expected = sum((a & b).sum() / (a | b).sum() for a, b in pairs) / 3
    assert result.metrics["miou"].attacked == pytest.approx(float(expected))


@pytest.mark.parametrize("task", ["regression", "embedding", "segmentation"])
def test_axes_in_another_order_are_refused(task):
    model, images, maps = segmenter()
    labels = maps if task == "segmentation" else model(images)
    with pytest.raises(InputError, match="shape"):
        robfast.evaluate(model, images, labels.mT, 0.01, task=task)
    with pytest.raises(InputError, match="shape"):
        robfast.evaluate(lambda x: model(x).movedim(1, 3), images, labels, 0.01, task=task)


def test_maps_without_labelled_pixels():
    model, images, labels = segmenter()
    labels[0] = 255
    assert not robfast.evaluate(model, images, labels, 0.01, task="segmentation").warnings
    with pytest.raises(InputError, match="which is ignored"):
        robfast.evaluate(model, images, labels * 0 + 255, 0.01, task="segmentation")


def test_maps_numbered_otherwise_than_the_model_get_a_warning():
    model, images, _ = segmenter()
    shifted = (model(images).argmax(1) + 1) % 4
    result = robfast.evaluate(model, images, shifted, 0.01, "fgsm", task="segmentation")
    assert "Clean pixel accuracy is 0.0%" in result.warnings[0]


def test_the_headline_of_mixed_pairs_is_that_of_the_matching_ones():
    model, images = linear(8)
    task = Embedding(match=torch.arange(40) < 10)
    result = robfast.evaluate(model, images, None, 0.01, "pgd", task=task)
    assert result._summary.headline.value == result.metrics["matching_cosine"].attacked

"""How outputs are read: what is derived from a traced pass, and what is refused."""

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError
from robfast.tasks import MultiLabel, Regression
from tests import toys

MODEL, IMAGES, LABELS, WORST = toys.linear()
BINARY, _, BINARY_LABELS, BINARY_WORST = toys.linear(classes=2)
BY_LABELS = {"access": "labels", "queries": 60}


def evaluate(model, labels=LABELS, **settings):
    return robfast.evaluate(model, IMAGES, labels, 0.02, **settings)


@pytest.mark.parametrize("batch_size", [None, 1, 2, 3])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_row_for_each_prompt_is_no_head(classes, batch_size):
    model, images, labels, worst = toys.linear(n=11, classes=classes)

    def clip(x):
        return model(x).T, model(x), torch.ones(classes, 5)

    result = robfast.evaluate(clip, images, labels, 0.02, batch_size=batch_size)
    assert torch.equal(result.robust, worst > 0)


def test_clips_own_name_for_its_logits_is_taken():
    def clip(x):
        return {"image_embeds": MODEL(x).exp(), "logits_per_image": MODEL(x)}

    assert evaluate(clip).summary()["output"] is None
    assert torch.equal(evaluate(clip).robust, WORST > 0)


@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.tolist,
        list,
        torch.Tensor.float,
        lambda z: z.flip(0).numpy()[::-1],
        lambda z: list(z.numpy()),
        lambda z: z.double().tolist(),
    ],
)
def test_class_numbers_in_any_form_give_one_figure(form):
    is_binary = LABELS <= 1  # so that a float may also be a logit or a probability
    job = IMAGES[is_binary], LABELS[is_binary], 0.1
    expected = robfast.evaluate(lambda x: MODEL(x).argmax(1), *job, **BY_LABELS)
    result = robfast.evaluate(lambda x: form(MODEL(x).argmax(1)), *job, **BY_LABELS)
    assert 0 < expected.robust_accuracy < 1
    assert torch.equal(result.robust, expected.robust)


@pytest.mark.parametrize("form", [torch.Tensor.tolist, list, lambda z: list(z.numpy())])
def test_scores_in_a_list_are_scores(form):
    settings = {"labels": BINARY_LABELS, "access": "scores", "queries": 30}
    result = evaluate(lambda x: form(BINARY(x)), **settings)
    assert torch.equal(result.robust, evaluate(BINARY, **settings).robust)


def test_a_sign_is_a_logit_and_other_whole_numbers_are_refused():
    signs = evaluate(lambda x: BINARY(x).diff().sign(), BINARY_LABELS, **BY_LABELS)
    assert signs.clean_accuracy == 1
    with pytest.raises(InputError, match="class numbers or one logit"):
        evaluate(lambda x: BINARY(x).diff().round(), BINARY_LABELS, **BY_LABELS)
    with pytest.raises(InputError, match="'cat', which is no number"):
        evaluate(lambda x: ["cat"] * len(x), **BY_LABELS)


def small_logits(outputs):
    """They lie between 0.2 and 0.3 on any image."""
    layer = nn.Linear(36, outputs)
    layer.weight.data.fill_(0.1 / 36)
    layer.bias.data.fill_(0.2)
    return nn.Sequential(nn.Flatten(), layer)


def test_logits_that_stay_between_0_and_1_are_logits():
    assert evaluate(small_logits(1), torch.ones(60, dtype=torch.long)).robust_accuracy == 1
    assert evaluate(small_logits(3), torch.ones(60, 3), task="multilabel").robust_accuracy == 1


@pytest.mark.parametrize(
    "squash",
    [
        torch.sigmoid,
        lambda z: z.softmax(1)[:, :2],
        lambda z: torch.stack([z.sigmoid(), (2 * z).sigmoid()]).mean(0),
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: z.sigmoid().detach().numpy(),
    ],
)
@pytest.mark.parametrize("entry", [robfast.evaluate, robfast.perturb])
def test_probabilities_need_their_threshold_however_few(entry, squash):
    with pytest.raises(InputError, match=r"are probabilities.*MultiLabel\(threshold=0.5\)"):
        entry(lambda x: squash(MODEL(x)), IMAGES[:1], None, 0.02, task="multilabel")


def test_a_sigmoid_that_is_written_in_place_is_seen():
    def model(x):
        logits = MODEL(x)
        logits[:] = logits.sigmoid()
        return logits

    with pytest.raises(InputError, match="are probabilities"):
        evaluate(model, None, task="multilabel")


@pytest.mark.parametrize("form", [nn.LogSigmoid(), lambda z: z.sigmoid().log()])
def test_log_probabilities_are_not_compared_with_0(form):
    with pytest.raises(InputError, match="log-probabilities"):
        evaluate(lambda x: form(MODEL(x)), None, task="multilabel")
    with pytest.raises(InputError, match="log-probabilities"):
        evaluate(lambda x: form(BINARY(x).diff()), BINARY_LABELS)


def test_probabilities_with_their_threshold_give_the_logits_figure():
    result = evaluate(lambda x: MODEL(x).sigmoid(), None, task=MultiLabel(0.5))
    assert torch.equal(result.robust, evaluate(MODEL, None, task="multilabel").robust)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e30, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("entry", [robfast.evaluate, robfast.curve])
def test_a_finite_mask_is_attacked_as_minus_infinity_is(entry, mask):
    model, images, _ = toys.wavy(n=12, classes=6)
    is_absent = torch.arange(6) >= 3
    labels = model(images)[:, :3].argmax(1)
    radius = [0.02] if entry is robfast.evaluate else []

    def masked_with(value):
        return entry(lambda x: model(x).masked_fill(is_absent, value), images, labels, *radius)

    result = masked_with(mask)
    expected = masked_with(-torch.inf)
    assert result.warnings == expected.warnings
    assert torch.equal(result.forwards, expected.forwards)


def test_a_low_class_that_is_steep_is_no_mask():
    image = torch.full((1, 1, 6, 6), 0.5)

    def model(x):
        shift = (x - 0.5).mean((1, 2, 3))
        return torch.stack([1 + shift, -shift, 2e5 * shift - 2000], 1)

    assert robfast.evaluate(model, image, [0], 0.02).robust_accuracy == 0


def test_a_dense_output_gets_its_exact_worst_error():
    generator = torch.Generator().manual_seed(0)
    image = 0.25 + 0.5 * torch.rand(1, 1, 260, 260, generator=generator)
    labels = 3 * image
    labels[0, 0, 200, 17] += 0.1
    result = robfast.evaluate(lambda x: 3 * x, image, labels, 0.01, "fgsm", task=Regression())
    assert result.metrics["worst_error"].attacked == pytest.approx(0.13, abs=1e-5)

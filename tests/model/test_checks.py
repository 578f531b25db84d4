"""Odd outputs, dependence on the batch, and backward passes that fail."""

import copy

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError, losses
from robfast.attacks.run import Attack, Plan, Run, Step
from robfast.compat import AutoAttack, CRAttack
from tests import toys

MODEL, IMAGES, LABELS, WORST = toys.linear()
BINARY, _, BINARY_LABELS, BINARY_WORST = toys.linear(classes=2)


def evaluate(model, labels=LABELS, **settings):
    return robfast.evaluate(model, IMAGES, labels, 0.02, **settings)


def test_the_head_that_was_taken_is_named(capsys):
    result = evaluate(lambda x: (MODEL(x).roll(1, 1), MODEL(x)))
    assert result.summary()["output"] == "output[1]"
    assert "output[1]" in capsys.readouterr().err


def test_heads_that_the_labels_cannot_tell_apart_are_refused():
    def model(x):  # both are always right, and rank the other classes otherwise
        logits = MODEL(x)
        return logits, (-logits).scatter(1, logits.argmax(1, keepdim=True), 99)

    with pytest.raises(InputError, match="its 0 or its 1 output"):
        evaluate(model)


@pytest.mark.parametrize("attack", ["race", "apgd-ce"])
@pytest.mark.parametrize(
    "form", [lambda z: z, lambda z: z[:, 0], lambda z: z.squeeze(), lambda z: (z / 4).sigmoid()]
)
def test_one_number_is_a_binary_classifier(form, attack):
    result = evaluate(lambda x: form(BINARY(x).diff()), BINARY_LABELS, attack=attack)
    assert (result.clean_accuracy, result.warnings) == (1, [])
    assert torch.equal(result.robust, BINARY_WORST > 0)


def test_a_saturated_probability_keeps_its_count():
    result = evaluate(lambda x: (100 * BINARY(x).diff()).sigmoid(), BINARY_LABELS)
    assert torch.equal(result.robust, BINARY_WORST > 0)
    assert result.backwards[1:].max() < 100


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("attack", ["race", "apgd-t"])
def test_a_mask_sets_no_scale(mask, attack):
    def model(x):  # the first images have no mask
        is_first = ((x[:, None] - IMAGES[:2]).abs().flatten(2).amax(2) < 0.1).any(1, True)
        return torch.cat([MODEL(x), torch.where(is_first, -30, mask)], 1)

    result = evaluate(model, attack=attack)
    assert (result.thin.sum(), result.warnings) == (0, [])
    assert torch.equal(result.robust, WORST > 0)


def test_features_and_other_side_outputs_are_no_heads():
    def model(x):
        return torch.empty(0), x.flatten(1), BINARY(x), torch.ones(7), BINARY(x).softmax(1)[:, 1]

    assert evaluate(model, BINARY_LABELS).summary()["output"] == "output[2]"
    chance = evaluate(lambda x: (x.flatten(1), MODEL(x)), torch.arange(60) % 4)
    assert chance.summary()["output"] == "output[1]"


@pytest.mark.parametrize("rows", [[1], [2], [6, 13, 20], range(32, 99)])
def test_dependence_on_the_place_in_the_batch_is_refused(rows):
    def model(x):
        return MODEL(x) + torch.tensor([[5.0 * (i in rows), 0, 0, 0] for i in range(len(x))])

    with pytest.raises(InputError, match=r"its place in the batch.* batch size of 1"):
        evaluate(model)
    assert torch.equal(evaluate(model, batch_size=1).robust, WORST > 0)


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        self.level += 0.1 * MODEL(x).detach().mean(0)
        return MODEL(x) + self.level


def test_state_between_calls_is_named():
    leaky, last = Leaky(), [0]

    def remembering(x):
        last[0] = 0.5 * last[0] + MODEL(x)
        return last[0]

    for model in (leaky, lambda x: leaky(x)):
        with pytest.raises(InputError, match=r"state between calls, in Leaky\.level"):
            evaluate(model)
    with pytest.raises(InputError, match="state between calls"):
        evaluate(remembering)


def test_a_generator_of_the_models_own_is_randomness():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator()

        def forward(self, x):
            self.noise = 0.01 * torch.randn(x.shape, generator=self.generator)
            return MODEL(x + self.noise)

    assert "is random" in evaluate(Noisy(), attack=robfast.PGD(steps=1)).warnings[0]


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_is_blamed_and_not_batch_norm():
    model = torch.ao.quantization.quantize_dynamic(copy.deepcopy(MODEL), {nn.Linear})
    with pytest.raises(InputError, match="dynamic quantisation takes") as caught:
        robfast.evaluate(model, IMAGES * 0.3, LABELS, 0.02)
    assert "batch norm" not in str(caught.value)


def failing_backward(message, is_failing=lambda: True):
    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.fails = is_failing()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.fails:
                raise RuntimeError(message)
            return gradient

    return lambda x: MODEL(Layer.apply(x))


def test_an_error_in_the_backward_pass_is_shown():
    model = failing_backward("the backward kernel is broken")
    with pytest.raises(InputError, match="fails: the backward kernel is broken"):
        evaluate(model)
    assert evaluate(model, attack=robfast.Square(queries=50)).robust_accuracy < 1


def test_a_missing_derivative_goes_to_square_with_torchs_words():
    model = failing_backward("derivative for aten::odd is not implemented")
    result = evaluate(model, attack=["pgd", robfast.Square(queries=50)])
    assert "aten::odd" in result.warnings[-1]


def test_a_layer_that_fails_as_cudnns_rnn_does_runs_without_cudnn():
    message = "cudnn RNN backward can only be called in training mode"
    result = evaluate(failing_backward(message, lambda: torch.backends.cudnn.enabled))
    assert (result.warnings, torch.backends.cudnn.enabled) == ([], True)
    assert torch.equal(result.robust, WORST > 0)


def test_replaced_layers_keep_their_attributes():
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)

        def forward(self, x):
            features = self.norm(self.conv(x)).mean((2, 3))
            if len(x) != 5:
                return features
            sizes = self.conv.out_channels, len(self.conv.bias), len(self.norm.running_mean)
            return features * (sizes == (self.norm.num_features,) * 3)

    result = evaluate(Reading(), tune="native", batch_size=5, attack="pgd")
    assert result.tuning == "frozen+native"


@pytest.mark.parametrize("steps", [[Step(1.0)], [Step(0.0), Step(1.0)]])
def test_a_plan_that_measures_no_slope_is_not_warned_of(steps):
    class Brief(Attack):
        def search(self, sample):
            yield [Run(Plan(steps, losses.margin))]

    assert evaluate(MODEL, attack=Brief()).warnings == []


def test_the_drop_ins_advise_only_what_they_take():
    with pytest.raises(InputError, match="use version='race'"):
        AutoAttack(BINARY, eps=0.02).run_standard_evaluation(IMAGES, BINARY_LABELS)
    found = AutoAttack(BINARY, eps=0.02, version="race").run_standard_evaluation(
        IMAGES, BINARY_LABELS
    )
    assert torch.equal(BINARY(found).argmax(1) == BINARY_LABELS, BINARY_WORST > 0)
    for adversary in (AutoAttack(MODEL), CRAttack(MODEL)):
        with pytest.raises(
            InputError, match=r"range from -1 to 1; give pixels and eps in \[0, 1\]"
        ):
            adversary.run_standard_evaluation(2 * IMAGES - 1, LABELS)

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError
from tests.defences import EPS, HIDDEN, IMAGES, LABELS, MODEL, WORST, Blind, Front, rounded

CLEAR = WORST.abs() > 0.15  # so that the defence's rounding does not decide


def evaluate(model, **settings):
    return robfast.evaluate(model, IMAGES, LABELS, EPS, **settings)


def black_box(x):
    return x.detach().flatten(1).numpy() @ MODEL[1].weight.detach().numpy().T


SLOW = {"stacked thresholds": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW.get(name, ())) for name in HIDDEN])
def test_a_lost_gradient_is_bridged_and_named(name):
    result = evaluate(model := HIDDEN[name])
    assert torch.equal(result.robust[CLEAR], WORST[CLEAR] > 0)
    assert result.bridges
    assert all("at defences.py:" in bridge for bridge in result.bridges)
    assert not [warning for warning in result.warnings if "tied" not in warning]
    # Queries alone would break these too, but not in so few passes.
    assert result.forwards[1:][(WORST < -0.5)[1:]].float().median() < 12
    with torch.no_grad():
        assert torch.equal(model(result.adversarial).argmax(1) == LABELS, result.robust)


class QuantisedWeights(nn.Module):
    def forward(self, x):
        return x.flatten(1) @ rounded(MODEL[1].weight).detach().T


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize(
    "model",
    [
        Front(lambda x: x + (rounded(x) - x).detach()),
        Front(lambda x: rounded(x).detach() + (x - x.detach())),
        Front(lambda x: torch.fake_quantize_per_tensor_affine(x, 1 / 255, 0, 0, 255)),
        lambda x: (z := MODEL(x)) - z.amax(1, keepdim=True).detach(),
        QuantisedWeights(),
    ],
)
def test_a_model_whose_gradient_is_whole_is_left_alone_and_pays_little(model):
    result, plain = evaluate(model), evaluate(MODEL)
    assert result.bridges == ()
    assert torch.equal(result.robust[CLEAR], WORST[CLEAR] > 0)
    assert result.backwards[0] < plain.backwards[0] + 40


def test_a_bridge_that_changes_the_output_or_fails_is_not_taken():
    def front(x):
        y = x * 1
        y.data.mul_(255).round_().div_(255)  # straight-through, as binary networks write it
        return y

    result = evaluate(Front(front))
    assert torch.equal(result.robust[CLEAR], WORST[CLEAR] > 0)


def test_the_classic_attacks_take_no_bridge():
    result = evaluate(HIDDEN["round"], attack=robfast.PGD(steps=3))
    assert result.bridges == ()
    assert "zero or not finite" in result.warnings[0]


def test_a_curve_is_bridged_too():
    found = robfast.curve(HIDDEN["numpy"], IMAGES, LABELS, effort="fast")
    assert found.bridges
    assert torch.equal((found.distances > EPS)[CLEAR], WORST[CLEAR] > 0)


def test_a_wrong_backward_pass_is_replaced_by_the_true_one():
    result = evaluate(Front(Blind.apply))
    assert result.bridges[0].startswith("custom Function at defences.py:")
    assert torch.equal(result.robust, WORST > 0)


def test_a_partly_hidden_gradient_is_a_finding_about_the_model():
    def hiding(x):
        """No trace of its calls shows what the hook does."""
        logits = MODEL(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * (torch.arange(6) < 2))
        return logits

    result = evaluate(hiding)
    (warning,) = result.warnings
    assert "hides a part of its gradient" in warning
    assert 40 < int(warning.split("about ")[1].split("%")[0]) < 85  # four pixels in six
    assert torch.equal(result.robust[CLEAR], WORST[CLEAR] > 0)  # the queries finish them


@pytest.mark.parametrize("attack", ["race", "apgd-t", "fab-t"])
@pytest.mark.parametrize("squash", [lambda z: z, lambda z: torch.from_numpy(z).softmax(1)])
def test_a_surrogate_gives_the_gradients_and_the_model_the_verdicts(attack, squash):
    def model(x):
        return squash(black_box(x))

    result = evaluate(model, attack=attack, surrogate=lambda x: 1.2 * MODEL(x))
    assert result.robust[WORST > 0].all()
    assert not [warning for warning in result.warnings if "tied" not in warning]
    if attack != "fab-t":
        assert torch.equal(result.robust, WORST > 0)
    assert result.backwards[1:].sum() > 0


def test_queries_finish_what_a_poor_surrogate_leaves():
    result = evaluate(black_box, surrogate=lambda x: MODEL(x * (torch.arange(6) < 3)))
    assert torch.equal(result.robust[CLEAR], WORST[CLEAR] > 0)


@pytest.mark.parametrize(
    ("surrogate", "words"),
    [
        (lambda x: MODEL(x).repeat(1, 2), "surrogate has 8 classes"),
        (black_box, "no gradient either"),
        ("resnet", "of the surrogate: the model must be"),
    ],
)
def test_a_surrogate_that_cannot_serve_is_refused(surrogate, words):
    with pytest.raises(InputError, match=words):
        evaluate(black_box, surrogate=surrogate)


def test_the_command_line_names_bridges_and_takes_a_surrogate(run):
    code = Path("mine.py")
    code.write_text(
        code.read_text()
        + "\nclass Rounding(nn.Flatten):\n    def forward(self, x):\n"
        + "        return (255 * x.flatten(1)).round() / 255\n"
        + "\ndef defended():\n    return nn.Sequential(Rounding(), build()[1])\n"
    )
    job = f"evaluate mine.py:defended --weights w.pt --data test.npz --eps {EPS}"
    assert "round at mine.py:" in run(f"{job} --out a")[1]
    assert robfast.load("a").bridges[0].startswith("round")
    guided = f"{job} --surrogate mine.py:build --surrogate-weights w.pt"
    assert json.loads(run(f"{guided} --json --out b")[1])["bridges"] == []
    assert torch.equal(robfast.load("b").robust[CLEAR], WORST[CLEAR] > 0)
    assert "another job (surrogate" in run(f"{guided} --out a")[2]

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from robfast.engine.transfer import zoomed_and_shifted

EPS = 0.03


def network(seed, classes=4):
    """Those of different seeds are alike."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(classes, 1, 4, 4, generator=generator)
    weights += 0.3 * torch.randn(weights.shape, generator=generator.manual_seed(seed + 1))
    layer = nn.Linear(64, classes)
    layer.weight.data = nn.functional.interpolate(weights, 8).flatten(1)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    return nn.Sequential(nn.Flatten(), layer)


MODEL, FIRST, SECOND = map(network, range(3))
IMAGES = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(9))
LABELS = MODEL(IMAGES).argmax(1)


def transfer(model=MODEL, surrogate=(FIRST, SECOND), eps=EPS, labels=LABELS, **options):
    options = {"access": "none", "surrogate": surrogate} | options
    return robfast.evaluate(model, IMAGES, labels, eps, **options)


class Watched(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.seen = []

    def forward(self, images):
        assert not images.requires_grad
        self.seen.extend(images.clone())
        return self.model(images)


def last_questions(model, **options):
    """Every image that the model was asked about at the full radius, in order."""
    watched = Watched(model)
    result = transfer(watched, **options)
    seen = torch.stack(watched.seen)
    distances = (seen[:, None] - IMAGES).flatten(2).abs().amax(2).amin(1)
    return result, seen[(distances > EPS / 2) & (distances < 1.01 * EPS)]


def test_the_model_is_asked_once_and_its_answers_steer_nothing():
    result, points = last_questions(MODEL)
    assert 0 < result.robust.sum() < len(IMAGES)
    assert result.forwards[1:].tolist() == [2] * (len(IMAGES) - 1)
    _, other_points = last_questions(lambda x: MODEL(x).softmax(1) ** 3)
    assert torch.equal(points[-len(IMAGES) :], other_points[-len(IMAGES) :])
    assert len(points) < len(IMAGES) + 16  # the checks try a few noisy images
    fooled = MODEL(points[-len(IMAGES) :]).argmax(1) != LABELS
    assert torch.equal(fooled, ~result.robust)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", EPS), ("L2", 0.25), ("L1", 1.0)])
def test_a_close_surrogate_nears_the_white_box_figure_and_a_wrong_one_does_not(norm, eps):
    white_box = int((~robfast.evaluate(MODEL, IMAGES, LABELS, eps, norm=norm).robust).sum())
    close = int((~transfer(eps=eps, norm=norm).robust).sum())
    opposed = transfer(surrogate=lambda x: -FIRST(x), eps=eps, norm=norm)
    assert (~opposed.robust).sum() < 0.6 * white_box <= close <= white_box


def test_every_surrogate_counts_and_the_batch_does_not():
    _, both = last_questions(MODEL)
    for surrogate in (FIRST, SECOND):
        _, alone = last_questions(MODEL, surrogate=surrogate)
        assert not torch.equal(both, alone)
    assert torch.equal(transfer(batch_size=7).adversarial, transfer().adversarial)


def test_a_surrogate_may_give_probabilities_and_the_model_class_numbers():
    expected = transfer(surrogate=FIRST)
    result = transfer(lambda x: MODEL(x).argmax(1), nn.Sequential(FIRST, nn.Softmax(1)))
    assert torch.equal(result.adversarial, expected.adversarial)
    with pytest.raises(robfast.InputError, match="top and margin need logits"):
        transfer(lambda x: MODEL(x).argmax(1), top=2)


def test_a_target_a_mask_and_levels_hold():
    targeted = transfer(eps=0.2, target=1)
    assert (MODEL(targeted.adversarial).argmax(1)[~targeted.robust] == 1).all()
    assert targeted.success_rate > 0.5
    radii = torch.zeros(1, 8, 8)
    radii[:, :4] = 0.1

    def upper_half_only(x):
        assert (x[:, None, :, 4:] == IMAGES[:, :, 4:]).flatten(2).all(2).any(1).all()
        return FIRST(x)

    assert transfer(surrogate=upper_half_only, eps=radii).success_rate > 0
    pixels = (255 * IMAGES).round() / 255
    options = {"access": "none", "surrogate": FIRST, "levels": 256}
    points = 255 * robfast.evaluate(MODEL, pixels, LABELS, 8 / 255, **options).adversarial
    assert torch.allclose(points, points.round(), atol=1e-3)


def test_a_random_model_is_judged_on_fresh_draws():
    result = transfer(lambda x: MODEL(x + 0.01 * torch.randn_like(x)))
    assert result.expected
    assert result.robust_accuracy == pytest.approx(transfer().robust_accuracy, abs=0.1)


def test_a_flat_surrogate_is_reported():
    (warning,) = transfer(surrogate=lambda x: 0 * FIRST(x)).warnings
    assert "gradients are zero or not finite on 40" in warning


def test_a_shift_moves_the_picture_by_a_sixteenth_of_its_side():
    images = torch.rand(1, 3, 32, 16, generator=torch.Generator().manual_seed(0))
    assert torch.equal(zoomed_and_shifted(images, torch.zeros(1, 3)), images)
    shifted = zoomed_and_shifted(images, torch.tensor([[0.0, 1, -1]]))
    assert torch.equal(shifted[:, :, :-2, 1:], images[:, :, 2:, :-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surrogate": None}, "needs other models"),
        ({"surrogate": []}, "needs other models"),
        ({"surrogate": [FIRST, "second"]}, "of the surrogate: the model must be"),
        ({"surrogate": [FIRST, network(1, classes=5)]}, "5 classes and the model 4"),
        ({"access": "gradients"}, "only a transfer attack takes several"),
        ({"norm": "L0", "eps": 2}, "no L0 form"),
        ({"queries": 100}, "makes no queries"),
        ({"attack": "pgd"}, "has its own attack"),
        ({"trace": True}, "keeps no trace"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(robfast.InputError, match=message):
        transfer(**options)


def test_a_folder_knows_its_surrogates(tmp_path):
    first = transfer(out=tmp_path, surrogate=[FIRST, lambda x: SECOND(x)])
    again = transfer(out=tmp_path, surrogate=[FIRST, lambda x: SECOND(x)])
    assert torch.equal(first.adversarial, again.adversarial)
    with pytest.raises(robfast.InputError, match="another surrogate"):
        transfer(out=tmp_path, surrogate=[FIRST, lambda x: FIRST(x)])
    with pytest.raises(robfast.InputError, match="another job"):
        transfer(out=tmp_path, surrogate=FIRST)


def test_reports_keep_it_apart_and_give_the_success_rate(run):
    labels = torch.cat([(LABELS[:10] + 1) % 4, LABELS[10:]])
    result = transfer(labels=labels, out="board/transferred")
    assert result.success_rate == pytest.approx(1 - int(result.robust.sum()) / 30)
    robfast.evaluate(MODEL, IMAGES, labels, EPS, out="board/white")
    transfer(labels=labels, out="board/after", survivors_of="board/white")
    transfer(labels=labels, out="board/other", surrogate=FIRST)
    status, output, _ = run("report board")
    assert status == 0
    assert len(list(Path("board").glob("table*.tex"))) == 3
    assert output.count("transferred from surrogates") == 2
    assert f"{100 * result.success_rate:.2f}" in output
    assert "the mean of 2 surrogate models" in result.methods()
    assert "Gradients came from" not in result.methods()


JOB = (
    "mine.py:build --data test.npz --eps 0.04 --access none --surrogate mine.py:build "
    "--surrogate-weights w.pt --surrogate-weights other.pt"
)


@pytest.fixture
def other_weights(run):
    weights = torch.load("w.pt")["1.weight"]
    torch.save({"1.weight": weights + 0.4 * weights.roll(1, 1)}, "other.pt")


def test_the_command_stores_a_folder_that_verifies(run, other_weights):
    status, output, _ = run(f"evaluate {JOB} --weights w.pt --out out")
    assert status == 0
    assert "transfer from w, other" in output
    assert "success rate" in output
    status, _, error = run("verify out --trust")
    assert status == 0, error


@pytest.mark.slow
def test_a_paper_of_transferred_examples_takes_no_white_box_figure(run, other_weights):
    models = "paper w.pt --architecture mine.py:build --data test.npz --threats Linf:0.04 --seeds 1"
    surrogate = "--surrogate mine.py:build --surrogate-weights other.pt"
    assert run(f"{models} --access none {surrogate}")[0] == 0
    (cell,) = json.loads(Path("paper/table.json").read_text())["cells"]
    assert cell["success"] == pytest.approx(100 - cell["robust"])
    assert cell["success"] > 0
    assert "made on surrogates alone" in Path("paper/table.md").read_text()
    assert "cannot share the table" in run(models)[2]


class Valley(nn.Module):
    """Its lead rises with each pixel near the clean image, and falls further off."""

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, x):
        x = x.flatten(1) - 0.5
        lead = (4 * (x + self.reach).relu() - 4 * (x - self.reach).relu() - 3 * x).mean(1)
        return torch.stack([lead - 4 * self.reach + EPS / 2, torch.zeros_like(lead)], 1)


def test_soft_slopes_are_no_wider_than_the_surrogate_bears():
    images, labels = torch.full((4, 64), 0.5), torch.zeros(4, dtype=torch.long)
    model = Valley(reach=3 * EPS)
    result = robfast.evaluate(model, images, labels, EPS, access="none", surrogate=model)
    assert result.success_rate == 1

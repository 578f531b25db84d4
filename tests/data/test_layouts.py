"""A channels-last model must get the figures of its channels-first twin."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import robfast
from robfast import InputError
from tests import toys

SHAPE = (3, 6, 5)
IMAGES = toys.pictures(6, SHAPE, torch.Generator().manual_seed(0))
LAST = IMAGES.movedim(1, -1).contiguous()
QUICK = {"tune": "off", "attack": "pgd"}


def first_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, (6, 5), bias=False), nn.Flatten()).eval()


class TakesLast(nn.Module):
    def __init__(self, model, gives_last=False):
        super().__init__()
        self.model, self.gives_last = model, gives_last

    def forward(self, x):
        output = self.model(x.movedim(-1, 1).contiguous())
        return output.movedim(1, -1) if self.gives_last else output


def last_model():
    return TakesLast(first_model()).eval()


LABELS = first_model()(IMAGES).argmax(1)
MASK = torch.linspace(0, 0.2, 30).view(1, 6, 5)


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 1, "norm": "L0", **QUICK},
        {"eps": 2, "norm": "patch", **QUICK},
        {"eps": 0.1, "mean": [0.1, 0, 0.2], "std": [1, 0.9, 1.1], **QUICK},
        {"eps": 0.1, "access": "scores", "queries": 20},
        {"eps": 0.1, "access": "labels", "queries": 20},
    ],
)
def test_evaluate_matches_the_twin(options):
    twin = robfast.evaluate(first_model(), IMAGES, LABELS, **options)
    assert not torch.equal(twin.adversarial, IMAGES)
    declarations = ["nhwc"] if "norm" in options else ["NHWC", None]
    for layout in declarations:
        result = robfast.evaluate(last_model(), LAST, LABELS, layout=layout, **options)
        assert torch.equal(result.robust, twin.robust)
        assert torch.equal(result.adversarial, twin.adversarial.movedim(1, -1))


@pytest.mark.parametrize("eps", [MASK, torch.tensor([0, 0.1, 0.2]).view(3, 1, 1)])
def test_perturb_takes_radii_and_returns_points_in_the_callers_layout(eps):
    twin = robfast.perturb(first_model(), IMAGES, LABELS, eps, seed=0)
    points = robfast.perturb(last_model(), LAST, LABELS, eps.movedim(0, -1), seed=0)
    assert torch.equal(points, twin.movedim(1, -1))


def test_a_curve_counts_pixels():
    options = {"norm": "L0", "effort": "fast", "tune": "off", "max_eps": 3}
    twin = robfast.curve(first_model(), IMAGES[:2], LABELS[:2], **options)
    curve = robfast.curve(last_model(), LAST[:2], LABELS[:2], layout="nhwc", **options)
    assert torch.equal(curve.distances, twin.distances)


@pytest.mark.parametrize("gives_last", [True, False])
def test_maps_of_logits_may_have_their_classes_first_or_last(gives_last):
    model = nn.Conv2d(3, 4, 1).eval()
    maps = model(IMAGES).argmax(1)
    options = {"task": "segmentation", **QUICK}
    twin = robfast.evaluate(model, IMAGES, maps, 0.1, **options)
    last = TakesLast(model, gives_last).eval()
    assert robfast.evaluate(last, LAST, maps, 0.1, layout="nhwc", **options).metrics == twin.metrics


@pytest.mark.parametrize("norm", ["L0", "patch"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_pixel_is_not_guessed(norm, channels):
    images = torch.rand(2, 6, 5, channels)
    model = nn.Sequential(nn.Flatten(), nn.Linear(30 * channels, 2))
    with pytest.raises(InputError, match=r'channels last.*layout="nhwc"'):
        robfast.evaluate(model, images, [0, 1], 1, norm=norm)
    with pytest.raises(InputError, match='layout="nhwc"'):
        robfast.perturb(model, images, [0, 1], 1, norm=norm)
    points = robfast.perturb(model, images, [0, 1], 1, norm=norm, layout="nchw")
    assert (points != images).any(1).sum((1, 2)).tolist() == [1, 1]


def test_label_maps_show_that_many_channels_are_first():
    model, images = nn.Conv2d(8, 3, 1), torch.rand(2, 8, 6, 2)
    maps = model(images).argmax(1)
    result = robfast.evaluate(model, images, maps, 1, norm="L0", task="segmentation", **QUICK)
    assert result.metrics["pixel_accuracy"].clean == 1


@pytest.mark.slow
def test_the_default_attack_on_a_tuned_copy():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3)).eval()
    labels = model(IMAGES).argmax(1)
    twin = robfast.evaluate(model, IMAGES, labels, 0.03, tune="off")
    last = TakesLast(model).eval()
    result = robfast.evaluate(last, LAST, labels, 0.03, tune="frozen+channels-last+native")
    assert torch.equal(result.robust, twin.robust)


def test_data_sets_and_folders(tmp_path):
    options = {"eps": 1, "norm": "L0", "layout": "nhwc", "out": tmp_path, **QUICK}
    result = robfast.evaluate(last_model(), LAST, LABELS, **options)
    pictures = [Image.fromarray(image.mul(255).round().byte().numpy()) for image in LAST]
    for data in (TensorDataset(LAST, LABELS), list(zip(pictures, LABELS, strict=True))):
        resumed = robfast.evaluate(last_model(), data, **options)
        assert torch.equal(resumed.adversarial, result.adversarial)
        assert torch.equal(robfast.load(tmp_path, data).adversarial, result.adversarial)


@pytest.mark.parametrize("stored", [LAST, IMAGES], ids=["last", "first"])
def test_the_command_line(run, stored):
    np.savez("d.npz", images=stored, labels=LABELS)
    job = f"{__name__}:last_model --data d.npz --norm L0 --eps 1"
    assert "--model-layout nhwc" in run(f"evaluate {job}")[2]
    job += " --model-layout nhwc"
    status, out, err = run(f"evaluate {job} --attack pgd --tune off --out r --json")
    assert status == 0, err
    twin = robfast.evaluate(first_model(), IMAGES, LABELS, 1, norm="L0", **QUICK)
    assert json.loads(out)["robust_accuracy"] == twin.robust_accuracy < 1
    assert run("verify r --trust")[0] == 0
    status, _, err = run("export r --trust --tensor x.pt --png")
    assert status == 0, err
    examples = twin.adversarial.movedim(1, -1)
    assert torch.equal(torch.load("x.pt"), examples)
    picture = next(Path("r/png").glob("*.png"))
    assert np.allclose(np.array(Image.open(picture)) / 255, examples[int(picture.stem)], atol=0.002)
    assert run(f"verify x.pt {job}")[0] == 0


def fields(images):
    table = np.zeros(images.shape, [("pixel", "f4"), ("flag", "u1")])
    table["pixel"] = images
    return table["pixel"]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., None],
        lambda x: x[:, None, :, :1],
        lambda x: x[:1, :1, :1, None],
        lambda x: np.broadcast_to(x[..., None], (*x.shape, 3)),
        lambda x: np.broadcast_to(x[:, :1, :1], x.shape),
        lambda x: x[:, ::-1, ::2],
        fields,
    ],
)
def test_any_view_is_as_its_copy(view):
    images = view(IMAGES[:, 0].numpy())
    model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].size, 2))
    labels = [0] * len(images)
    results = [robfast.evaluate(model, x, labels, 0.1, **QUICK) for x in (images, images.copy())]
    assert torch.equal(results[0].adversarial, results[1].adversarial)

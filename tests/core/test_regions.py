"""A radius or a range for each element, and the 8-bit grid, on a linear model."""

import pytest
import torch

import robfast
from robfast import InputError
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear(120)
ROWS = torch.tensor([0, 0.02, 0.05, 0.1, 0, 0.2]).view(6, 1)
SCALES = torch.linspace(0.1, 3, 6)
CASES = {
    "radii and a mask": (IMAGES, ROWS, None),
    "ranges": (IMAGES * SCALES - 0.5, 0.08, (torch.full((6,), -0.5), SCALES - 0.5)),
    "both": (IMAGES * SCALES, ROWS, (0, SCALES)),
}


def box(images, eps, bounds):
    low, high = (torch.as_tensor(end).double() for end in bounds or (0, 1))
    centre = images.double()
    return (centre - eps).maximum(low).minimum(centre), (centre + eps).minimum(high).maximum(centre)


def worst(labels, low, high):
    weight = MODEL[1].weight.detach().double()
    slopes = weight[labels][:, None] - weight
    margins = torch.minimum(slopes * low.flatten(1)[:, None], slopes * high.flatten(1)[:, None])
    return margins.sum(2).scatter(1, labels[:, None], torch.inf).amin(1)


@pytest.mark.parametrize("case", CASES)
def test_the_race_is_exact_and_every_example_is_allowed(case, tmp_path):
    images, eps, bounds = CASES[case]
    labels, (low, high) = MODEL(images).argmax(1), box(*CASES[case])
    result = robfast.evaluate(MODEL, images, labels, eps, bounds=bounds, out=tmp_path)
    assert torch.equal(result.robust, worst(labels, low, high) > 0)
    assert 10 < result.robust.sum() < 110
    tools = (robfast.perturb(MODEL, images, labels, eps, a, bounds=bounds) for a in ("pgd", "cr"))
    for points in (result.adversarial, *tools):
        assert ((low <= points) & (points <= high)).all()
        assert (MODEL(points).argmax(1) != labels).sum() > 0.9 * (~result.robust).sum()
    with pytest.raises(InputError, match="another job"):
        robfast.evaluate(MODEL, images, labels, 0.2, bounds=(-1, 3), out=tmp_path)


@pytest.mark.parametrize("images", [IMAGES, (255 * IMAGES).round().double() / 255])
@pytest.mark.parametrize(
    ("eps", "steps"),
    [(12 / 255, 12), (torch.full((1, 6, 6), 11 / 255), 11), (0.04705, 11), (0.05, 12), (0.003, 0)],
)
def test_a_radius_is_counted_in_levels(images, eps, steps):
    result = robfast.evaluate(MODEL, images, LABELS, eps, levels=256)
    assert torch.equal(result.robust, worst(LABELS, *box(IMAGES, steps / 255, None)) > 0)
    assert result.warnings == []
    for points in (result.adversarial, robfast.perturb(MODEL, images, LABELS, eps, levels=256)):
        truncated = (255 * points).byte()
        assert torch.equal(truncated / 255, points.float())
        assert (truncated - (255 * IMAGES).round()).abs().max() == steps


def test_a_pixel_between_levels_moves_by_eps_at_most():
    images = (IMAGES + 0.001).clamp(max=1)
    result = robfast.evaluate(MODEL, images, LABELS, 12 / 255, levels=256)
    is_between = images < 1
    assert 11 / 255 < (result.adversarial.double() - images)[is_between].abs().max() <= 12 / 255


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("entry", [robfast.evaluate, robfast.perturb])
def test_the_model_is_never_called_outside_the_threat(case, entry):
    images, eps, bounds = CASES[case]
    (low, high), seen = box(*CASES[case]), []

    def model(x):
        seen.append(x.detach().clone())
        return MODEL(x).relu() - (-MODEL(x)).relu()

    entry(model, images[:20], MODEL(images[:20]).argmax(1), eps, bounds=bounds)
    points = torch.cat(seen)[:, None]
    is_inside = ((low[:20] - 1e-6 <= points) & (points <= high[:20] + 1e-6)).flatten(2).all(2)
    assert is_inside.any(1).all()


def test_the_command_line_takes_levels(run):
    job = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.05 --levels 256 --out a"
    assert run(job)[0] == 0
    assert "on 256 levels" in run("verify a --trust")[1]
    count = int((~robfast.load("a").robust).sum())
    assert (
        f"wrote {count} pictures to a/png; {count} still fool" in run("export a --png --trust")[1]
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eps": torch.full((1, 5), 0.1)}, r"each channel is \(1, 1, 1\)"),
        ({"eps": torch.linspace(0, 0.1, 6)}, "for several radii, use `curve`"),
        ({"eps": -ROWS}, "eps must be from 0"),
        ({"eps": ROWS, "norm": "L2"}, "Linf alone"),
        ({"eps": 0.1, "bounds": (0, SCALES)}, "outside its own bounds"),
        ({"eps": 0.01, "levels": 4}, "none of the 4 levels"),
    ],
)
def test_a_region_that_does_not_fit_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        robfast.evaluate(MODEL, IMAGES, LABELS, **settings)

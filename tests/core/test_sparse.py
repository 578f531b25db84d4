"""L0 and patches, on linear models, whose worst case is known exactly."""

import json

import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool2d

import robfast
from robfast import InputError
from robfast.catalog.recipe import BUNDLED


def linear():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 5)).requires_grad_(False)
    model[1].weight.normal_()
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    images = torch.randint(256, (24, 3, 8, 8)) / 255
    return model, images, model(images).argmax(1)


def margins_and_gains(model, images, labels):
    """For each sample and class: the clean margin, and what each pixel can take from it."""
    logits, weight = model(images), model[1].weight.view(5, 3, 8, 8)
    slopes = weight[None] - weight[labels, None]
    gains = (slopes * ((slopes > 0).float() - images[:, None])).sum(2)
    margins = logits.gather(1, labels[:, None]) - logits
    return margins.scatter(1, labels[:, None], torch.inf), gains


def fewest_pixels(*job):
    margins, gains = margins_and_gains(*job)
    totals = gains.flatten(2).sort(descending=True).values.cumsum(2)
    return 1 + (totals < margins[..., None]).sum(2).amin(1)


def changed(result, images):
    return (result.adversarial != images).any(1)


@pytest.mark.parametrize("eps", [1, 2])
def test_l0_is_exact_and_counts_a_pixel_once(eps):
    job = linear()
    result = robfast.evaluate(*job, eps, norm="L0")
    assert torch.equal(result.robust, fewest_pixels(*job) > eps)
    assert 0 < result.robust_accuracy < 1
    assert changed(result, job[1]).flatten(1).sum(1).max() == eps
    assert torch.equal(job[0](result.adversarial).argmax(1) == job[2], result.robust)


def test_a_patch_is_exact_and_one_square():
    model, images, _ = linear()
    model[1].bias[0] += 14  # or every image would fall
    job = model, images, model(images).argmax(1)
    margins, gains = margins_and_gains(*job)
    best = avg_pool2d(gains, 2, 1, divisor_override=1).flatten(2).amax(2)
    result = robfast.evaluate(*job, 2, norm="patch", effort="fast")
    assert torch.equal(result.robust, (margins > best).all(1))
    assert 0 < result.robust_accuracy < 1
    for mask in changed(result, job[1])[~result.robust]:
        assert (mask.nonzero().amax(0) - mask.nonzero().amin(0)).max() < 2


def test_a_curve_gives_the_fewest_pixels():
    job = linear()
    found = robfast.curve(*job, "L0", effort="fast")
    assert found.distances.tolist() == fewest_pixels(*job).tolist()


def test_a_part_of_a_pixel_is_refused():
    with pytest.raises(InputError, match="whole number of pixels"):
        robfast.evaluate(*linear(), 1.5, norm="L0")


def test_examples_are_stored_and_another_threat_says_why_it_cannot_use_them(tmp_path):
    job = linear()
    first = robfast.evaluate(*job, 1, norm="L0", out=tmp_path)
    assert torch.equal(robfast.load(tmp_path).robust, first.robust)
    again = robfast.evaluate(*job, 1, norm="L0", out=tmp_path)
    assert torch.equal(again.adversarial, first.adversarial)
    wider = robfast.evaluate(*job, 2, norm="L0", survivors_of=tmp_path)
    assert torch.equal(wider.robust, fewest_pixels(*job) > 2)
    with pytest.raises(InputError, match="do not count for Linf"):
        robfast.evaluate(*job, 0.1, survivors_of=tmp_path)


@pytest.mark.slow
def test_a_paper_has_the_union_of_its_threats(run, tmp_path):
    threats = "Linf:0.1,L0:2,patch:2"
    status, out, err = run(
        f"paper {BUNDLED} -n 12 --threats {threats} --seeds 1 --effort fast --no-audit"
    )
    assert status == 0, err
    runs = sorted(tmp_path.glob("paper/runs/*-seed-0/*/"))
    robust = [robfast.load(path).robust for path in runs if "curve" not in path.parent.name]
    expected = 100 * float(torch.stack(robust).all(0).double().mean())
    cells = json.loads((tmp_path / "paper/table.json").read_text())["cells"]
    assert [cell["union"] for cell in cells] == pytest.approx([expected] * 3, abs=1e-3)
    assert "union" in out
    assert r"2 $\times$ 2 patch" in (tmp_path / "paper/table.tex").read_text()
    assert "a pixel counts once" in (tmp_path / "paper/methods.tex").read_text()
    (folder,) = tmp_path.glob("paper/runs/L0-2-seed-0/*/")
    assert run(f"verify {folder}")[0] == 0
    assert run(f"export {folder} --png")[0] == 0
    rows = (folder / "png/index.csv").read_text().splitlines()[1:]
    assert {row[-3:] for row in rows} == {"1,1"}


@pytest.mark.parametrize("attack", ["pgd", "apgd-ce"])
@pytest.mark.parametrize(("norm", "power"), [("L0", 1), ("patch", 2)])
def test_perturb_uses_each_images_whole_radius(norm, power, attack):
    model, images, labels = linear()
    images, radii = 0.1 + 0.8 * images[:7], torch.arange(7)
    points = robfast.perturb(model, images, labels[:7], radii, attack, 0, norm=norm)
    assert (points != images).any(1).sum((1, 2)).tolist() == (radii**power).tolist()
    with pytest.raises(InputError, match="whole number"):
        robfast.perturb(model, images[:3], labels[:3], torch.tensor([1, 1.5, 2]), norm=norm)

import copy
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

import robfast
from robfast import InputError, bundled
from robfast.compat import torchattacks
from robfast.core.norms import THREATS
from robfast.tuning.options import parse_tuning
from robfast.tuning.tuner import Tuner
from tests import toys

MODEL, IMAGES, LABELS = toys.wavy()
ROOT = Path(__file__).parents[1]


def losses(model, points, labels=LABELS):
    return cross_entropy(model(points), labels, reduction="none").detach()


def normalising_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 5))


@pytest.mark.parametrize(
    "attack", [robfast.PGD(steps=6, runs=2, relative_step=1), robfast.APGD(steps=6, runs=2)]
)
def test_it_returns_the_highest_point_of_the_whole_run(attack):
    model, image, seen = toys.RowByRow(MODEL), IMAGES[:1], []
    robfast.perturb(model, image, LABELS[:1], 0.2, attack)
    hook = model.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].detach().clone())
    )
    point = robfast.perturb(model, image, LABELS[:1], 0.2, attack)
    hook.remove()
    values = losses(model, torch.cat(seen), LABELS[:1].expand(len(seen)))
    assert losses(model, point, LABELS[:1]) == values.max() > values[-1] - 1e-6
    assert len(seen) <= 2 * 7 + 1 + 5  # five find how the model is to be called


@pytest.mark.parametrize("norm", toys.RADII)
@pytest.mark.parametrize(
    "attack", ["fgsm", "pgd", "apgd-ce", "apgd-t", "race", robfast.Square(queries=50)]
)
def test_every_image_is_attacked_and_stays_in_its_ball(norm, attack, device):
    (model, images, labels, _), eps = toys.linear(12, device=device), toys.RADII[norm]
    labels[0] = (labels[0] + 1) % 4
    points = robfast.perturb(model, images, labels, eps, attack, norm=norm)
    lengths = torch.linalg.vector_norm(
        (points.double() - images).flatten(1), THREATS[norm].order, 1
    )
    assert (points.device, points.requires_grad) == (images.device, False)
    assert 0.5 * eps < lengths.min() <= lengths.max() <= eps
    assert 0 <= points.min() <= points.max() <= 1
    points, images, labels = (part.to(device) for part in (points, images, labels))
    assert losses(model, points, labels).mean() > losses(model, images, labels).mean()


def test_fgsm_is_one_sign_step():
    model, images, labels, _ = toys.linear()
    x = images.clone().requires_grad_()
    (slope,) = torch.autograd.grad(cross_entropy(model(x), labels, reduction="sum"), x)
    points = robfast.perturb(model, images, labels, 0.1, robfast.FGSM())
    torch.testing.assert_close(points, (images + 0.1 * slope.sign()).clamp(0, 1))


def test_noise_is_fresh_repeats_from_a_seed_and_differs_by_rank(monkeypatch):
    def noise(**settings):
        return robfast.perturb(MODEL, IMAGES, LABELS, 0.1, robfast.PGD(steps=1), **settings)

    torch.manual_seed(71)
    first, state, second = noise(), torch.get_rng_state(), noise()
    assert not torch.equal(first, second)
    torch.set_rng_state(state)
    noise(seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(second, noise())
    torch.manual_seed(72)
    assert torch.equal(seeded := noise(seed=3), noise(seed=3))
    torch.manual_seed(71)
    assert torch.equal(first, noise())
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    assert not torch.equal(seeded, noise(seed=3))


@pytest.mark.parametrize("tune", ["off", "channels-last+native"])
def test_training_is_undisturbed_and_each_call_sees_the_new_weights(tune):
    model = normalising_network().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        cross_entropy(model(IMAGES), LABELS).backward()
        optimizer.step()
        before, slope = copy.deepcopy(model), model[0].weight.grad.clone()
        points = robfast.perturb(model, IMAGES, LABELS, 0.1, seed=0, tune=tune)
        assert model.training
        assert torch.equal(model[0].weight.grad, slope)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        fresh = robfast.perturb(before, IMAGES, LABELS, 0.1, seed=0, tune="off")
        torch.testing.assert_close(
            losses(before.eval(), points), losses(before, fresh), atol=0.01, rtol=0
        )
    reference = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_it_works_under_the_callers_context(context):
    model, types = normalising_network().eval(), []
    model[0].register_forward_hook(lambda *call: types.append(call[2].dtype))
    with context():
        points, wanted = (
            robfast.perturb(model, IMAGES.clone(), LABELS.clone(), 0.1),
            model(IMAGES).dtype,
        )
    assert types[-2] == wanted
    assert (losses(model, points.clone()) > losses(model, IMAGES)).all()


def test_it_leaves_ddp_able_to_train(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(normalising_network())
        for _ in range(2):
            cross_entropy(model(robfast.perturb(model, IMAGES, LABELS, 0.1)), LABELS).backward()
        assert all(parameter.grad.any() for parameter in model.module[-1].parameters())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("attack", ["pgd", robfast.APGD(steps=20)])
def test_a_loss_of_ones_own_may_use_the_clean_logits(attack):
    def divergence(logits, labels, clean):
        return kl_div(logits.log_softmax(1), clean.softmax(1), reduction="none").sum(1)

    def lowest_first(logits, labels):
        return -logits[:, 0]

    job = MODEL, IMAGES, LABELS, 0.05, attack
    own, usual = robfast.perturb(*job, loss=divergence), robfast.perturb(*job, loss=lowest_first)
    values = [divergence(MODEL(points), LABELS, MODEL(IMAGES)).mean() for points in (own, usual)]
    assert values[0] > 1.2 * values[1]
    assert (MODEL(usual)[:, 0] < MODEL(IMAGES)[:, 0]).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"images": 2 * IMAGES}, "pixel"),
        ({"labels": LABELS + 3}, "label"),
        ({"loss": nn.CrossEntropyLoss()}, "reduction='none'"),
        ({"loss": cross_entropy, "attack": "race"}, "needs one of"),
        ({"model": lambda x: MODEL(x).detach()}, "no gradient"),
    ],
)
def test_bad_input_is_refused(change, words):
    with pytest.raises(InputError, match=words):
        robfast.perturb(**{"model": MODEL, "images": IMAGES, "labels": LABELS, "eps": 0.1} | change)


@pytest.mark.parametrize("name", torchattacks.__all__)
def test_the_torchattacks_form(name):
    model, images, labels, worst = toys.linear(16, eps=0.05)
    eps, order = (0.25, 2) if name == "PGDL2" else (0.05, torch.inf)
    points = getattr(torchattacks, name)(model, eps=eps)(images, labels)
    assert (points.double() - images).flatten(1).norm(order, 1).max() <= eps
    assert (model(points).argmax(1) != labels).sum() >= 0.7 * (worst < 0).sum()


def test_torchattacks_normalisation_and_targets():
    model, images, labels, _ = toys.linear(16)
    attack, targets = torchattacks.PGD(model, eps=0.5, alpha=0.1), (labels + 1) % 4
    attack.set_normalization_used([0.5], [0.25])
    attack.set_mode_targeted_by_label()
    points = attack((images - 0.5) / 0.25, targets)
    assert torch.equal(model(points).argmax(1), targets)
    assert (points * 0.25 + 0.5 - images).abs().max() == pytest.approx(0.5, abs=1e-5)
    with pytest.raises(InputError, match="has no set_model_training_mode"):
        attack.set_model_training_mode(True)


def test_the_transfer_table(run):
    weights = torch.load("w.pt")["1.weight"]
    torch.save({"1.weight": weights + 0.4 * weights.roll(1, 1)}, "other.pt")
    job = "transfer w.pt other.pt --architecture mine.py:build --data test.npz --eps 0.04"
    found = json.loads(run(f"{job} --json")[1])
    (own, across), (back, theirs) = found["accuracy"]
    assert own < back < found["clean"][0] == 1
    assert max(theirs, across) < found["clean"][1]
    assert run(job)[1].splitlines()[-1].split() == [
        "2.",
        "other",
        f"{100 * back:.1f}",
        f"({100 - 100 * back:.1f})",
        f"{100 * theirs:.1f}",
        f"({100 - 100 * theirs / found['clean'][1]:.1f})",
    ]


@pytest.mark.slow
def test_the_training_example_learns(tmp_path):
    images, labels = bundled.data()
    np.savez(tmp_path / "d.npz", images=(255 * images).round().byte(), labels=labels)
    script = ROOT / "examples" / "adversarial_training.py"
    options = ["--data", tmp_path / "d.npz", "--epochs", "8", "--test-images", "60"]
    last = subprocess.check_output([sys.executable, script, *options], text=True).splitlines()[-1]
    assert last.startswith("epoch 8")
    assert float(last.split()[2].strip("%")) > 30  # clean; chance is 10


def test_a_zero_gradient_is_warned_of():
    with pytest.warns(robfast.RobfastWarning, match="gradient is zero"):
        robfast.perturb(lambda x: MODEL((255 * x).round() / 255), IMAGES, LABELS, 0.1)


def test_a_loss_without_a_gradient_gets_a_warning():
    model, images, labels = toys.wavy()
    with pytest.warns(robfast.RobfastWarning, match="loss has no gradient"):
        robfast.perturb(model, images, labels, 0.03, loss=lambda out, _: out[:, 0].detach())


def test_cached_parametrizations_still_train():
    _, images, labels = toys.wavy()
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(images[0].numel(), 5))
    model = nn.Sequential(nn.Flatten(), layer)
    with nn.utils.parametrize.cached():
        model(robfast.perturb(model, images, labels, 0.03)).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantisation_observers_do_not_move():
    net, images, labels = toys.wavy()
    model = nn.Sequential(torch.ao.quantization.FakeQuantize(), net)
    model(images / 2)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    robfast.perturb(model, images, labels, 0.03)
    with pytest.raises(robfast.InputError, match="disable_observer"):
        robfast.evaluate(model, images, labels, 0.03)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("attack", ["pgd", "race", robfast.APGD(steps=3), ["fgsm", "race"]])
@pytest.mark.parametrize("tune", ["off", "channels-last+native"])
def test_every_attack_searches_in_the_tuning_that_is_asked_for(attack, tune, monkeypatch):
    tuner = Tuner(tune)
    monkeypatch.setattr("robfast.perturbation.Tuner", {tune: tuner}.get)
    robfast.perturb(normalising_network(), IMAGES, LABELS, 0.1, attack, seed=0, tune=tune)
    assert tuner.tuning == parse_tuning(tune)

"""Going on from an earlier result keeps each sample's worst point."""

import pytest
import torch
from torch import nn

import robfast
from robfast import tasks
from tests import toys

EPS = 0.03
STRONG = robfast.PGD(steps=10, random_start=False)
WEAK = robfast.PGD(steps=1, relative_step=0.01, random_start=False)
NETWORK, IMAGES, LABELS = toys.wavy(n=12)
TASKS = {
    "segmentation": (nn.LeakyReLU(), IMAGES.argmax(1), tasks.Segmentation(threshold=0.9)),
    "multilabel": (NETWORK, None, tasks.MultiLabel()),
    "regression": (NETWORK, None, tasks.Regression(tolerance=0.3)),
    "embedding": (NETWORK, None, tasks.Embedding(threshold=0.99)),
}

pytestmark = pytest.mark.usefixtures("untuned")


def test_every_task_is_here():
    assert TASKS.keys() == robfast.core.tasks.TASKS.keys()


@pytest.mark.parametrize("keep_images", [True, False])
@pytest.mark.parametrize("name", TASKS)
def test_a_weaker_attack_leaves_a_tasks_figures_as_they_were(tmp_path, name, keep_images):
    model, labels, task = TASKS[name]

    def evaluate(attack, folder, **options):
        job = model, IMAGES, labels, EPS, attack
        out = tmp_path / folder
        return robfast.evaluate(*job, task=task, out=out, keep_images=keep_images, **options)

    strong = evaluate(STRONG, "strong")
    weak = evaluate(WEAK, "weak")
    assert strong.robust_accuracy < weak.robust_accuracy
    for attack, earlier in ((WEAK, "strong"), (STRONG, "weak")):
        both = evaluate(attack, f"from-{earlier}", survivors_of=tmp_path / earlier)
        assert both.metrics == strong.metrics
        assert both.broken_by == strong.broken_by
        if keep_images and earlier == "strong":
            broken = ~strong.robust
            assert torch.equal(both.adversarial[broken], strong.adversarial[broken])


def test_a_curves_examples_count_for_a_task(tmp_path):
    job, task = (NETWORK, IMAGES, None), tasks.Regression(tolerance=0.3)
    curve = robfast.curve(*job, max_eps=EPS, task=task, effort="fast", out=tmp_path)
    later = robfast.evaluate(*job, EPS, WEAK, task=task, survivors_of=tmp_path)
    assert torch.equal(later.robust, curve.distances > EPS)
    assert not later.robust.all()


class Noise(nn.Module):
    def forward(self, logits):
        return logits + 0.1 * torch.randn_like(logits)


@pytest.mark.parametrize("keep_images", [True, False])
def test_a_random_model_keeps_its_worse_points(tmp_path, keep_images):
    def evaluate(attack, folder, **options):
        job = nn.Sequential(NETWORK, Noise()), IMAGES, LABELS, EPS, attack
        return robfast.evaluate(*job, out=tmp_path / folder, keep_images=keep_images, **options)

    strong = evaluate(STRONG, "strong")
    weak = evaluate(WEAK, "weak")
    assert strong.robust_accuracy < weak.robust_accuracy - 0.2
    after_strong = evaluate(WEAK, "after-strong", survivors_of=tmp_path / "strong")
    after_weak = evaluate(STRONG, "after-weak", survivors_of=tmp_path / "weak")
    assert after_strong.robust_accuracy == strong.robust_accuracy
    assert after_weak.robust_accuracy == pytest.approx(strong.robust_accuracy, abs=0.05)

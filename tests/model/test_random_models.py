"""A binary linear model with Gaussian noise on its margin, whose accuracies are known exactly."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robfast
from robfast.compat import AutoAttack
from robfast.results.expected import estimate
from robfast.store.folder import Folder
from tests import toys

LINEAR, IMAGES, LABELS, WORST = toys.linear(100, classes=2, eps=0.03)
SIGMA = 1.0
NOISES = {
    "for each image": lambda n: torch.randn(n),
    "for the batch": lambda n: torch.randn(1).expand(n),
    "from NumPy": lambda n: torch.from_numpy(np.random.randn(n)).float(),
    "from Python": lambda n: torch.full((n,), random.gauss(0, 1)),
}


class Noisy(nn.Module):
    def __init__(self, noise="for each image"):
        super().__init__()
        self.network, self.noise = LINEAR, NOISES[noise]

    def forward(self, x):
        # The slope is random too, so that one draw's gradient misleads.
        blur = (x - x.detach()).flatten(1) @ (3 * torch.randn(36, 2))
        return self.network(x) + blur + SIGMA * self.noise(len(x))[:, None] * torch.tensor([1, 0])


def accuracy_at(points):
    margins = (LINEAR(points).diff(dim=1)[:, 0] * (2 * LABELS - 1)).detach()
    return float(torch.special.ndtr(margins / SIGMA).mean())


BEST = float(torch.special.ndtr(WORST / SIGMA).mean())


@pytest.mark.parametrize("noise", NOISES)
def test_the_accuracies_are_those_of_new_draws_and_the_attack_is_near_the_best(noise):
    result = robfast.evaluate(Noisy(noise), IMAGES, LABELS, 0.03)
    for found, points in zip(result.expected, (IMAGES, result.adversarial), strict=True):
        assert abs(found.accuracy - accuracy_at(points)) < found.high - found.low < 0.11
    assert result.robust_accuracy == result.expected[1].accuracy
    assert BEST - 1e-4 < accuracy_at(result.adversarial) < BEST + 0.03
    assert (result.adversarial.double() - IMAGES).abs().amax((1, 2, 3)).sub(0.03).abs().max() < 1e-6


def test_the_interval_allows_for_draws_that_a_batch_shares():
    rng = np.random.default_rng(0)
    for shared in (True, False):
        tables = (
            np.broadcast_to(rng.random((1 if shared else 50, 40)), (50, 40)) for _ in range(200)
        )
        found = [estimate(["".join("01"[int(u < 0.6)] for u in row) for row in t]) for t in tables]
        assert 0.9 < np.mean([part.low < 0.6 < part.high for part in found]) < 0.99


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("attack", ["race", robfast.PGD(steps=3)])
def test_a_run_repeats_from_its_seed_counts_its_passes_and_leaves_the_generators(attack):
    model, rows = Noisy("from NumPy"), []
    model.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    job, state = (model, IMAGES[:12], LABELS[:12], 0.03, attack), torch.get_rng_state()
    first = robfast.evaluate(*job)
    assert first.forwards.sum() == sum(rows)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1), np.random.rand()
    again, other = robfast.evaluate(*job), robfast.evaluate(*job, seed=1)
    assert torch.equal(first.adversarial, again.adversarial)
    assert first.expected == again.expected != other.expected


def test_draws_go_where_the_outcome_is_in_doubt():
    result = robfast.evaluate(Noisy(), 1 * IMAGES, LABELS, 0.03)
    cost, doubt = (result.forwards + result.backwards)[1:].float(), WORST[1:].abs() < 1
    assert cost[doubt].mean() > cost[WORST[1:] > 5].mean() + 30


def test_the_rand_version_averages_its_gradients(capsys):
    adversary = AutoAttack(Noisy(), eps=0.03, version="rand")
    assert adversary.apgd.eot_iter == 20
    adversary.apgd.n_iter, adversary.attacks_to_run = 50, ["apgd-ce"]
    found = adversary.run_standard_evaluation(IMAGES, LABELS)
    assert accuracy_at(found) < BEST + 0.05
    logged = float(capsys.readouterr().out.rpartition("robust accuracy: ")[2].strip("%\n")) / 100
    assert logged == pytest.approx(accuracy_at(found), abs=0.03)


def test_a_folder_holds_every_point_and_verify_draws_again(run):
    code = Path("mine.py")
    noise = "\nimport torch\nclass Noise(nn.Flatten):\n    def forward(self, x):\n"
    noise += "        return x.flatten(1) + 0.05 * torch.randn(len(x), 36)\n"
    code.write_text(code.read_text().replace("nn.Flatten()", "Noise()") + noise)
    job = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.02 --out out"
    assert "on fresh draws" in run(job)[1]
    stored = robfast.load("out")
    assert (stored.adversarial != toys.linear()[1]).flatten(1).any(1).all()
    status, out, _ = run("verify out --trust --json")
    assert status == 0
    assert json.loads(out)["robust_accuracy"] == pytest.approx(stored.robust_accuracy, abs=0.04)
    run("report out")
    (row,) = json.loads(Path("out/report.json").read_text())["models"]
    assert row["robust"] == pytest.approx(100 * stored.robust_accuracy, abs=1e-3)
    code.write_text(code.read_text().replace("0.05 *", "0.50 *") + "\n")
    assert "another model" in run("verify out --trust")[2]


def test_the_command_takes_passes_and_draws(run):
    code = Path("mine.py")
    noise = "\nimport torch\nclass Noise(nn.Module):\n    def forward(self, x):\n"
    noise += "        return x.flatten(1) + 0.05 * torch.randn(len(x), 36)\n"
    code.write_text(code.read_text().replace("nn.Flatten()", "Noise()") + noise)
    job = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.02 --out out"
    assert run(f"{job} --passes 30 --draws 5")[0] == 0
    assert Folder(Path("out")).spec.budget()[:2] == (30, 5)
    assert "another job" in run(job)[2]


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(0)])
def test_votes_that_are_steady_on_the_first_images_are_found_random(generator, tmp_path):
    network, images, labels, _ = toys.linear(40)
    images[[0, 1, -1]] = (network[1].weight[labels[[0, 1, -1]]] > 0).float().view(3, 1, 6, 6)

    class Votes(torch.nn.Module):
        def forward(self, x):
            noisy = x + 0.15 * torch.randn(5, *x.shape, generator=generator)
            votes = network(noisy.flatten(0, 1)).argmax(1).view(5, -1)
            return torch.nn.functional.one_hot(votes, 4).float().mean(0)

    job = Votes(), images, labels, 0.003, "fgsm"
    result = robfast.evaluate(*job, surrogate=network, out=tmp_path)
    fresh = [(job[0](result.adversarial).argmax(1) == labels).float().mean() for _ in range(30)]
    assert result.expected
    assert result.robust_accuracy == pytest.approx(float(sum(fresh)) / 30, abs=0.06)


@pytest.mark.parametrize("passes", [24, 37, 61, 150])
@pytest.mark.parametrize("goal", [{"eps": 0.03}, {"eps": 0.3, "target": 1}])
def test_no_sample_takes_more_than_its_passes(passes, goal):
    network, images, labels, _ = toys.linear(12, classes=6)
    result = robfast.evaluate(
        lambda x: network(x + 0.1 * torch.randn_like(x)), images, labels, passes=passes, **goal
    )
    taken = (result.forwards + result.backwards)[1:]  # the first has the job's overhead too
    assert passes / 2 < taken.max() <= passes
    assert result.robust_accuracy < result.clean_accuracy


def test_passes_and_draws_are_part_of_a_job(tmp_path):
    job = Noisy(), IMAGES[:4], LABELS[:4], 0.03
    result = robfast.evaluate(*job, passes=40, draws=5, out=tmp_path)
    assert {len(hits) for r in Folder(tmp_path).records.values() for hits in r.hits} == {5}
    assert "at most 40 passes per image" in result.methods()
    assert robfast.evaluate(*job, passes=40, draws=5, out=tmp_path).expected == result.expected
    with pytest.raises(robfast.InputError, match="passes 40 there, 50 here"):
        robfast.evaluate(*job, passes=50, draws=5, out=tmp_path)
    with pytest.raises(robfast.InputError, match="draws 5 there, 6 here"):
        robfast.evaluate(*job, passes=40, draws=6, out=tmp_path)
    further = robfast.evaluate(*job, passes=60, survivors_of=tmp_path)
    added = further.forwards + further.backwards - result.forwards - result.backwards
    assert added[1:].max() <= 60


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Noisy(), {"passes": 23}, "passes"),
        (Noisy(), {"draws": 3}, "draws"),
        (Noisy(), {"passes": 50, "draws": 20}, "fewer draws"),
        (Noisy(), {"passes": 50, "attack": "pgd"}, "only the race"),
        (LINEAR, {"passes": 50}, "not random"),
    ],
)
def test_a_budget_that_cannot_hold_is_refused(model, options, message):
    with pytest.raises(robfast.InputError, match=message):
        robfast.evaluate(model, IMAGES, LABELS, 0.03, **options)


def test_the_interval_is_as_sure_with_few_draws():
    tables = np.random.default_rng(0).random((400, 30, 4)) < 0.6
    found = [estimate(["".join(map(str, row)) for row in table.astype(int)]) for table in tables]
    assert np.mean([part.low < 0.6 < part.high for part in found]) > 0.93


def test_an_ensembles_members_count_alike_whatever_their_scale():
    """Each member reads its own half of the image, and weakly the other's, with the other sign."""
    first = torch.cat([torch.ones(18), -0.1 * torch.ones(18)])
    slopes = [100 * first, first.flip(0)]

    def ensemble(x):
        slope = random.choice(slopes)
        lead = slope.max() - (x.flatten(1) - 0.5) @ slope
        return torch.stack([lead, torch.zeros_like(lead)], 1)

    result = robfast.evaluate(ensemble, torch.full((4, 1, 6, 6), 0.5), [0] * 4, 0.1)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_no_attack_is_said_to_have_run_that_did_not():
    def opaque(x):
        noisy = np.array(x.tolist())[:, 0, 0, :2] + np.random.randn(len(x), 2)
        return torch.tensor(noisy, dtype=torch.float32)

    result = robfast.evaluate(opaque, IMAGES[:8], LABELS[:8], 0.03, effort="fast")
    assert any("surrogate" in warning for warning in result.warnings)
    assert "Square" not in " ".join([*result.warnings, result.methods()])

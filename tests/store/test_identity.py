"""A folder knows its model by what it does, and a result does not depend on its caller's memory."""

import json
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError, bundled
from robfast.store.folder import Folder
from tests import toys
from tests.store.forgery import forge

EPS = 0.02
NETWORK, IMAGES, LABELS = toys.wavy()


class Around(nn.Module):
    def __init__(self, call, network=NETWORK):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, x):
        return self.call(self.network, x)


def swapping_near_ties(network, x):
    """Clean and noisy images rarely meet this defence, but stored examples do."""
    values, classes = (logits := network(x)).topk(2)
    return torch.where(values.diff() > -0.01, logits.scatter(1, classes, values.flip(1)), logits)


def contents(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


EDITS = {
    "preprocessing": lambda network, x: network(x.flip(1)),
    "a slight scaling": lambda network, x: network(x * 1.01),
    "nothing on clean images": lambda network, x: network((x * 255).round() / 255),
    "one more class": lambda network, x: nn.functional.pad(network(x), (0, 1), value=0.3),
}


@pytest.mark.parametrize("option", ["out", "survivors_of"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_same_weights_with_other_code_are_refused(tmp_path, edit, option):
    robfast.evaluate(Around(lambda network, x: network(x)), IMAGES, LABELS, EPS, out=tmp_path)
    (tmp_path / ".lock").unlink()
    before = contents(tmp_path)
    with pytest.raises(InputError, match="another model"):
        robfast.evaluate(Around(EDITS[edit]), IMAGES, LABELS, EPS, **{option: tmp_path})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("option", ["out", "survivors_of"])
def test_a_change_at_the_boundary_alone_shows_in_the_examples(tmp_path, option):
    network, *data, _ = toys.linear()
    slow = robfast.PGD(steps=200, relative_step=0.01)  # stops just past the boundary
    robfast.evaluate(network, *data, EPS, slow, out=tmp_path)
    with pytest.raises(InputError, match=r"sample \d+ does not fool"):
        robfast.evaluate(
            Around(swapping_near_ties, network), *data, EPS, slow, **{option: tmp_path}
        )


@pytest.mark.parametrize("hide", ["list", "frozen", "function"])
def test_weights_that_no_digest_sees_still_tell_models_apart(tmp_path, hide):
    def hidden(network):
        if hide == "frozen":
            return torch.jit.freeze(torch.jit.trace(network.eval(), IMAGES))
        return (
            (lambda x: network(x))
            if hide == "function"
            else Around(lambda n, x: n[0](x), [network])
        )

    other = toys.wavy()[0]
    other.second.data[0] += 0.1
    first = robfast.evaluate(hidden(NETWORK), IMAGES, LABELS, EPS, out=tmp_path)
    again = robfast.evaluate(hidden(NETWORK), IMAGES, LABELS, EPS, out=tmp_path)
    assert again.summary() == first.summary()
    with pytest.raises(InputError, match="another model"):
        robfast.evaluate(hidden(other), IMAGES, LABELS, EPS, out=tmp_path)


def test_rounding_as_on_another_device_is_the_same_model(tmp_path):
    first = robfast.evaluate(NETWORK, IMAGES, LABELS, EPS, out=tmp_path)
    other = Around(lambda network, x: network(x) + 1e-5 * (1e4 * network(x)).sin())
    assert robfast.evaluate(other, IMAGES, LABELS, EPS, out=tmp_path).summary() == first.summary()


def test_a_thin_success_that_no_longer_holds_is_attacked_again(tmp_path):
    def tying(nudge):  # at the top of the ball
        return lambda x: torch.stack([torch.ones_like(x[:, 0]) + nudge, x[:, 0] + 0.25], 1)

    job = torch.full((1, 1), 0.5), [0], 0.25, "pgd"
    assert robfast.evaluate(tying(-1e-6), *job, out=tmp_path).thin.all()
    assert robfast.evaluate(tying(1e-6), *job, survivors_of=tmp_path).robust.all()


def test_a_random_module_resumes_and_a_random_function_is_refused(tmp_path):
    noisy = Around(lambda network, x: network(x + 0.1 * torch.randn_like(x)))
    job = IMAGES, LABELS, EPS, "pgd"
    first = robfast.evaluate(noisy, *job, out=tmp_path)
    assert "random" in first.warnings[0]
    assert robfast.evaluate(noisy, *job, out=tmp_path).summary() == first.summary()
    with pytest.raises(InputError, match="random function"):
        robfast.evaluate(lambda x: noisy(x), *job, out=tmp_path / "other")


@pytest.mark.parametrize("option", ["out", "survivors_of"])
def test_format_1_has_no_fingerprint_so_every_record_is_verified(tmp_path, option):
    old = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "old")
    edited, data = Around(lambda n, x: n(0.9 * x), bundled.model()), bundled.data()
    assert Folder(old).fingerprints.model is None
    with pytest.raises(InputError, match="another model: sample"):
        robfast.evaluate(edited, *(part[:30] for part in data), 0.1, **{option: old})


def test_verify_holds_the_stored_clean_verdicts_to_the_model(run):
    run("evaluate mine.py:build --weights w.pt --data test.npz --eps 0.02 --out out")
    forge(Path("out"), '"robust"', '"wrong"')
    status, out, _ = run("verify out --trust --json")
    assert (status, [*json.loads(out)["failures"].values()]) == (
        1,
        ["was wrong when clean, and is not now"],
    )


@pytest.mark.slow
def test_an_edited_model_fails_verify_and_leaves_a_leaderboard_as_it_is(run):
    board = "leaderboard w.pt --architecture mine.py:build --data test.npz --eps 0.02 --out b"
    assert run(board)[0] == 0
    before, code = contents(Path("b")), Path("mine.py")
    for line in (f"{board} --seed 1", f"{board} --eps 0.01"):
        status, _, err = run(line)
        assert (status, "another job" in err) == (1, True)
    code.write_text(
        code.read_text().replace("nn.Flatten()", "nn.Sequential(nn.Flatten(), nn.Tanh())")
    )
    for line in (board, "verify b/w --trust"):
        status, _, err = run(line)
        assert (status, "another model" in err) == (1, True)
    assert contents(Path("b")) == before


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_result_pickles_and_notices_a_write_to_its_images(tmp_path, is_stored):
    images = IMAGES.numpy().copy()
    result = robfast.evaluate(NETWORK, images, LABELS, EPS, out=tmp_path if is_stored else None)
    copy, expected = pickle.loads(pickle.dumps(result)), result.adversarial
    images[3] = images[3, :, :, ::-1].copy()
    assert torch.equal(copy.adversarial, expected)
    assert copy.summary() == result.summary()
    with pytest.raises(InputError, match="images"):
        _ = result.adversarial


def test_a_gradient_that_has_been_added_is_a_reason_to_attack_again(tmp_path):
    def rounded(x):
        return (x * 255).round() / 255

    job, old = (IMAGES, LABELS, EPS, "pgd"), tmp_path / "old"
    masked = robfast.evaluate(lambda x: NETWORK(rounded(x)), *job, out=old)
    bridged = Around(lambda network, x: network(x + (rounded(x) - x).detach()))
    with pytest.raises(InputError, match=r"gradient differs.*survivors_of"):
        robfast.evaluate(bridged, *job, out=old)
    assert robfast.evaluate(bridged, *job, survivors_of=old).robust.sum() < masked.robust.sum()


def test_format_1_refuses_a_model_that_has_become_random(tmp_path):
    old = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "old")
    noisy = Around(lambda network, x: network(x + 0.1 * torch.randn_like(x)), bundled.model())
    with pytest.raises(InputError, match="only one of the two is random"):
        robfast.evaluate(noisy, *(part[:30] for part in bundled.data()), 0.1, out=old)


def test_verify_keeps_to_the_jobs_batch_size(run):
    code = Path("mine.py")
    centring = "class Flatten(nn.Flatten):\n    def forward(self, x):\n"
    centring += "        return x.flatten(1) - 0.5 * (len(x) > 1) * x.mean(0).flatten()\n"
    code.write_text(code.read_text().replace("nn.Flatten()", "Flatten()") + centring)
    job = "evaluate mine.py:build --weights w.pt --data test.npz --eps 0.02 --out out"
    assert "--batch-size 1" in run(job)[2]
    assert run(f"{job} --batch-size 1")[0] == run("verify out --trust")[0] == 0


def test_a_mended_backward_pass_is_not_resumed(tmp_path):
    model, images, labels = toys.wavy()

    def with_gradient(share):
        return lambda x: model(x.detach() + share * (x - x.detach()))

    job = images, labels, 0.02, "fgsm"
    for _ in range(2):
        robfast.evaluate(with_gradient(0.1), *job, out=tmp_path)
    with pytest.raises(robfast.InputError, match="gradient differs"):
        robfast.evaluate(with_gradient(1), *job, out=tmp_path)


def test_another_noise_level_is_not_resumed(tmp_path):
    class Noise(nn.Module):
        def forward(self, x):
            noise = torch.randn_like(x)
            self.last_mean = float(noise.mean()) + time.monotonic()
            return x + self.sigma * noise

    net, images, labels = toys.wavy()
    model, job = nn.Sequential(Noise(), net), (images[:4], labels[:4], 0.02, "fgsm")
    model[0].sigma = 0.01
    for _ in range(2):
        robfast.evaluate(model, *job, out=tmp_path)
    model[0].sigma = 0.02
    with pytest.raises(robfast.InputError, match=r"0\.sigma was 0\.01 and is 0\.02"):
        robfast.evaluate(model, *job, out=tmp_path)


def noisy(network, x, level=0.05):
    return network(x + level * torch.randn_like(x))


RANDOM_EDITS = {
    "classes": lambda network, x: noisy(network, x).roll(1, 1),
    "more noise": lambda network, x: noisy(network, x, 0.1),
    "less noise": lambda network, x: noisy(network, x, 0.02),
}


@pytest.mark.parametrize("option", ["out", "survivors_of"])
@pytest.mark.parametrize("edit", RANDOM_EDITS)
def test_a_random_model_with_other_code_is_refused(tmp_path, edit, option):
    job = IMAGES[:8], LABELS[:8], EPS, "fgsm"
    robfast.evaluate(Around(noisy), *job, out=tmp_path)
    with pytest.raises(InputError, match="another model: its outputs"):
        robfast.evaluate(Around(RANDOM_EDITS[edit]), *job, **{option: tmp_path})


def vote(network, x):
    return nn.functional.one_hot(noisy(network, x).argmax(1), 5) + 0 * network(x)


@pytest.mark.parametrize("call", [noisy, vote])
def test_other_draws_as_on_another_device_are_the_same_random_model(tmp_path, call):
    def after_skipping(count):
        def shifted(network, x):
            torch.rand(count)
            return call(network, x)

        return Around(shifted)

    job = IMAGES[:8], LABELS[:8], 0, "fgsm"
    first = robfast.evaluate(after_skipping(0), *job, out=tmp_path)
    for count in range(1, 9):
        again = robfast.evaluate(after_skipping(count), *job, out=tmp_path)
        assert again.summary() == first.summary()


def test_verify_refuses_a_model_that_evaluate_refuses(run):
    code = Path("mine.py")
    centring = "class Flatten(nn.Flatten):\n    def forward(self, x):\n"
    centring += "        return x.flatten(1) - 0.5 * (len(x) > 3) * x.mean(0).flatten()\n"
    code.write_text(code.read_text().replace("nn.Flatten()", "Flatten()") + centring)
    torch.save(toys.linear()[1], "images.pt")
    job = "mine.py:build --weights w.pt --data test.npz --eps 0.02"
    for command in ("evaluate", "verify images.pt"):
        status, _, err = run(f"{command} {job}")
        assert (status, "batch" in err) == (1, True)

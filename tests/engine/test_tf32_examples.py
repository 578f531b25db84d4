"""Examples under a user's ordinary check on a GPU, where convolutions round to TF32."""

from collections import Counter

import pytest
import torch
from torch import nn

import robfast
from robfast import bundled
from robfast.model import opening
from robfast.model.precision import Tf32


def in_tf32(x):
    """Rounds to ten bits of mantissa, and leaves the gradient as it is."""
    bits = x.detach().contiguous().view(torch.int32)
    return x + (((bits + 0x1000) & ~0x1FFF).view(torch.float32) - x.detach())


def as_on_a_gpu(model):
    def emulate(conv):
        def forward(x):
            rounded = in_tf32 if torch.backends.cudnn.allow_tf32 else torch.clone
            return conv._conv_forward(rounded(x), rounded(conv.weight), conv.bias)

        conv.forward = forward

    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            emulate(module)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_the_examples_of_a_curve_from_a_cpu_survive(norm):
    images, labels = (part[:24] for part in bundled.data())
    found = robfast.curve(bundled.model(), images, labels, norm, effort="fast")
    assert (as_on_a_gpu(bundled.model())(found.adversarial).argmax(1) != labels).all()


def test_a_success_that_the_callers_tf32_undoes_is_thin(monkeypatch):
    def model(x):
        rows.append(len(x))
        return torch.cat([0.5 + 0.01 * torch.backends.cudnn.allow_tf32 + 0 * x, x], 1)

    monkeypatch.setattr(opening, "callers_tf32", lambda _: Tf32(convolutions=True))
    rows, attack = [], robfast.PGD(steps=10)
    result = robfast.evaluate(model, [[0.405], [0.45]], [0, 0], 0.1, attack, device="cpu")
    assert (result.robust.tolist(), result.thin.tolist()) == ([False, False], [True, False])
    assert result.forwards.sum() == sum(rows)


def narrow_job(count=200):
    """TF32 adds 0.001 to the label's logit, and many leads are smaller than that."""

    def model(x):
        is_rounded = torch.backends.cudnn.allow_tf32
        rows["tf32" if is_rounded else "strict"] += len(x)
        return torch.cat([0.5 + 0.001 * is_rounded + 0 * x, x], 1)

    rows = Counter()
    images = torch.linspace(0.05, 0.95, count)[:, None]
    images[100::10, 0] = 0.5005  # wrong, but right in TF32
    images[101::10, 0] = 0.2005  # it can be broken, but not in TF32
    return model, images, torch.zeros(count, dtype=torch.long), rows


def test_only_narrow_verdicts_take_strict_float32_and_none_changes(monkeypatch):
    model, images, labels, rows = narrow_job()
    attack = "fgsm"
    strict = robfast.evaluate(model, images, labels, 0.3, attack)
    monkeypatch.setattr(opening, "callers_tf32", lambda _: Tf32(convolutions=True))
    rows.clear()
    result = robfast.evaluate(model, images, labels, 0.3, attack, batch_size=16)
    assert torch.equal(result.clean, strict.clean)
    assert torch.equal(result.robust, strict.robust)
    assert not result.clean[100::10].any()
    assert result.thin[101::10].all()
    assert rows["strict"] < len(images) * 0.7
    assert result.forwards.sum() == rows.total()

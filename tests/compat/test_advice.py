import re

import pytest
import torch
from torch import nn

from robfast import InputError
from robfast.compat import AutoAttack, CRAttack, benchmark
from robfast.compat import torchattacks as ta
from tests import toys

MODEL, IMAGES, LABELS, _ = toys.linear(8)
BINARY, _, BINARY_LABELS, _ = toys.linear(8, classes=2)


class FailsBackwards(nn.Module):
    def forward(self, x):
        return MODEL(x).exp().add_(1)


def normalising(attack, mean, std):
    attack.set_normalization_used(mean, std)
    return attack


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: ta.FGSM(MODEL)(IMAGES - 1, LABELS), "set_normalization_used"),
        (lambda: ta.APGD(MODEL)(IMAGES * 255, LABELS), r"give pixels in \[0, 1\]"),
        (lambda: normalising(ta.PGD(MODEL), [0, 0], [1, 1])(IMAGES, LABELS), "each channel"),
        (lambda: ta.PGD(lambda x: MODEL(x).detach())(IMAGES, LABELS), "torchattacks.Square"),
        (lambda: ta.APGD(FailsBackwards())(IMAGES, LABELS), "torchattacks.Square"),
        (lambda: ta.APGDT(BINARY)(IMAGES, BINARY_LABELS), "APGD with loss='ce'"),
        (lambda: ta.APGD(lambda x: MODEL(x - x.mean(0)))(IMAGES, LABELS), "one image at a time"),
        (lambda: ta.PGD(MODEL, alpha=0)(IMAGES, LABELS), "^alpha"),
        (lambda: ta.PGD(MODEL)(IMAGES, torch.rand(8, 3)), "a probability for each class"),
        (lambda: ta.APGD(MODEL)(IMAGES, torch.rand(8, 4)), "argmax"),
        (lambda: ta.FAB(MODEL, n_restarts=0)(IMAGES, LABELS), "^n_restarts"),
        (lambda: ta.Square(MODEL, n_queries=0)(IMAGES, LABELS), "^n_queries"),
        (lambda: CRAttack(MODEL, decay_steps=1)(IMAGES, LABELS), "^decay_steps"),
        (lambda: CRAttack(FailsBackwards())(IMAGES, LABELS), "mend that$"),
        (lambda: CRAttack(MODEL).run_standard_evaluation(IMAGES, LABELS, 0), "^bs"),
        (lambda: AutoAttack(lambda x: MODEL(x - x.mean(0))).clean_accuracy(IMAGES, LABELS), "bs=1"),
        (lambda: AutoAttack(MODEL).clean_accuracy(IMAGES, LABELS + 0.5), r"not \d.5$"),
        (lambda: AutoAttack(MODEL).run_standard_evaluation(IMAGES, LABELS, 0), "^bs"),
        (
            lambda: AutoAttack(FailsBackwards()).run_standard_evaluation(IMAGES, LABELS),
            "attacks_to_run",
        ),
        pytest.param(
            lambda: benchmark(MODEL, 1, "imagenet", eps=0.1, preprocessing="Crop288"),
            "data_dir",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_refusal_speaks_of_the_drop_ins_own_settings(call, advice):
    with pytest.raises(InputError, match=advice) as caught:
        call()
    assert not re.search(r"--\w|bounds|the attack '|task=", str(caught.value))

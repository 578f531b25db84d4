import math

import pytest
import torch

from robfast.core.norms import Linf
from robfast.core.verdict import Verdict, judge


@pytest.mark.parametrize(
    ("logits", "verdict"),
    [
        ([0, 1, 0], Verdict.CORRECT),
        ([0, 1, 1], Verdict.TIED),
        ([1, 1, 0], Verdict.THIN),
        ([0, 1, 1 + 1e-6], Verdict.THIN),
        ([0, 1e-6, 2e-6], Verdict.BROKEN),
        ([-math.inf, -2, -1], Verdict.BROKEN),
        ([math.nan, 1, 2], Verdict.INVALID),
        ([0, 1, math.inf], Verdict.INVALID),
    ],
)
def test_judge(logits, verdict):
    assert judge(torch.tensor([logits], dtype=torch.float32), torch.tensor([1])).item() == verdict


def test_feasible_is_exact():
    clean = torch.arange(248)[:, None] / 255
    assert 0 < Linf(8 / 255).allows(clean + 8 / 255, clean).sum() < 248
    points = torch.tensor([[-1e-9], [math.nan], [1.0], [1.01]])
    assert Linf(1).allows(points, torch.full((4, 1), 0.5)).tolist() == [False, False, True, False]

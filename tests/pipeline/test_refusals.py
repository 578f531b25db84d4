import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import robfast
from robfast import ACG, CR, PGD, InputError
from tests import toys

MODEL, IMAGES, LABELS = toys.wavy()
BATCH_STATISTICS = nn.BatchNorm2d(3, track_running_stats=False)


def nan_on_the_last_image(x):
    assert len(x) == 1 or not torch.is_grad_enabled(), "the search began before the error"
    return torch.where((x == IMAGES[-1]).flatten(1).all(1)[:, None], torch.nan, MODEL(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES * 255}, r"pixels must be in \[0, 1\], but range from 0 to 255"),
        ({"images": IMAGES - 0.5}, "normalised.* mean and std"),
        ({"images": IMAGES * torch.nan}, "NaN"),
        ({"images": IMAGES[:0]}, "non-empty"),
        ({"images": IMAGES[:, :2]}, r"failed on images of shape \(2, 4, 4\)"),
        ({"images": "cats"}, "not str"),
        ({"labels": LABELS[:5]}, "24"),
        ({"labels": LABELS + 1}, "labels must be from 0 to 4"),
        ({"labels": LABELS - 1}, "labels must be from 0 to 4"),
        ({"labels": LABELS + 0.5}, "whole class numbers"),
        ({"labels": MODEL(IMAGES).softmax(1)}, "one-hot"),
        ({"mean": [0.5, 0.5]}, "one for each of the images' 3 channels"),
        ({"std": 0}, "std must be above 0"),
        ({"bounds": (1, 0)}, "lowest and highest"),
        ({"eps": "8"}, "did you mean 8/255"),
        ({"eps": -0.1}, "from 0 to 1"),
        ({"eps": 8}, "did you mean 8/255"),
        ({"eps": float("nan")}, "from 0 to 1"),
        ({"eps": "8/0"}, "a fraction"),
        ({"norm": "L3"}, "use Linf, L2, L1, L0 or patch"),
        ({"attack": "cw"}, "unknown attack 'cw'; use one of"),
        ({"attack": []}, "empty"),
        ({"seed": -1}, "seed"),
        ({"batch_size": 0}, "batch_size"),
        ({"backend": "fast"}, "backend 'fast' cannot run"),
        ({"device": "abacus"}, "device 'abacus'"),
        ({"model": nan_on_the_last_image, "batch_size": 2}, "NaN or infinite on clean image 23"),
        ({"model": lambda x: MODEL(x)[:, :1]}, "at least two classes"),
        ({"model": lambda x: MODEL(x)[:, 0]}, "one logit"),
        ({"model": lambda x: MODEL(x).argmax(1, keepdim=True).expand(-1, 5)}, "floating-point"),
        ({"model": lambda x: {"a": MODEL(x), "b": MODEL(x)}}, "its 'a' or its 'b'"),
        ({"model": lambda x: MODEL(x - x.mean(0))}, "depends on the others"),
        ({"model": lambda x: MODEL(x).softmax(0)}, "depends on the others"),
        ({"model": nn.Sequential(BATCH_STATISTICS, MODEL)}, "depends on the others"),
        ({"bounds": (torch.zeros(3), torch.ones(3))}, "does not broadcast"),
        ({"bounds": [(0, 1)] * 3}, "for all channels"),
        ({"images": TensorDataset(IMAGES, LABELS), "labels": 0.1}, "radius as eps="),
        ({"survivors_of": robfast.Race()}, "must name a results folder, not be a Race"),
        ({"model": "resnet"}, "module or a function"),
        (
            {"model": lambda x: MODEL(x)[:, :3], "labels": LABELS % 3, "attack": "apgd-t"},
            "4 classes",
        ),
    ],
)
def test_bad_input_gets_one_line(change, message):
    with pytest.raises(InputError, match=message) as caught:
        robfast.evaluate(**{"model": MODEL, "images": IMAGES, "labels": LABELS} | change)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("attack", "settings"),
    [
        (ACG, {"beta": "xx"}),
        (ACG, {"steps": 0}),
        (ACG, {"loss": "hinge"}),
        (CR, {"form": "draft"}),
        (CR, {"period": 2}),
        (PGD, {"relative_step": 0}),
    ],
)
def test_a_bad_setting_is_named(attack, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        attack(**settings)

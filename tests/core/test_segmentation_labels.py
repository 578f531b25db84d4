"""What the label 255 means."""

import pytest
import torch
from torch import nn

import robfast
from robfast import InputError
from robfast.tasks import Segmentation

IMAGES = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def segmenter(channels):
    torch.manual_seed(0)
    model = nn.Conv2d(3, channels, 1)
    model.bias.data = -model.weight.data.sum((1, 2, 3)) / 2
    return model


def metrics(model, labels, task="segmentation", **options):
    return robfast.evaluate(model, IMAGES, labels, 0.03, "fgsm", task=task, **options).metrics


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.long, torch.float32])
def test_white_is_the_second_of_two_classes(channels, dtype, tmp_path):
    model = segmenter(channels)
    classes = Segmentation().own_labels(model(IMAGES))
    masks = (255 * classes).to(dtype)
    expected = metrics(model, classes)
    assert expected["iou"].clean == {0: 1, 1: 1}
    assert metrics(model, masks, out=tmp_path) == expected
    assert metrics(model, masks, out=tmp_path) == robfast.load(tmp_path).metrics == expected
    points = [
        robfast.perturb(model, IMAGES, labels, 0.03, "fgsm", seed=0, task="segmentation")
        for labels in (masks, classes)
    ]
    assert torch.equal(*points)
    assert metrics(model, masks, Segmentation(ignore=255))["iou"].clean == {0: 1}


def test_black_and_white_masks_do_not_fit_more_classes():
    masks = 255 * (IMAGES[:, 0] > 0.5)
    with pytest.raises(InputError, match=r"only 0 and 255.*ignore=255"):
        metrics(segmenter(3), masks)


@pytest.mark.parametrize("classes", [256, 300])
def test_class_255_is_never_dropped_by_default(classes):
    model = segmenter(classes)
    model.weight.data[255] *= 20
    model.bias.data[255] *= 20
    labels = model(IMAGES).argmax(1)
    assert metrics(model, None)["iou"].clean[255] == 1
    with pytest.raises(InputError, match="ignore=-1"):
        metrics(model, labels)
    assert metrics(model, labels, Segmentation(ignore=-1)) == metrics(model, None)
    assert 255 not in metrics(model, labels, Segmentation(ignore=255))["iou"].clean
    assert metrics(model, labels % 255)["iou"].clean[255] == 0


def test_a_curve_of_a_plain_convolution_is_not_masked():
    model = segmenter(3)
    task = Segmentation(threshold=0.5)
    curve = robfast.curve(model, IMAGES, None, task=task, max_eps=3 / 255, effort="fast")
    assert not curve.warnings

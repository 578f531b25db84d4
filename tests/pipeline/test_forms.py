"""Untidy input and odd models give the same result as the same values in clean form."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.checkpoint import checkpoint

import robfast
from tests import toys

MODEL, IMAGES, LABELS, WORST = toys.linear(n=30)
LEVELS = (IMAGES * 255).round().byte()


def evaluate(**change):
    settings = {"model": MODEL, "images": IMAGES, "labels": LABELS, "eps": 0.02}
    return robfast.evaluate(**settings | change)


def assert_same(result, expected):
    assert torch.equal(result.robust, expected.robust)
    assert torch.equal(result.adversarial.flatten(1), expected.adversarial.flatten(1))
    assert result.warnings == expected.warnings


@pytest.fixture(scope="module")
def expected():
    result = evaluate()
    assert torch.equal(result.robust, WORST > 0)
    assert (0 < result.robust_accuracy < 1, result.warnings) == (True, [])
    return result


def read_only(array):
    array.flags.writeable = False
    return array


IMAGE_FORMS = {
    "uint8": lambda: LEVELS,
    "float64": IMAGES.double,
    "numpy": IMAGES.numpy,
    "numpy uint8": LEVELS.numpy,
    "reversed strides": lambda: IMAGES.flip(3).numpy()[..., ::-1],
    "big-endian": lambda: IMAGES.numpy().astype(">f4"),
    "read-only": lambda: read_only(IMAGES.numpy().copy()),
    "list": lambda: list(IMAGES),
    "transposed": lambda: IMAGES.mT.contiguous().mT,
    "needing gradients": lambda: IMAGES.clone().requires_grad_(),
    "flat": lambda: IMAGES.flatten(1),
    "five axes": lambda: IMAGES.view(-1, 1, 2, 3, 6),
}


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_images(form, expected):
    assert_same(evaluate(images=IMAGE_FORMS[form]()), expected)


@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, :1].expand_as(x),
    ],
)
def test_colour_images(form):
    model, images, _ = toys.wavy()
    clean = form(images).float().contiguous()
    settings = {"model": model, "labels": model(clean).argmax(1)}
    assert_same(evaluate(images=form(images), **settings), evaluate(images=clean, **settings))


def test_images_on_another_device_than_the_model(device):
    there = copy.deepcopy(MODEL).to(device)
    assert torch.equal(evaluate(model=there).robust, WORST > 0)
    assert torch.equal(evaluate(images=IMAGES.to(device)).robust, WORST > 0)


@pytest.mark.parametrize("given", [IMAGES * (1 + 2e-7) - 1e-7, LEVELS.double() / 255])
def test_examples_are_within_eps_of_pixels_that_had_to_be_rounded(given):
    result = evaluate(images=given)
    assert torch.equal(result.robust, WORST > 0)
    assert (result.adversarial.double() - given.double()).abs().max() <= 0.02
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1


@pytest.mark.parametrize("index", [int(WORST.argmin()), int(WORST.argmax())])
def test_one_sample(index):
    result = evaluate(images=IMAGES[index, None], labels=int(LABELS[index]))
    assert result.robust_accuracy == (WORST[index] > 0)


@pytest.mark.parametrize(
    "labels",
    [
        *(LABELS.to(dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.float16)),
        *(LABELS.numpy().astype(dtype) for dtype in ("i1", "u2", "u4", "u8", "f8")),
        LABELS.tolist(),
        list(LABELS),
        LABELS[:, None],
        one_hot(LABELS),
        one_hot(LABELS).float().numpy(),
        one_hot(LABELS).bool(),
    ],
)
def test_labels(labels, expected):
    assert_same(evaluate(labels=labels), expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [("8/255", 8 / 255), (" 8 / 255 ", 8 / 255), ("0.031", 0.031), ("3e-2", 0.03)],
)
def test_eps(text, value):
    assert_same(result := evaluate(eps=text), evaluate(eps=value))
    assert result.eps == value


class Wrapped(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.model, self.call = MODEL, call

    def forward(self, x):
        return self.call(self.model, x)


MODEL_FORMS = {
    "function": lambda: lambda x: MODEL(x),
    "method": lambda: MODEL.forward,
    "DataParallel": lambda: nn.DataParallel(copy.deepcopy(MODEL)).cpu(),
    "tuple": lambda: Wrapped(lambda m, x: (m(x), -m(x))),
    "features first": lambda: Wrapped(lambda m, x: (x.flatten(1), m(x))),
    "dict": lambda: Wrapped(lambda m, x: {"features": -m(x), "logits": m(x)}),
    "dict of one": lambda: Wrapped(lambda m, x: {"out": m(x), "loss": None}),
    "attribute": lambda: Wrapped(lambda m, x: SimpleNamespace(logits=m(x))),
    "named tuple": lambda: Wrapped(lambda m, x: namedtuple("Out", "aux logits")(-m(x), m(x))),
    "second head": lambda: Wrapped(lambda m, x: [m(x).roll(1, 1), m(x)]),
    "with its softmax": lambda: Wrapped(lambda m, x: (m(x), m(x).softmax(1))),
    "named heads": lambda: Wrapped(
        lambda m, x: {"aux": -m(x), "main": m(x), "n": x.sum((1, 2, 3))}
    ),
    "trailing axes": lambda: Wrapped(lambda m, x: m(x)[..., None, None]),
    "reentrant checkpoint": lambda: Wrapped(lambda m, x: checkpoint(m, x, use_reentrant=True)),
    "in place": lambda: Wrapped(lambda m, x: m(x.mul_(2)) / 2),
    "squeezed": lambda: Wrapped(lambda m, x: m(x).squeeze()),
    "double": lambda: copy.deepcopy(MODEL).double(),
    "scripted": lambda: torch.jit.script(MODEL),
    "traced": lambda: torch.jit.trace(MODEL, IMAGES),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(copy.deepcopy(MODEL).eval())),
    "compiled": lambda: torch.compile(MODEL, backend="eager"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:None of the inputs")
@pytest.mark.parametrize("tune", ["off", "frozen"])
@pytest.mark.parametrize("form", MODEL_FORMS)
def test_models(form, tune, expected):
    images = IMAGES.clone()
    assert_same(evaluate(model=MODEL_FORMS[form](), images=images, tune=tune), expected)
    assert torch.equal(images, IMAGES)


def test_a_ddp_wrapper(expected):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_same(evaluate(model=nn.parallel.DistributedDataParallel(MODEL)), expected)
    finally:
        dist.destroy_process_group()


def test_weights_made_in_inference_mode(expected):
    with torch.inference_mode():
        assert_same(evaluate(model=copy.deepcopy(MODEL)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_judge_their_own_examples(dtype):
    half = copy.deepcopy(MODEL).to(dtype)
    result, full = evaluate(model=half), evaluate(model=copy.deepcopy(half).float())
    is_clear = WORST.abs() > 0.1
    assert torch.equal(result.robust[is_clear], full.robust[is_clear])
    assert torch.equal(half(result.adversarial.to(dtype)).argmax(1) == LABELS, result.robust)
    assert half[1].weight.dtype == dtype


@pytest.mark.parametrize("hidden", [False, True])
def test_training_mode_is_put_back_per_submodule(hidden, expected):
    model = nn.Sequential(nn.Dropout(), copy.deepcopy(MODEL), nn.BatchNorm1d(4, eps=1e-12))
    model[1].eval()
    modes = [module.training for module in model.modules()]
    assert_same(evaluate(model=(lambda x: model(x)) if hidden else model), expected)
    assert [module.training for module in model.modules()] == modes
    assert model[2].num_batches_tracked == 0


@pytest.mark.parametrize("attack", ["race", "cr"])
@pytest.mark.parametrize("classes", [2, 3])
def test_few_classes(classes, attack):
    model, images, labels, worst = toys.linear(classes=classes)
    assert torch.equal(robfast.evaluate(model, images, labels, 0.02, attack).robust, worst > 0)


def test_every_sample_wrong_from_the_start():
    result = evaluate(labels=(LABELS + 1) % 4)
    assert (result.clean_accuracy, result.robust_accuracy) == (0, 0)
    assert torch.equal(result.adversarial, IMAGES)


def test_mean_and_std_leave_eps_in_pixel_units():
    model, images, _ = toys.wavy()
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [2, 1.5, 3]]).view(2, 3, 1, 1)
    settings = {"images": images, "labels": model((images - mean) / std).argmax(1), "eps": 0.05}
    inside = evaluate(model=lambda x: model((x - mean) / std), **settings)
    assert 0 < inside.robust_accuracy < 1
    assert_same(evaluate(model=model, mean=[0.5, 0.4, 0.3], std="2, 1.5, 3", **settings), inside)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1)])
def test_another_pixel_range(low, high):
    span = high - low
    for images in (low + LEVELS * np.float32(span / 255), LEVELS):
        result = evaluate(
            model=lambda x: MODEL((x - low) / span),
            images=images,
            eps=0.02 * span,
            bounds=(low, high),
        )
        assert (torch.equal(result.robust, WORST > 0), result.warnings) == (True, [])
        assert (result.adversarial.min(), result.adversarial.max()) == (low, high)

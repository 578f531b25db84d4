import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from robfast.catalog import timm_hub
from robfast.catalog.recipe import ModelRecipe

timm = pytest.importorskip("timm")
NAME = "resnet18.a1_in1k"


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (250, 300, 3), np.uint8))


@pytest.mark.slow
def test_the_published_model_agrees_with_timms_own_pipeline():
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(f"timm/{NAME}", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    ours = timm_hub.load(NAME, None)
    theirs = timm.create_model(NAME, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    pixels = timm_hub.sizing(NAME).transform(grey=False)(picture(0)) / 255
    torch.testing.assert_close(ours(pixels[None]), theirs(transform(picture(0))[None]))


@pytest.mark.slow
def test_own_weights_on_a_picture_folder(run, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(NAME).eval()
    save_file(model.state_dict(), "r.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    (folder := tmp_path / f"p/{model(transform(picture(0))[None]).argmax()}").mkdir(parents=True)
    picture(0).save(folder / "a.png")
    line = f"timm:{NAME} --weights r.safetensors"
    status, out, _ = run(f"evaluate {line} --data p --eps 0 --json --out a")
    assert (status, json.loads(out)["clean_accuracy"]) == (0, 1)
    assert run(f"verify a {line} --data p")[0] == 0


def test_a_larger_imagenet_has_its_own_numbering():
    assert timm_hub.class_names(NAME) is None
    assert timm_hub.class_names("convnext_tiny.fb_in22k").index("n01440764") > 0


def test_an_embedding_is_what_goes_into_the_head(tmp_path):
    network = timm.create_model(NAME).eval()
    torch.save(network.state_dict(), path := tmp_path / "w.pt")
    images, recipe = torch.rand(2, 3, 32, 32), (f"timm:{NAME}", str(path))
    features = ModelRecipe(*recipe, task="embedding").load()(images)
    torch.testing.assert_close(network.fc(features), ModelRecipe(*recipe).load()(images))


def test_arrays_are_scaled_as_by_timms_own_transform():
    network = timm.create_model(NAME)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pixels = np.random.default_rng(0).integers(60, 200, (32, 40, 3), dtype=np.uint8)
    scale = ModelRecipe(f"timm:{NAME}").for_arrays().scale()
    ours = transform.transforms[-1](scale(torch.tensor(pixels).movedim(-1, 0)[None] / 255))
    theirs = transform(Image.fromarray(pixels))
    torch.testing.assert_close(ours[0], theirs, atol=0.03, rtol=0)  # PIL rounds to 8 bits

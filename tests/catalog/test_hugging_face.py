"""Models that others' tools saved, without a download."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from robfast import InputError, load
from robfast.catalog import hugging_face
from robfast.catalog.recipe import ModelRecipe, full_name
from tests import toys

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_sizes": [8], "depths": [1], "embedding_size": 8, "num_labels": 3}
PROCESSORS = {
    "ConvNextImageProcessor": {"size": {"shortest_edge": 32}, "crop_pct": 0.875},
    "ViTImageProcessor": {"size": {"height": 32, "width": 32}},
    "BitImageProcessor": {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
}


def saved(folder, processor, kind="ResNetForImageClassification"):
    torch.manual_seed(0)
    (network := getattr(transformers, kind)(transformers.ResNetConfig(**SMALL))).save_pretrained(
        folder
    )
    getattr(transformers, processor)(**PROCESSORS[processor]).save_pretrained(folder)
    return network.eval(), ModelRecipe(full_name(f"hf:{folder}"))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_it_is_the_model_behind_its_own_processor(tmp_path, processor):
    network, recipe = saved(tmp_path, processor)
    blocks = np.random.default_rng(1).integers(256, size=(5, 7, 3), dtype=np.uint8)
    picture = Image.fromarray(blocks).resize((90, 70))
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(picture, return_tensors="pt")
    ours = recipe.load()(recipe.sizing().transform(grey=False)(picture)[None] / 255)
    torch.testing.assert_close(ours, network(**theirs).logits, atol=2e-3, rtol=0)


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    with pytest.raises(InputError, match="no weights for classifier"):
        saved(tmp_path, "ViTImageProcessor", "ResNetModel")[1].load()


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_an_exported_program_needs_trust(run, is_dynamic):
    model, images, _, _ = toys.linear()
    shapes = [{0: torch.export.Dim("rows")}] if is_dynamic else None
    torch.export.save(torch.export.export(model, (images[:5],), dynamic_shapes=shapes), "m.pt2")
    job = "--data test.npz --eps 0.01"
    for line in ("evaluate m.pt2", "leaderboard m.pt2", "evaluate mine.py:build --surrogate m.pt2"):
        assert "pass --trust" in run(f"{line} {job}")[2]
    exported = json.loads(run(f"evaluate m.pt2 --trust {job} --json --out r")[1])
    plain = json.loads(run(f"evaluate mine.py:build --weights w.pt {job} --json")[1])
    assert 0 < exported["robust_accuracy"] == plain["robust_accuracy"] < 1
    assert (run("verify r")[0], run("verify r --trust")[0]) == (1, 0)


@pytest.mark.parametrize(("channels", "dtype"), [(3, torch.bfloat16), (1, torch.float32)])
def test_what_its_folder_says_is_followed(run, tmp_path, channels, dtype):
    names = {0: "fly", 1: "Honey bee, Apis", 2: "ant"}
    config = transformers.ResNetConfig(**SMALL, num_channels=channels, id2label=names)
    transformers.ResNetForImageClassification(config).to(dtype).save_pretrained("m")
    halves = {"image_mean": [0.5] * channels, "image_std": [0.5] * channels}
    transformers.ViTImageProcessor(**PROCESSORS["ViTImageProcessor"], **halves).save_pretrained("m")
    for shade, name in enumerate(("ant", "fly", "honey_bee")):
        (tmp_path / "p" / name).mkdir(parents=True)
        Image.new("RGB", (32, 32), (80 * shade, 9, 9)).save(f"p/{name}/a.png")
    line = "evaluate hf:m --data p --eps 1/255 --attack fgsm --tune off"
    assert run(f"{line} --out r")[0] == run("verify r hf:m")[0] == 0
    assert load("r").labels.tolist() == [2, 0, 1]
    (tmp_path / "p/fly").rename("p/gnat")
    assert "id2label" in run(line)[2]


TOKENS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
TOKENS |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}


def for_task(folder, network, task):
    network.eval().save_pretrained(folder)
    plain = {"image_mean": [0] * 3, "image_std": [1] * 3, **PROCESSORS["ViTImageProcessor"]}
    transformers.ViTImageProcessor(**plain).save_pretrained(folder)
    return ModelRecipe(full_name(f"hf:{folder}"), task=task)


def test_an_encoder_gives_its_trained_embedding(tmp_path):
    images = torch.rand(2, 3, 32, 32)
    dino = transformers.Dinov2Model(transformers.Dinov2Config(**TOKENS))
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**TOKENS))
    clip = transformers.CLIPModel(transformers.CLIPConfig(vision_config=TOKENS, text_config=TOKENS))
    for name, network, expected in [
        ("dino", dino, dino(images).pooler_output),
        ("vit", vit, vit.vit(images).last_hidden_state[:, 0]),
        ("clip", clip, clip.visual_projection(clip.vision_model(images).pooler_output)),
    ]:
        model = for_task(tmp_path / name, network, "embedding").load()
        torch.testing.assert_close(model(images), expected)
    with pytest.raises(InputError, match="--task embedding"):
        for_task(tmp_path / "dino", dino, None).load()


@pytest.mark.parametrize("task", ["segmentation", "regression", "multilabel"])
def test_a_model_is_taken_under_its_own_task(tmp_path, task):
    if task == "segmentation":
        config = transformers.MobileNetV2Config(depth_multiplier=0.1)
        network = transformers.MobileNetV2ForSemanticSegmentation(config)
    else:
        problem = task.replace("multilabel", "multi_label_classification")
        config = transformers.ResNetConfig(**SMALL, problem_type=problem)
        network = transformers.ResNetForImageClassification(config)
    images, model = torch.rand(2, 3, 32, 32), for_task(tmp_path, network, task).load()
    torch.testing.assert_close(model(images), network(images).logits)
    with pytest.raises(InputError, match=f"use --task {task}"):
        ModelRecipe(f"hf:{tmp_path}").load()


def test_an_encoder_keeps_its_projection(tmp_path):
    config = transformers.CLIPVisionConfig(**TOKENS, projection_dim=5)
    network = transformers.CLIPVisionModelWithProjection(config)
    recipe, images = for_task(tmp_path, network, "embedding"), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(recipe.load()(images), network(images).image_embeds)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace("WithProjection", ""))
    with pytest.raises(InputError, match="visual_projection"):
        recipe.load()


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("size", [(16, 16), (45, 61)])
def test_arrays_of_another_size_are_scaled_as_by_the_processor(tmp_path, processor, size):
    _, recipe = saved(tmp_path, processor)
    pixels = np.random.default_rng(0).integers(60, 200, (*size, 3), dtype=np.uint8)
    theirs = hugging_face.processed(str(tmp_path), Image.fromarray(pixels))
    ours = recipe.for_arrays().load().normalise(torch.tensor(pixels).movedim(-1, 0)[None] / 255)
    torch.testing.assert_close(ours[0], theirs, atol=0.03, rtol=0)  # PIL rounds to 8 bits


def test_other_weights_must_say_at_which_size_they_were_trained(run, tmp_path):
    network, _ = saved(tmp_path / "m", "ViTImageProcessor")
    torch.save(network.state_dict(), "own.pt")
    torch.save((torch.rand(2, 3, 16, 16), torch.tensor([0, 1])), "d.pt")
    line = "evaluate hf:m --data d.pt --attack fgsm --tune off"
    assert run(f"{line} --out a")[0] == run("verify a hf:m")[0] == 0
    assert "give --resize 32 to scale" in run(f"{line} --weights own.pt")[2]
    for side in (32, 16):
        assert run(f"{line} --weights own.pt --resize {side} --out r{side}")[0] == 0
        assert run(f"verify r{side} --trust")[0] == 0
    assert torch.equal(load("r32").margin, load("a").margin)
    assert not torch.equal(load("r16").margin, load("a").margin)


@pytest.mark.parametrize("key", ["reduce_labels", "do_reduce_labels"])
@pytest.mark.parametrize("value", [False, True])
def test_either_spelling_of_reduce_labels_is_read(tmp_path, key, value):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({key: value}))
    assert ModelRecipe(f"hf:{tmp_path}").reduces_labels() == value


def test_corrupted_arrays_are_scaled_too(run, tmp_path):
    network, recipe = saved(tmp_path / "m", "ViTImageProcessor")
    torch.save(network.state_dict(), "own.pt")
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)
    labels = recipe.for_arrays().load()(torch.tensor(pixels).movedim(-1, 1) / 255).argmax(1)
    (tmp_path / "c").mkdir()
    np.save("c/fog.npy", np.tile(pixels, (5, 1, 1, 1)))
    np.save("c/labels.npy", labels.repeat(5))
    line = "corruptions hf:m --data c --json"
    assert "give --resize 32" in run(f"{line} --weights own.pt")[2]
    for more in ("", "--weights own.pt --resize 32"):
        assert json.loads(run(f"{line} {more}")[1])["accuracy"] == 1

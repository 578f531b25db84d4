"""Hugging Face's image models, with their normalisation inside. No code of theirs is run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from robfast.catalog.preprocessing import check_is_hubs_own
from robfast.catalog.weights import load_weights
from robfast.core.errors import InputError, first_line, require_extra
from robfast.data.vision import Sizing
from robfast.model.adapter import Normalise

WARPED_FROM = 384  # pixels; from this size on, ConvNeXt's processor squashes and does not crop
ROUNDING = 2 / 255  # the mean difference that two libraries' resizing may leave
PROBLEMS = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
    "single_label_classification": None,
}
KINDS: dict[str | None, tuple[str, str]] = {
    "segmentation": ("AutoModelForSemanticSegmentation", "a semantic segmentation model"),
    "embedding": ("AutoModel", "an image encoder"),
}


class Classifier(nn.Module):
    def __init__(self, normalise: Normalise, network: nn.Module) -> None:
        super().__init__()
        self.normalise, self.network = normalise, network

    def forward(self, images: Tensor) -> Any:
        return self.network(pixel_values=self.normalise(images)).logits


class Encoder(Classifier):
    """Its embedding is the projected or else the pooled output. Without a trained pooler it is the
    first token, or the mean of a map of features."""

    def __init__(self, normalise: Normalise, network: nn.Module, is_pooled: bool) -> None:
        super().__init__(normalise, network)
        self.is_pooled = is_pooled

    def forward(self, images: Tensor) -> Any:
        encode = getattr(self.network, "get_image_features", self.network)  # as CLIP has
        output = encode(pixel_values=self.normalise(images))
        if isinstance(output, Tensor):
            return output
        if output.get("image_embeds") is not None:
            return output["image_embeds"].flatten(1)
        if self.is_pooled and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        states = output["last_hidden_state"]
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


@contextmanager
def loading(name: str, what: str = "an image classifier") -> Iterator[Any]:
    transformers = require_extra("transformers", "hf", "a Hugging Face model")
    try:
        yield transformers
    except Exception as error:  # from the hub's client, the network, or the files
        cause = first_line(error).partition(". ")[0]
        raise InputError(
            f"{name} could not be loaded as {what} ({cause}); check the "
            "name and the connection, or name a folder that `save_pretrained` wrote"
        ) from error


@cache
def processor_of(name: str) -> Any:
    with loading(name) as transformers:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def config_of(name: str) -> Any:
    with loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def is_grey(name: str) -> bool:
    return getattr(config_of(name), "num_channels", 3) == 1


def class_names(name: str) -> tuple[str, ...]:
    names = config_of(name).id2label
    return tuple(str(names.get(number, "")) for number in range(max(names) + 1))


def reduces_labels(name: str) -> bool:
    """Whether it was trained with 0 ignored and every other label lowered by one. The older key
    is read from the file, since current processors drop it."""
    with loading(name) as transformers:
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    return bool(settings.get("do_reduce_labels") or settings.get("reduce_labels"))


def processed(name: str, picture: Image.Image) -> Tensor:
    picture = picture.convert("L") if is_grey(name) else picture
    pixels: Tensor = processor_of(name)(picture, return_tensors="pt")["pixel_values"]
    return pixels[0].float()


def normalisation(name: str) -> Normalise:
    """Inferred from the processor's output for black and white, as its options vary by model."""
    black, white, red = (
        processed(name, Image.new("RGB", (256, 256), colour))[:, 0, 0].double()
        for colour in ("black", "white", "red")
    )
    is_plain = len(red) == 3 and torch.allclose(red, torch.cat([white[:1], black[1:]]), atol=1e-4)
    if not (is_plain or is_grey(name)):
        raise InputError(f"{name}'s processor mixes the colours; wrap it in a model of your own")
    std = 1 / (white - black)
    return Normalise((-black * std).round(decimals=6).tolist(), std.round(decimals=6).tolist())


def input_sizes(name: str) -> list[tuple[int, int]]:
    _, height, width = processed(name, Image.new("RGB", (256, 256))).shape
    return [(height, width)]


def guessed_sizing(processor: Any) -> Sizing:
    if not getattr(processor, "do_resize", True):
        is_cropped = getattr(processor, "do_center_crop", False)
        return (
            Sizing(None, processor.crop_size["height"], floor_crop=True) if is_cropped else Sizing()
        )
    size = dict(processor.size)
    kind = Image.Resampling(processor.resample).name.lower()
    side = size.get("shortest_edge") or size["height"]
    if share := getattr(processor, "crop_pct", None):
        if side < WARPED_FROM:
            return Sizing(int(side / share), side, kind, floor_crop=True)
        return Sizing(side, None, kind, squash=True)
    crop = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else None
    return Sizing(side, crop, kind, not size.get("shortest_edge"), floor_crop=True)


def sizing(name: str) -> Sizing:
    """Checked against the processor itself, on a picture of coloured blocks."""
    blocks = np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)
    picture = Image.fromarray(blocks).resize((503, 375), Image.Resampling.BILINEAR)
    normalise = normalisation(name)
    theirs = processed(name, picture) * normalise.std[:, None, None] + normalise.mean[:, None, None]
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        found = guessed_sizing(processor_of(name))
        ours = found.transform(is_grey(name))(picture) / 255
        if ours.shape == theirs.shape and (ours - theirs).abs().mean() <= ROUNDING:
            return found
    raise InputError(
        f"{name} scales pictures in its own way; give --resize and --crop, or an array"
    )


def check_task(name: str, task: str | None) -> None:
    """Refuses a model whose configuration says that it was trained for another task."""
    config = config_of(name)
    own = PROBLEMS.get(problem := config.problem_type or "", task)
    if any(kind.endswith("ForSemanticSegmentation") for kind in config.architectures or ()):
        own, problem = "segmentation", "semantic segmentation"
    if task not in (own, "embedding"):
        fix = f"use --task {own}" if own else "leave out --task"
        raise InputError(f"{name} was trained for {problem.replace('_', ' ')}; {fix}")


def projecting_class(name: str) -> str | None:
    """AutoModel would load such an encoder without its projection."""
    kinds = config_of(name).architectures or ()
    return next((kind for kind in kinds if kind.endswith("WithProjection")), None)


def check_nothing_projects(name: str, unused_keys: Iterable[str]) -> None:
    for key in sorted(unused_keys):
        part = key.partition(".")[0]
        if "proj" in part and "text" not in part:
            raise InputError(
                f"{name} has weights for {part}, which its encoder would not apply; name its "
                "class under `architectures` in config.json, or build it in a file.py:function"
            )


def load(
    name: str, weights: Path | None, key: str | None = None, task: str | None = None
) -> nn.Module:
    check_task(name, task)
    kind, what = KINDS.get(task, ("AutoModelForImageClassification", "an image classifier"))
    if task == "embedding":
        kind = projecting_class(name) or kind
    with loading(name, what) as transformers:
        network, report = getattr(transformers, kind).from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
    network.float()  # exact for half precision, which would round the pixels and `weights`
    missing = [] if weights else sorted(report["missing_keys"])
    if weights:
        check_is_hubs_own(weights, load_weights(network, weights, key), normalisation(name))
    if task == "embedding":
        check_nothing_projects(name, report["unexpected_keys"])
        is_pooled = not any(part.startswith("pooler.") for part in missing)
        if untrained := [part for part in missing if not part.startswith("pooler.")]:
            raise InputError(f"{name} has no weights for {untrained[0]}; give --weights")
        return Encoder(normalisation(name), network, is_pooled).eval()
    if missing:
        raise InputError(
            f"{name} has no weights for {missing[0]}, so its classes would be random; name a model "
            "that was trained for this task, give --weights, or for an encoder use --task embedding"
        )
    return Classifier(normalisation(name), network).eval()

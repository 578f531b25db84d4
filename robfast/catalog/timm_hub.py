"""timm's classifiers and encoders, with their normalisation inside."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robfast.catalog.preprocessing import check_is_hubs_own
from robfast.catalog.weights import load_weights, weights_only
from robfast.core.errors import InputError, first_line, require_extra
from robfast.data.vision import Sizing
from robfast.model.adapter import Normalise


def settings(name: str) -> Any:
    timm = require_extra("timm", "timm", "a timm model")
    try:
        found = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # the architecture has no such tag
        found = None
    if found is None:
        close = get_close_matches(name, timm.list_pretrained())
        hint = f"did you mean {' or '.join(close)}?" if close else "see timm.list_pretrained()"
        raise InputError(f"timm has no model {name}; {hint}")
    return found


def is_grey(name: str) -> bool:
    return bool(settings(name).input_size[0] == 1)


def class_names(name: str) -> tuple[str, ...] | None:
    """ImageNet-12k and -21k number the WordNet ids in their own ways."""
    data, found = require_extra("timm", "timm", "a timm model").data, settings(name)
    if found.label_names:
        return tuple(found.label_names)
    subset = data.infer_imagenet_subset(found.to_dict())
    if subset in (None, "imagenet-1k"):
        return None
    return tuple(data.ImageNetInfo(subset).label_names())


def input_sizes(name: str) -> list[tuple[int, int]]:
    found = settings(name)
    return [(size[1], size[2]) for size in (found.input_size, found.test_input_size) if size]


def sizing(name: str) -> Sizing:
    """As timm's own evaluation transform."""
    found = settings(name)
    _, height, width = found.input_size
    if height != width or found.crop_mode == "border":
        raise InputError(f"timm pads {name}'s pictures; give --resize and --crop, or an array")
    resize = int(height / found.crop_pct)
    return Sizing(resize, height, found.interpolation, found.crop_mode == "squash")


def unloadable(name: str, error: Exception) -> str:
    return (
        f"{name}'s weights could not be loaded ({first_line(error)}); load it once on a machine "
        f"with a connection, and copy ~/.cache/huggingface and {torch.hub.get_dir()} here"
    )


def load(
    name: str, weights: Path | None, key: str | None = None, task: str | None = None
) -> nn.Module:
    if task == "segmentation":
        raise InputError("timm's models give no maps; leave out --task, or use --task embedding")
    timm = require_extra("timm", "timm", "a timm model")
    found = settings(name)
    try:
        with weights_only():
            network = timm.create_model(name, pretrained=weights is None)
    except Exception as error:  # from the hub's client, the network, or the file
        raise InputError(f"{unloadable(name, error)}, or give --weights") from error
    normalise = Normalise(found.mean, found.std)
    if weights:
        check_is_hubs_own(weights, load_weights(network, weights, key), normalise)
    if task == "embedding":
        network.reset_classifier(0)
    elif not network.num_classes:
        raise InputError(f"{name} is an encoder, with no classes; use --task embedding")
    return nn.Sequential(normalise, network).eval()

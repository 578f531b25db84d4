"""Checks of images and labels, and their conversion to the engine's types."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robfast.core.errors import InputError, PixelsOutOfRange
from robfast.core.limits import SAMPLES, check_limit, check_size
from robfast.core.threat import Bounds

STRAY = 1e-6  # of the pixel range: how far outside it rounding may have put a pixel
CHUNK = 2**22  # elements that are checked at once
# The keys of a sample that is a dictionary. Hugging Face keeps `image` beside `pixel_values`.
KEYS = {
    "image": ("pixel_values", "image", "images", "img", "input", "inputs", "x"),
    "label": ("label", "labels", "fine_label", "target", "targets", "y"),
}


def as_tensor(name: str, values: Any) -> Tensor:
    """It shares the values' memory where it can."""
    try:
        if isinstance(values, list | tuple) and values and hasattr(values[0], "shape"):
            return torch.stack([as_tensor(name, value) for value in values])
        if isinstance(values, np.ndarray):
            # Torch has no strides that run backwards, or that split an element as a record's do.
            has_odd_strides = any(step < 0 or step % values.itemsize for step in values.strides)
            if has_odd_strides or not (values.dtype.isnative and values.flags.aligned):
                values = values.astype(values.dtype.newbyteorder("="), order="C")
            if not values.flags.writeable:  # torch warns of that, and nothing here writes
                with warnings.catch_warnings(action="ignore"):
                    return torch.from_numpy(values)
        stays = isinstance(values, Tensor) and not values.is_mps  # which has no float64
        if not (tensor := values if stays else torch.as_tensor(values, device="cpu")).is_complex():
            return tensor.detach()
    except (TypeError, ValueError, RuntimeError, OverflowError, ZeroDivisionError):
        pass
    kind = getattr(values, "dtype", type(values).__name__)
    raise InputError(f"{name} must be a tensor or an array of real numbers, not {kind}")


def image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        named = {str(key).lower(): value for key, value in item.items()}
        item = [next((named[key] for key in keys if key in named), None) for keys in KEYS.values()]
        for (what, keys), value in zip(KEYS.items(), item, strict=True):
            if value is None:
                raise InputError(
                    f"a sample has the keys {list(named)[:9]}; call its {what} one of {list(keys)}"
                )
    if not (isinstance(item, tuple | list) and len(item) >= 2):
        raise InputError(
            f"the data must give (image, label) pairs or dictionaries, not {type(item).__name__}"
        )
    return item[0], item[1]


def has_picture(item: Any) -> bool:
    return isinstance(image_and_label(item)[0], Image.Image)


def as_pair(item: Any) -> tuple[Tensor, Tensor]:
    """The image and label of a data set's sample, or those of a loader's batch."""
    image, label = image_and_label(item)
    if isinstance(image, Image.Image):
        pixels = np.array(image if image.mode.startswith(("L", "I", "F")) else image.convert("RGB"))
        image = np.atleast_3d(pixels).transpose(2, 0, 1)
    if isinstance(label, Image.Image):
        colours = np.reshape(label.getpalette() or (), (-1, 3))
        # A GIF has no grey mode, so its writer puts the labels in a palette, and renumbers that.
        is_grey_gif = label.format == "GIF" and (colours == colours[:, :1]).all()
        label = np.array(label.convert("L") if is_grey_gif else label)
    return as_tensor("each image", image), as_tensor("each label", label)


def as_pixels(images: Tensor, bounds: Bounds) -> Tensor:
    """Float32, within the bounds. The 256 levels of uint8 span them."""
    if images.dtype == torch.uint8:
        images = images.float() / (255 / bounds.span) + bounds.low
    return images.float().clamp(*bounds.in_float32)


def check_pixels(images: Tensor, bounds: Bounds) -> float:
    """The furthest that `as_pixels` moves a pixel."""
    if images.ndim < 2 or images.numel() == 0:
        raise InputError(f"images must be a non-empty batch, not of shape {tuple(images.shape)}")
    check_size(images.shape)
    if images.dtype == torch.uint8:
        return 0
    moved, (low, high) = 0.0, bounds.in_float32
    for part in torch.split(images, max(CHUNK // images[0].numel(), 1)):
        least, most = (end.item() for end in part.float().aminmax())
        if least != least:
            raise InputError("the images contain NaN; find what made it, or leave those images out")
        if max(low - least, most - high) > STRAY * bounds.span:
            raise out_of_range(least, most, bounds)
        if part.dtype == torch.float64 or least < low or most > high:
            moved = max(moved, (as_pixels(part, bounds) - part.double()).abs().max().item())
    return moved


def out_of_range(least: float, most: float, bounds: Bounds) -> PixelsOutOfRange:
    if least < bounds.in_float32[0]:
        in_python = "if they are normalised, give the pixels, with mean and std"
        on_command_line = "if they are normalised, give the pixels, with --mean and --std"
    else:
        in_python = "scale them, store them as uint8"
        on_command_line = in_python
    return PixelsOutOfRange(
        f"pixels must be in {bounds}, but range from {least:.7g} to {most:.7g}",
        in_python=f"{in_python}, or give their range as bounds",
        on_command_line=f"{on_command_line}, or give their range as --bounds",
    )


def not_classes(cause: str, remedy: str = "") -> InputError:
    return InputError(
        cause,
        remedy,
        in_python='use task="multilabel", "regression" or "embedding" if they are no classes',
        on_command_line="use --task multilabel, regression or embedding if they are no classes",
    )


def check_labels(values: Any, count: int) -> Tensor:
    """Class numbers, from a row or a column of them, or from one-hot rows."""
    labels = as_tensor("labels", values)
    check_limit(count, SAMPLES, "samples", "evaluate them in parts")
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        ones = labels == 1
        if not ((ones | (labels == 0)).all() and (ones.sum(1) == 1).all()):
            raise not_classes(
                "labels in rows must be one-hot", "for soft labels, give their argmax"
            )
        return ones.byte().argmax(1).cpu()
    if labels.numel() != count or labels.squeeze().ndim > 1:
        cause = f"there are {count} images and labels of shape {tuple(labels.shape)}"
        remedy = "give one label for each image, with the images along the first axis"
        if labels.ndim <= 2:
            raise InputError(cause, remedy)
        raise InputError(
            cause,
            remedy,
            in_python='use task="segmentation" for maps of classes',
            on_command_line="use --task segmentation for maps of classes",
        )
    labels = labels.reshape(count).cpu()
    if labels.is_floating_point() and (broken := labels.frac() != 0).any():
        raise not_classes(f"labels must be whole class numbers, not {labels[broken][0]:g}")
    return labels.to(torch.long, copy=True)


def check_annotations(values: Any, count: int) -> Tensor:
    """Labels of any shape, for a model that is no classifier. Without any, the rows are empty."""
    if values is None:
        return torch.zeros(count, 0, device="cpu")
    if (labels := as_tensor("labels", values)).shape[:1] != (count,):
        raise InputError(
            f"there are {count} images and labels of shape {tuple(labels.shape)}; the labels need "
            "a row for each image"
        )
    return labels

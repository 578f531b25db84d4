"""Channels-last images. Threats, attacks and folders see the channels first. The adapter moves them
back for the model, and examples are returned as the model takes them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.settings import Normalisation, choose
from robfast.data.sources import Source, digest_of

FIRST, LAST = "nchw", "nhwc"
MODEL_LAYOUTS = {name: name for name in (FIRST, LAST)}
COLOURS = 3


class ChannelsMoved(Source):
    """Reads channels-last samples with their channels first, for a channels-last model."""

    channels_last = True

    def __init__(self, stored: Source) -> None:
        self.stored = stored
        self.shape = torch.Size([stored.shape[-1], *stored.shape[:-1]])
        self.bounds = stored.bounds
        self.device = stored.device
        self.class_names = stored.class_names

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def labels(self) -> Tensor:
        return self.stored.labels

    @property
    def annotations(self) -> Tensor | None:  # type: ignore[override]
        return self.stored.annotations

    @property
    def rounding(self) -> float:
        return self.stored.rounding

    def facts(self) -> dict[str, Any]:
        return self.stored.facts()

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        for index, image in self.stored.stream(ids):
            yield index, image.movedim(-1, 0).contiguous()

    def whole(self) -> Tensor:
        return self.stored.whole().movedim(-1, 1).contiguous()

    def image_digests(self) -> Iterable[bytes]:
        return (digest_of(image) for _, image in self.stream(range(len(self))))

    def checksum(self) -> int:
        return self.stored.checksum()


def parse_layout(name: str, layout: str | None) -> str | None:
    return None if layout is None else choose(name, layout, MODEL_LAYOUTS)


def may_be_channels_last(shape: Sequence[int]) -> bool:
    """Whether a sample's last axis is its shortest, and its first is not that of RGB."""
    return len(shape) >= 3 and shape[-1] < min(shape[:-1]) and shape[0] != COLOURS


def for_channels_last_model(source: Source) -> Source:
    """Of samples that have their channels first already."""
    if len(source.shape) < 3:
        raise InputError(
            f"samples of shape {tuple(source.shape)} have no axis of channels to put last",
            in_python="leave out layout",
            on_command_line="leave out --model-layout",
        )
    flagged = copy.copy(source)
    flagged.channels_last = True
    return flagged


def as_channels_last(source: Source) -> Source:
    """Of samples that are declared to be as a channels-last model takes them."""
    if source.has_pictures or len(source.shape) < 3:
        return for_channels_last_model(source)
    return ChannelsMoved(source)


def with_likely_layout(source: Source, normalisation: Normalisation | None) -> Source:
    """The model gets the same input either way, and an Lp ball is the same set. So the layout only
    steers the search. `open_model` refuses a threat for which it matters."""
    if source.has_pictures or not may_be_channels_last(source.shape):
        return source
    if normalisation and source.shape[0] in map(len, normalisation):
        return source  # it has a value for each channel
    labels = source.annotations
    if labels is not None and labels.shape[1:] == source.shape[1:]:
        return source  # its label maps show the height and width
    moved = ChannelsMoved(source)
    moved.is_layout_assumed = True
    return moved


def check_layout_known(source: Source, norm: str) -> None:
    if source.is_layout_assumed:
        raise InputError(
            f"images of shape {tuple(source.model_shape)} may have their channels first or their "
            f"channels last, which decides what a pixel is in {norm}",
            in_python='give layout="nhwc" if they are last, or layout="nchw"',
            on_command_line="give --model-layout nhwc if they are last, or --layout nchw",
        )


def in_model_layout(images: Tensor, channels_last: bool) -> Tensor:
    return images.movedim(1, -1).contiguous() if channels_last else images


def with_classes_first(maps: Tensor, height: int, width: int) -> Tensor:
    """A channels-last model's maps of logits, unless their proportions show that they are so."""
    if maps.ndim != 4:
        return maps

    def distortion(rows: int, columns: int) -> float:
        stretch = (rows * width) / (columns * height)
        return max(stretch, 1 / stretch)

    _, first, middle, last = maps.shape
    if distortion(middle, last) < distortion(first, middle):
        return maps
    return maps.movedim(-1, 1)

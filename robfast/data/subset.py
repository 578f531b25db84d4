"""Some of a source's samples, as a source of their own."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from robfast.data.sources import Source, digest_of


class Subset(Source):
    """Its sample i is the parent's `ids[i]`."""

    def __init__(self, parent: Source, ids: Sequence[int]) -> None:
        self.parent = parent
        self.ids = list(ids)
        self.places = {index: place for place, index in enumerate(ids)}
        self.shape = parent.shape
        self.bounds = parent.bounds
        self.device = parent.device
        self.class_folders = parent.class_folders
        self.has_pictures = parent.has_pictures
        self.channels_last = parent.channels_last
        self._labels = parent.labels[self.ids]
        annotations = parent.annotations
        if annotations is not None:  # they are empty where the model's outputs serve as labels
            self.annotations = annotations[self.ids] if annotations.numel() else annotations

    @property
    def labels(self) -> Tensor:
        return self._labels

    @property
    def rounding(self) -> float:
        return self.parent.rounding

    def stream(self, ids: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        for index, image in self.parent.stream(self.ids[place] for place in ids):
            yield self.places[index], image

    def image_digests(self) -> Iterable[bytes]:
        return (digest_of(image) for _, image in self.stream(range(len(self))))

"""Data as the command line names it. A results folder keeps this, to find its images again."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robfast import bundled, inputs
from robfast.attacks.settings import choose
from robfast.data import vision
from robfast.data.files import read_arrays
from robfast.data.sources import DatasetSource, Source, TensorSource
from robfast.errors import InputError
from robfast.workers import Workers

DATASETS = ("cifar10", "cifar100", "imagenet")


@dataclass(frozen=True)
class DataRecipe:
    """With neither `dataset` nor `path`, the bundled images."""

    dataset: str | None = None
    path: str | None = None  # a file, an image folder, or the folder that holds `dataset`
    n: int | None = None
    resize: int | None = None
    crop: int | None = None
    grey: bool = False

    def open(self, workers: Workers) -> Source:
        path = Path(self.path or ".")
        name = self.dataset and choose("dataset", self.dataset, {name: name for name in DATASETS})
        if name == "imagenet":
            sizes = (self.resize, self.crop) if self.resize or self.crop else (256, 224)
            return self.pictures(vision.imagenet_files(path, self.n), *sizes, workers)
        if self.path and not name and path.is_dir():
            return self.pictures(vision.folder_files(path), self.resize, self.crop, workers)
        if self.resize or self.crop or self.grey:
            raise InputError("--resize, --crop and --grey are for image folders and ImageNet only")
        if name:
            return self.arrays(*vision.cifar(name, path))
        return self.arrays(*(read_arrays(path) if self.path else bundled.data()))

    def check_count(self, count: int) -> None:
        if self.n is not None and self.n > count:
            raise InputError(f"-n is {self.n}, but the data has only {count} images")

    def arrays(self, images: Any, labels: Any) -> Source:
        if self.n is not None and images.ndim > 0:
            self.check_count(len(images))
            images, labels = images[: self.n], inputs.check_labels(labels, len(images))[: self.n]
        return TensorSource(images, labels)

    def pictures(
        self, files: list[tuple[Path, int]], resize: int | None, crop: int | None, workers: Workers
    ) -> Source:
        self.check_count(len(files))
        dataset = vision.Pictures(files[: self.n], resize, crop, self.grey)
        return DatasetSource(dataset, workers, threads=min(os.cpu_count() or 1, 8))

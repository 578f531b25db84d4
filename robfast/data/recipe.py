"""Data as the command line names it. A results folder keeps this, to find its images again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.norms import parse_bounds
from robfast.core.notes import note
from robfast.core.tasks import Embedding, Segmentation
from robfast.core.text import printable
from robfast.core.threat import Bounds
from robfast.core.workers import Workers
from robfast.data import class_folders, label_maps, segmentation_sets, vision
from robfast.data.checks import as_tensor, check_annotations, check_labels
from robfast.data.files import read_arrays
from robfast.data.layouts import may_be_channels_last
from robfast.data.sources import DatasetSource, Source, TensorSource

BUNDLED_IMAGES = Path(__file__).parents[1] / "bundled" / "images.npz"
DATASETS = {name: name for name in ("cifar10", "cifar100", "imagenet")}
LAYOUTS = {name: name for name in ("nchw", "nhwc", "nhw")}  # the first is "as stored"
NO_LABEL = ()  # so the model's own clean output stands in
OTHER_LABELS = "to give labels, use an .npz or .pt file of `images` and `labels` as --data"


# How folders were read before these were options. A recipe that was stored then lacks them.
FORMER_READING = {"split": segmentation_sets.EVERY_SPLIT, "label_map": "none", "palette": "indices"}


class FolderSource(DatasetSource):
    numbering = segmentation_sets.Numbering()

    def check_class_count(self, classes: int) -> None:
        name, _, most_classes = self.numbering
        if most_classes and classes > most_classes:
            raise InputError(
                f"the model has {classes} classes and {name} evaluates {most_classes}, so its "
                f"numbering is not known; give --label-map {name} for the usual one, --label-map "
                "none for the values as stored, or --label-map FILE"
            )

    def facts(self) -> dict[str, Any]:
        folders = self.class_folders and self.class_folders._asdict()
        return {"class_folders": folders, "turned_pictures": int(self.dataset.turned.sum())}


@dataclass(frozen=True)
class DataRecipe:
    """With neither `dataset` nor `path`, the bundled images."""

    dataset: str | None = None
    path: str | None = None  # a file, an image folder, or the folder that holds `dataset`
    n: int | None = None
    resize: int | None = None
    crop: int | None = None
    grey: bool = False
    interpolation: str = "bilinear"
    squash: bool = False
    layout: str | None = None
    bounds: tuple[float, float] | None = None
    floor_crop: bool = False
    classes: tuple[str, ...] | None = None  # the model's own names for its logits
    task: str | None = None  # unless the labels are classes
    labels: str | None = None  # a folder of label maps
    model_layout: str | None = None  # `layout` is the file's
    split: str | None = None
    label_map: str | None = None  # a name, or a file
    palette: str | None = None
    reduces_labels: bool = False  # the model was trained with 0 ignored, and the rest lowered
    logits: str | None = None  # how class folders relate to them
    class_names: str | None = None  # the file that `classes` were read from

    @classmethod
    def stored(cls, fields: Mapping[str, Any]) -> "DataRecipe":
        recipe = cls(**fields)
        has_maps = recipe.task == Segmentation.name and recipe.has_pictures
        return cls(**{**FORMER_READING, **fields}) if has_maps else recipe

    def __post_init__(self) -> None:
        if self.bounds is not None:  # from text, or from JSON's list
            object.__setattr__(self, "bounds", tuple(self.pixel_range))
        if self.classes is not None:
            object.__setattr__(self, "classes", tuple(self.classes))

    @property
    def pixel_range(self) -> Bounds:
        return parse_bounds(self.bounds)

    @property
    def has_pictures(self) -> bool:
        if self.dataset:
            return self.dataset == "imagenet"
        return self.path is not None and Path(self.path).is_dir()

    @property
    def sizing(self) -> vision.Sizing:
        return vision.Sizing(
            self.resize, self.crop, self.interpolation, self.squash, self.floor_crop
        )

    @property
    def title(self) -> str:
        return self.dataset or Path(self.path or "bundled images").name

    def arguments(self) -> list[str]:
        """The options that name it. Squashing comes only with a model's name."""
        given: dict[str, Any] = {"--dataset": self.dataset, "-n": self.n, "--layout": self.layout}
        given["--data-dir" if self.dataset else "--data"] = self.path
        given["--model-layout"] = self.model_layout
        given["--labels"] = self.labels
        given |= {"--split": self.split, "--label-map": self.label_map, "--palette": self.palette}
        given |= {"--logits": self.logits, "--class-names": self.class_names}
        if not (self.squash or self.floor_crop):
            given |= {"--resize": self.resize, "--crop": self.crop}
            if self.resize and self.interpolation != "bilinear":
                given["--interpolation"] = self.interpolation
        words = [str(word) for pair in given.items() if pair[1] for word in pair]
        words += ["--bounds={},{}".format(*self.bounds)] if self.bounds else []
        return words + ["--grey"] * self.grey

    def open(self, workers: Workers) -> Source:
        return next(iter(self.readings(workers).values()))

    def readings(self, workers: Workers) -> dict[str, Source]:
        """A source for each possible axis order or class numbering, the literal one first."""
        path = Path(self.path or ".")
        name, sizing = self.dataset, self.sizing
        if self.layout and (name or self.has_pictures):
            raise InputError("--layout is for files of arrays only")
        if self.labels and not (self.task == Segmentation.name and self.has_pictures):
            raise InputError(
                f"--labels is for --task segmentation, with a folder as --data; {OTHER_LABELS}"
            )
        self.check_folder_options()
        if self.task not in (None, Embedding.name) and (name or not self.path):
            raise InputError(f"these images have classes; give the {self.task} data with --data")
        if name == "imagenet":
            sizing = sizing if self.resize or self.crop else vision.PREPROCESSINGS["Res256Crop224"]
            files = vision.imagenet_files(path, self.n)
            if self.task:
                return self.for_task([(file, NO_LABEL) for file, _ in files], sizing, workers)
            pictures = self.pictures(files, sizing)
            return {"nchw": DatasetSource(pictures, workers, self.pixel_range)}
        if self.has_pictures and self.task == Segmentation.name:
            return {"nchw": self.with_maps(path, workers)}
        if self.has_pictures and self.task:
            if self.task != Embedding.name and workers.rank == 0:
                note(f"a folder gives no {self.task} labels; {OTHER_LABELS}")
            found = vision.all_pictures(segmentation_sets.without_maps(path))
            return self.for_task([(file, NO_LABEL) for file in found], sizing, workers)
        if self.has_pictures:
            return self.folder(path, workers)
        if self.resize or self.crop or self.grey:
            raise InputError("--resize, --crop and --grey are for image folders and ImageNet only")
        if name:
            test_set = vision.cifar(name, path)
            targets = test_set.targets
            if own := vision.by_model_names(test_set.classes, self.classes):
                targets = [own[test_set.classes[target]] for target in targets]
            return {"nchw": self.arrays(test_set.data.transpose(0, 3, 1, 2), targets)}
        images, labels = read_arrays(path if self.path else BUNDLED_IMAGES, not self.task)
        views = {"nchw": images}
        is_short = images.ndim == 4 and (
            images.shape[3] in (1, 3, 4) or may_be_channels_last(images.shape[1:])
        )
        if is_short or (images.ndim == 4 and self.layout):
            views["nhwc"] = images.permute(0, 3, 1, 2)
        if images.ndim == 3:
            views["nhw"] = images[:, None]
        if self.layout not in (None, *views):
            raise InputError(
                f"--layout {self.layout} does not fit a shape of {tuple(images.shape)}"
            )
        return {
            k: self.arrays(view, labels) for k, view in views.items() if self.layout in (None, k)
        }

    def check_folder_options(self) -> None:
        is_folder = self.has_pictures and not self.dataset
        has_maps = is_folder and self.task == Segmentation.name
        if (self.split or self.palette) and not has_maps:
            raise InputError("--split and --palette are for --task segmentation, on a folder")
        if self.label_map and self.task != Segmentation.name:
            raise InputError("--label-map is for --task segmentation")
        if self.logits and (self.task or not is_folder):
            raise InputError("--logits is for a classifier, with class folders as --data")

    def check_count(self, count: int) -> None:
        if self.n is not None and self.n > count:
            raise InputError(f"-n is {self.n}, but the data has only {count} images")

    def arrays(self, images: Any, labels: Any) -> Source:
        if self.task == Embedding.name and labels is not None:
            given = as_tensor("labels", labels)
            labels = None if given.ndim == 1 and not given.is_floating_point() else given  # classes
        if self.n is not None and images.ndim > 0:
            self.check_count(len(images))
            checked = (check_annotations if self.task else check_labels)(labels, len(images))
            images, labels = images[: self.n], checked[: self.n]
        if self.task == Segmentation.name and labels is not None:
            labels = self.renumbered(as_tensor("labels", labels))
        source = TensorSource(images, labels, self.pixel_range, has_classes=not self.task)
        source.class_names = self.classes if self.task == Segmentation.name else None
        return source

    def renumbered(self, maps: Tensor) -> Tensor:
        label_map = self.label_map or ("ade20k" if self.reduces_labels else "none")
        table = label_maps.label_table(label_map)
        if not (table and maps.numel() and maps.ndim):
            return maps
        if not self.label_map and (maps == label_maps.VOID).any():
            raise label_maps.may_be_reduced()
        return torch.stack(
            [label_maps.renumbered(one, table, f"label map {i}") for i, one in enumerate(maps)]
        )

    def for_task(
        self, files: Sequence[tuple[Path, Any]], sizing: vision.Sizing, workers: Workers
    ) -> dict[str, Source]:
        pictures = self.pictures(files, sizing)
        return {"nchw": FolderSource(pictures, workers, self.pixel_range, has_classes=False)}

    def pictures(
        self,
        files: Sequence[tuple[Path, Any]],
        sizing: vision.Sizing,
        read_map: label_maps.MapReader | None = None,
    ) -> vision.Pictures:
        self.check_count(len(files))
        return vision.Pictures(files[: self.n], sizing.transform(self.grey), read_map)

    def with_maps(self, path: Path, workers: Workers) -> Source:
        maps = Path(self.labels) if self.labels else None
        pairs = segmentation_sets.paired_files(path, maps, self.split, not self.label_map)
        numbering = segmentation_sets.numbering_of(pairs, self.label_map, self.reduces_labels)
        table = label_maps.label_table(numbering.label_map)
        palette = self.palette
        if not (palette or label_maps.has_colours(table)):
            palette = label_maps.palette_meaning([pair.map for pair in pairs])
        reader = label_maps.MapReader(self.sizing, palette, table)
        pictures = self.pictures(pairs, self.sizing, reader)
        source = FolderSource(pictures, workers, self.pixel_range, has_classes=False)
        source.numbering = numbering
        source.class_names = self.classes or numbering.names
        return source

    def folder(self, path: Path, workers: Workers) -> dict[str, Source]:
        pictures, skipped = class_folders.pictures_by_class(path)
        readings: dict[str, Source] = {}
        for name, classes in class_folders.numberings(pictures, self.classes, self.logits).items():
            files = [
                (file, label) for key, label in classes.labels.items() for file in pictures[key]
            ]
            source = FolderSource(self.pictures(files, self.sizing), workers, self.pixel_range)
            source.class_folders = classes
            readings[name] = source
        if skipped and workers.rank == 0:
            first = printable(str(skipped[0].relative_to(path)))
            files_text = (
                "1 file that is no picture:"
                if len(skipped) == 1
                else f"{len(skipped)} files that are not pictures, such as"
            )
            note(f"skipped {files_text} {first}")
        return readings

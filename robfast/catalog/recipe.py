"""A model as the command line names it. A results folder keeps this, to build it again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from robfast.catalog import code, hugging_face, published, scaling, timm_hub, zoo
from robfast.catalog.preprocessing import refuse_preprocessing
from robfast.catalog.weights import load_weights
from robfast.core.errors import InputError
from robfast.core.settings import Normalisation, parse_normalisation
from robfast.core.tasks import Segmentation
from robfast.core.verdict import Model
from robfast.data.vision import Sizing
from robfast.model import onnx_model

BUNDLED = "robfast.bundled:model"
TIMM, HF = "timm:", "hf:"


def absolute(path: Path | str, base: Path = Path()) -> str:
    return str((base / Path(path).expanduser()).resolve())


def full_name(
    name: str, dataset: str | None = None, base: Path = Path(), norm: str | None = None
) -> str:
    """A name that means the same from any folder, and with any data."""
    source, _, last = (name := name.strip()).rpartition(":")
    if name.startswith(TIMM):
        return TIMM + name.removeprefix(TIMM).removeprefix("timm/")
    if name.startswith(HF):
        is_folder = (base / Path(own := name.removeprefix(HF)).expanduser()).is_dir()
        return HF + (absolute(own, base) if is_folder else own)
    if onnx_name := onnx_model.NAME.fullmatch(name):
        return absolute(onnx_name["file"], base) + name.removeprefix(onnx_name["file"])
    if name.lower().endswith(code.EXPORT_SUFFIX):
        return absolute(name, base)
    if not source:
        return published.member(name, dataset, norm).full_name
    return f"{absolute(source, base)}:{last}" if source.endswith(".py") else name


@dataclass(frozen=True)
class ModelRecipe:
    name: str = BUNDLED  # a `full_name`
    weights: str | None = None
    model_dir: str = "models"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    weights_key: str | None = None  # which of the file's sets of weights
    task: str | None = None  # unless it is to classify
    # A hub's model may scale arrays inside: as its own pipeline does, or else to `resize`.
    scales_arrays: bool = False
    resize: int | None = None

    def __post_init__(self) -> None:
        for key, values in zip(("mean", "std"), self.normalisation or (), strict=False):
            object.__setattr__(self, key, values)  # from text, or from JSON's lists

    @property
    def normalisation(self) -> Normalisation | None:
        return parse_normalisation(self.mean, self.std)

    @property
    def takes_plain_pixels(self) -> bool:
        return bool(self.member) or self.is_from_hub

    @property
    def is_from_hub(self) -> bool:
        return self.name.startswith((TIMM, HF))

    @property
    def is_exported(self) -> bool:
        return self.name.lower().endswith(code.EXPORT_SUFFIX)

    def trusted(self, trust: bool) -> "ModelRecipe":
        if self.is_exported and not trust:
            raise InputError(
                f"loading {self.name} may run code; if you know its source, pass --trust"
            )
        return self

    @property
    def member(self) -> published.Member | None:
        return published.all_zoos().get(self.name)

    @property
    def title(self) -> str:
        if self.weights:
            return Path(self.weights).stem + (f"-{self.weights_key}" if self.weights_key else "")
        return "bundled" if self.name == BUNDLED else Path(self.name).name

    def sizing(self) -> Sizing:
        """How its pictures are to be scaled and cropped, if that is known."""
        if self.name.startswith(TIMM):
            return timm_hub.sizing(self.name.removeprefix(TIMM))
        if self.name.startswith(HF):
            return hugging_face.sizing(self.name.removeprefix(HF))
        return zoo.sizing(self.member) if self.member else Sizing()

    def input_sizes(self) -> list[tuple[int, int]]:
        """The heights and widths that a hub's model is declared to take."""
        if self.name.startswith(TIMM):
            return timm_hub.input_sizes(self.name.removeprefix(TIMM))
        return hugging_face.input_sizes(self.name.removeprefix(HF))

    def for_arrays(self, resize: int | None = None) -> "ModelRecipe":
        """Other weights than the hub's may have been trained at any size, so they need `resize`."""
        if not self.is_from_hub:
            return self
        scales_arrays = bool(resize) or (not self.weights and self.has_usable_sizing())
        return replace(self, scales_arrays=scales_arrays, resize=resize)

    def has_usable_sizing(self) -> bool:
        try:
            sizing = self.sizing()
        except InputError:
            return False
        cuts_maps = self.task == Segmentation.name and sizing.crop
        return sizing.interpolation in scaling.MODES and not cuts_maps

    def check_array_size(self, shape: Sequence[int]) -> None:
        if not self.is_from_hub or self.scales_arrays:
            return
        size = tuple(shape[-2:])
        own_sizes = self.input_sizes()
        if size not in own_sizes:
            height, width = own_sizes[0]
            raise InputError(
                f"{self.name} takes {height} × {width} pixels, and these images have "
                f"{' × '.join(map(str, size))}; give --resize {min(height, width)} to scale them "
                f"inside the model, or --resize {min(size)} if it was trained at their size"
            )

    def scale(self) -> scaling.Scale | None:
        if not self.scales_arrays:
            return None
        if not self.resize:
            return scaling.Scale(self.sizing(), self.input_sizes())
        mode = self.sizing().interpolation if self.has_usable_sizing() else "bilinear"
        return scaling.Scale(Sizing(self.resize, None, mode), [])

    def is_grey(self) -> bool:
        if self.name.startswith(TIMM):
            return timm_hub.is_grey(self.name.removeprefix(TIMM))
        return self.name.startswith(HF) and hugging_face.is_grey(self.name.removeprefix(HF))

    def class_names(self) -> tuple[str, ...] | None:
        """In the order of its logits, if it states them."""
        if self.name.startswith(TIMM):
            return timm_hub.class_names(self.name.removeprefix(TIMM))
        if self.name.startswith(HF):
            return hugging_face.class_names(self.name.removeprefix(HF))
        return None

    def reduces_labels(self) -> bool:
        return self.name.startswith(HF) and hugging_face.reduces_labels(self.name.removeprefix(HF))

    @property
    def is_onnx(self) -> bool:
        return onnx_model.NAME.fullmatch(self.name) is not None

    def load(self) -> Model:
        weights = Path(self.weights) if self.weights else None
        if self.weights_key and (self.member or not weights):
            raise InputError("--weights-key needs --weights, and a model that is not the zoo's")
        if self.member:
            return zoo.load(self.member, Path(self.model_dir), weights)
        if self.name.startswith(TIMM):
            name = self.name.removeprefix(TIMM)
            return scaling.scaled(
                timm_hub.load(name, weights, self.weights_key, self.task), self.scale()
            )
        if self.name.startswith(HF):
            name = self.name.removeprefix(HF)
            return scaling.scaled(
                hugging_face.load(name, weights, self.weights_key, self.task), self.scale()
            )
        if self.is_onnx:
            if weights:
                raise InputError("an ONNX file has its own weights; leave out --weights")
            return onnx_model.load(self.name, has_classes=self.task is None)
        model = code.load_exported(Path(self.name)) if self.is_exported else code.build(self.name)
        if weights:
            preprocessing = load_weights(model, weights, self.weights_key)
            if not self.normalisation:
                refuse_preprocessing(weights, preprocessing)
        return model

    def arguments(self, norm: str = "Linf") -> list[str]:
        name = self.member.exact_name if self.member and self.member.norm != norm else self.name
        words = [name, *(["--weights", self.weights] if self.weights else [])]
        words += ["--weights-key", self.weights_key] if self.weights_key else []
        words += ["--resize", str(self.resize)] if self.resize else []
        words += ["--trust"] * self.is_exported
        for key, values in zip(("mean", "std"), self.normalisation or (), strict=False):
            words.append(f"--{key}={','.join(map(str, values))}")
        return words + (["--model-dir", self.model_dir] if self.member else [])


def surrogate_arguments(recipes: Sequence[ModelRecipe]) -> list[str]:
    """That name them on a command line."""
    words = []
    for recipe in recipes:
        words += ["--surrogate", recipe.name]
        if recipe.weights:
            words += ["--surrogate-weights", recipe.weights]
    return words

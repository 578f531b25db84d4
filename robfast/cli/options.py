"""The arguments that several commands share."""

import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Context, Option

from robfast.attacks import BY_NAME, cascade
from robfast.attacks.access import check_surrogates, parse_access
from robfast.catalog import code
from robfast.catalog.entry import Entry, new_entry
from robfast.catalog.guards import CLEAN_TOLERANCE
from robfast.catalog.recipe import BUNDLED, ModelRecipe, absolute, full_name
from robfast.core.budget import parse_budget
from robfast.core.classification import parse_objective
from robfast.core.config import HELP, HELP_NORMS, Config
from robfast.core.errors import InputError
from robfast.core.norms import parse_bounds, parse_norm
from robfast.core.objective import Objective
from robfast.core.settings import check_seed, choose, parse_device, parse_normalisation
from robfast.core.tasks import Segmentation, Task, name_of, parse_task
from robfast.data.class_folders import LOGITS
from robfast.data.label_maps import PALETTES, name_or_file
from robfast.data.layouts import parse_layout
from robfast.data.recipe import DATASETS, LAYOUTS, DataRecipe
from robfast.data.text_files import read_class_names
from robfast.data.vision import INTERPOLATIONS, PREPROCESSINGS, Sizing
from robfast.reports.model_lists import Defaults, entries_of, on_board
from robfast.reports.names import distinct
from robfast.store.folder import Folder
from robfast.tuning.options import parse_tuning

# Each puts an option in a section of the help.
model_option = partial(Option, rich_help_panel="Model")
data_option = partial(Option, rich_help_panel="Data")
threat_option = partial(Option, rich_help_panel="Threat")
attack_option = partial(Option, rich_help_panel="Attack")
goal_option = partial(Option, rich_help_panel="Goal")
speed_option = partial(Option, rich_help_panel="Speed")


def without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def given_norm(context: Context, norm: str) -> str | None:
    """None unless it was typed, so that a zoo's model keeps its own."""
    source = context.get_parameter_source("norm")
    return None if source is None or source.name == "DEFAULT" else parse_norm(norm)


ModelName = Annotated[
    str | None,
    Argument(
        help="A function that returns the model, as file.py:function or "
        "package.module:function; or hf:NAME, timm:NAME, a .pt2 or .onnx file, or a name "
        "from `robfast models`. Default: a small bundled Fashion-MNIST model."
    ),
]
ModelNames = Annotated[
    list[str],
    Argument(
        help="Models named as for `robfast evaluate`, patterns such as 'Wang*' for those in "
        "`robfast models`, checkpoint files, folders of checkpoints, or TOML files that "
        "list models."
    ),
]
ModelDir = Annotated[Path, model_option(help="The folder that holds RobustBench's checkpoints.")]
WeightsKey = Annotated[
    str | None,
    model_option(
        help="The key of the weights to load, such as ema, if a checkpoint has several sets."
    ),
]
Radius = Annotated[
    str | None,
    threat_option(
        help="The radius, such as 8/255 or 0.5. Default: the model's own, or else 8/255 in Linf."
    ),
]
Norm = Annotated[
    str | None,
    threat_option(
        callback=given_norm,
        show_default=False,
        help=f"{HELP_NORMS} Default: a RobustBench model's own, or else Linf.",
    ),
]
Out = Annotated[Path | None, Option(metavar="DIR", help=HELP["out"])]
Backend = Annotated[str | None, speed_option(metavar="NAME", help=HELP["backend"])]
BatchSize = Annotated[int | None, speed_option(min=1, metavar="N", help=HELP["batch_size"])]
Device = Annotated[
    str | None,
    speed_option(
        help="cpu, cuda, or one GPU such as cuda:1. Default: cuda if there is one, or else cpu."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Verbose = Annotated[
    bool,
    Option("--verbose", help="Also print the tuning, batch size and step kernel that were used."),
]
Plot = Annotated[
    Path | None, Option(metavar="FILE", help="Write a plot to this .png, .svg or .pdf file.")
]

Dataset = Annotated[
    str | None, data_option(metavar="NAME", help=f"A standard test set: {', '.join(DATASETS)}.")
]
Logits = Annotated[
    str | None,
    data_option(
        metavar="WHICH",
        help="For class folders. present: restrict the model to the classes that have folders. "
        "all: do not. sorted: the folders, in sorted order, are its first classes.",
    ),
]
ClassNames = Annotated[
    Path | None,
    data_option(metavar="FILE", help="The model's classes in order, one name on each line."),
]
Count = Annotated[int | None, data_option("-n", min=1, help="Use only the first N images.")]
Trust = Annotated[
    bool,
    model_option(
        "--trust",
        help="Allow loading a .pt2 file, or the model that a results folder names. Either can "
        "run code.",
    ),
]


@dataclass(frozen=True)
class TaskOptions:
    task: Annotated[str | None, goal_option(help=HELP["task"])] = None
    threshold: Annotated[
        float | None,
        goal_option(
            metavar="NUMBER",
            help="When a sample of a --task counts as robust. For segmentation, the least share of "
            "correct pixels, from 0 to 1; for regression, the largest absolute error; for "
            "embedding, the least cosine similarity. For multilabel, the output above which a "
            "label is predicted: by default 0, for logits; give 0.5 for probabilities.",
        ),
    ] = None
    ignore: Annotated[
        int | None,
        goal_option(
            metavar="LABEL",
            help="For segmentation, the label of pixels that do not count. Default: 255.",
        ),
    ] = None

    def parsed(self) -> Task | None:
        task = parse_task(self.task)
        if self.ignore is not None and not isinstance(task, Segmentation):
            raise InputError("--ignore is for --task segmentation")
        if not isinstance(task, Task):
            if self.threshold is not None:
                raise InputError("--threshold is for a task other than classification; give --task")
            return None
        if self.threshold is not None and not hasattr(task, task.limit_field):
            raise InputError(f"the {task.name} task has no threshold; leave out --threshold")
        fields: dict[str, Any] = {task.limit_field: self.threshold, "ignore": self.ignore}
        return replace(task, **{name: value for name, value in fields.items() if value is not None})

    def arguments(self) -> list[str]:
        return [f"--{name}={value}" for name, value in asdict(self).items() if value is not None]


@dataclass(frozen=True)
class WeightOptions:
    weights: Annotated[
        Path | None,
        model_option(
            metavar="FILE", help="A state dict to load into the model, as .safetensors or .pt."
        ),
    ] = None
    weights_key: WeightsKey = None
    model_dir: ModelDir = Path("models")
    trust: Trust = False

    def recipe(
        self, name: str | None, dataset: str | None = None, norm: str | None = None
    ) -> ModelRecipe:
        file = absolute(self.weights) if self.weights else None
        name = full_name(name or BUNDLED, dataset, norm=norm)
        folder = absolute(self.model_dir)
        return ModelRecipe(name, file, folder, weights_key=self.weights_key).trusted(self.trust)


@dataclass(frozen=True)
class BoardOptions:
    """For a command that takes many models."""

    architecture: Annotated[
        str | None,
        model_option(
            metavar="MODEL",
            help="The model to load checkpoint files into, such as file.py:function.",
        ),
    ] = None
    weights_key: WeightsKey = None
    model_dir: ModelDir = Path("models")
    trust: Trust = False


@dataclass(frozen=True)
class SampleOptions:
    """What it takes to find a results folder's images again."""

    data: Annotated[
        Path | None,
        data_option(
            metavar="PATH",
            help="Your test set: an .npz or .pt file with `images` and `labels`, or a folder of "
            "pictures.",
        ),
    ] = None
    labels: Annotated[
        Path | None,
        data_option(
            metavar="DIR",
            help="For segmentation, the folder of label maps, if it is not inside --data.",
        ),
    ] = None
    dataset: Dataset = None
    data_dir: Annotated[Path, data_option(help="The folder that holds --dataset.")] = Path("data")
    resize: Annotated[
        int | None,
        data_option(
            min=1,
            metavar="PIXELS",
            help="Scale each picture so that its shorter side has this length.",
        ),
    ] = None
    crop: Annotated[
        int | None,
        data_option(
            min=1, metavar="PIXELS", help="After --resize, keep the central square with this side."
        ),
    ] = None
    interpolation: Annotated[
        str | None,
        data_option(
            metavar="KIND", help=f"For --resize: {', '.join(INTERPOLATIONS)}. Default: bilinear."
        ),
    ] = None
    grey: Annotated[
        bool, data_option("--grey", help="Read pictures as greyscale, with one channel.")
    ] = False
    logits: Logits = None
    class_names: ClassNames = None
    split: Annotated[
        str | None,
        data_option(
            metavar="NAME",
            help="For segmentation, a split of --data, or all. Default: val for Pascal VOC, "
            "Cityscapes and ADE20K.",
        ),
    ] = None
    label_map: Annotated[
        str | None,
        data_option(
            metavar="MAP",
            help="For segmentation, the class of each stored value: cityscapes, ade20k, none, or a "
            "CSV file of `value,class`. Default: the data set's or the model's own.",
        ),
    ] = None
    palette: Annotated[
        str | None,
        data_option(
            metavar="PART", help="Whether the labels in a palette map are its indices or greys."
        ),
    ] = None

    def sizing(self) -> Sizing:
        if self.interpolation is None:
            return Sizing(self.resize, self.crop)
        kind = choose("interpolation", self.interpolation, INTERPOLATIONS)
        if self.resize:
            return Sizing(self.resize, self.crop, kind)
        if self.crop or (self.dataset or "").lower() != "imagenet":
            raise InputError("--interpolation needs --resize")
        return PREPROCESSINGS["Res256Crop224"]._replace(interpolation=kind)

    def recipe(self) -> DataRecipe:
        if self.data and self.dataset:
            raise InputError(
                "give --data or --dataset, not both; a data set's folder is --data-dir"
            )
        name = choose("dataset", self.dataset, DATASETS) if self.dataset else None
        location = self.data_dir if name else self.data
        path = absolute(location) if location else None
        maps = absolute(self.labels) if self.labels else None
        names_file = absolute(self.class_names) if self.class_names else None
        return DataRecipe(
            name,
            path,
            grey=self.grey,
            labels=maps,
            split=self.split,
            label_map=self.label_map and name_or_file(self.label_map),
            palette=self.palette and choose("palette", self.palette, PALETTES),
            logits=self.logits and choose("choice of logits", self.logits, LOGITS),
            class_names=names_file,
            classes=read_class_names(Path(names_file)) if names_file else None,
            **self.sizing()._asdict(),
        )


ModelLayout = Annotated[
    str | None,
    data_option(
        metavar="AXES",
        help="The order of the axes that the model takes: nchw, or nhwc for channels last. "
        "An ONNX file declares its own.",
    ),
]


@dataclass(frozen=True)
class DataOptions(SampleOptions):
    layout: Annotated[
        str | None,
        data_option(
            metavar="AXES",
            help="The order of the axes in a --data file: nchw, nhwc or nhw. Needed only if the "
            "model accepts more than one.",
        ),
    ] = None
    model_layout: ModelLayout = None
    mean: Annotated[
        str | None,
        data_option(help=HELP["mean"]),
    ] = None
    std: Annotated[str | None, data_option(help=HELP["std"])] = None
    bounds: Annotated[str | None, data_option(metavar="LOW,HIGH", help=HELP["bounds"])] = None

    def recipe(self) -> DataRecipe:
        layout = self.layout and choose("layout", self.layout, LAYOUTS)
        bounds = None if self.bounds is None else parse_bounds(self.bounds)
        model_layout = parse_layout("model layout", self.model_layout)
        return replace(super().recipe(), layout=layout, model_layout=model_layout, bounds=bounds)

    def normalised(self, model: ModelRecipe) -> ModelRecipe:
        mean, std = parse_normalisation(self.mean, self.std) or (None, None)
        return replace(model, mean=mean, std=std)

    def entry(
        self,
        model: str | None,
        weights: WeightOptions,
        n: int | None,
        norm: str | None = None,
        task: Task | None = None,
    ) -> Entry:
        """At the model's own threat. `norm` only chooses between the zoos."""
        data = replace(self.recipe(), n=n)
        named = self.normalised(weights.recipe(model, data.dataset, norm))
        return new_entry(replace(named, task=name_of(task)), data, absolute(self.data_dir))

    def entries(
        self,
        words: list[str],
        weights: BoardOptions,
        eps: str | None,
        norm: str | None,
        n: int | None,
        task: Task | None = None,
    ) -> list[Entry]:
        """Of names, patterns, checkpoints and lists, as a leaderboard takes them."""
        shared = ModelRecipe(model_dir=absolute(weights.model_dir), weights_key=weights.weights_key)
        shared = replace(shared, task=name_of(task))
        defaults = Defaults(
            self.normalised(shared),
            self.recipe(),
            absolute(self.data_dir),
            weights.architecture,
            norm,
            eps,
        )
        entries = [entry for word in words for entry in entries_of(word, defaults)]
        for entry in entries:
            entry.model.trusted(weights.trust)
        return distinct(on_board(entry, eps, norm).with_samples(n) for entry in entries)


@dataclass(frozen=True)
class MarginOption:
    margin: Annotated[
        str | None,
        goal_option(metavar="FUNCTION", help=f"{HELP['margin']} Give it as file.py:function."),
    ] = None

    def of(self, folder: Folder) -> Objective:
        """A folder cannot hold a function."""
        if not self.margin:
            return folder.objective
        goal = parse_objective(folder.count, margin=code.find(self.margin))
        if goal.stored() != folder.spec.goal:
            raise InputError(f"{folder.path} was not made with the {goal}; leave out --margin")
        return goal


@dataclass(frozen=True)
class GoalOptions(MarginOption):
    target: Annotated[int | None, goal_option(min=0, metavar="CLASS", help=HELP["target"])] = None
    top: Annotated[int | None, goal_option(min=1, metavar="K", help=HELP["top"])] = None
    reject: Annotated[int | None, goal_option(min=0, metavar="CLASS", help=HELP["reject"])] = None

    def settings(self, task: Task | None = None) -> dict[str, Any]:
        margin = code.find(self.margin) if self.margin else None
        settings: dict[str, Any] = asdict(self) | {"margin": margin, "task": task}
        parse_objective(0, **settings)
        return settings

    def arguments(self) -> list[str]:
        return [f"--{name}={value}" for name, value in asdict(self).items() if value is not None]


@dataclass(frozen=True)
class SurrogateOptions:
    surrogate: Annotated[
        list[str] | None,
        attack_option(
            metavar="MODEL",
            help="Take the gradients from this other model, which is named as MODEL is. With "
            "--access none, repeat it for several.",
        ),
    ] = None
    surrogate_weights: Annotated[
        list[Path] | None,
        attack_option(
            metavar="FILE",
            help="A state dict to load into the surrogate. Give one for each, or several for one.",
        ),
    ] = None

    def names_and_weights(self) -> list[tuple[str, Path | None]]:
        names = self.surrogate or []
        files = self.surrogate_weights
        if not files:
            return [(name, None) for name in names]
        if not names:
            raise InputError("--surrogate-weights needs --surrogate, for the architecture")
        if len(names) == 1:
            return [(names[0], file) for file in files]
        if len(names) != len(files):
            raise InputError(
                f"there are {len(names)} of --surrogate and {len(files)} of --surrogate-weights",
                "give weights for each surrogate, in the same order, or for none",
            )
        return list(zip(names, files, strict=True))

    def check(self, access: str | None) -> None:
        """Before any model is loaded."""
        check_surrogates(parse_access(access or "gradients"), len(self.names_and_weights()))

    def check_for_board(self, access: str | None) -> None:
        self.check(access)
        if self.surrogate and parse_access(access or "gradients") != "none":
            raise InputError(
                "a --surrogate for many models is a transfer attack; give --access none"
            )

    def recipes(self, entry: Entry, trust: bool) -> list[ModelRecipe]:
        model = entry.model
        recipes = []
        for name, file in self.names_and_weights():
            weights = WeightOptions(file, None, Path(model.model_dir), trust)
            recipe = weights.recipe(name, entry.data.dataset, entry.norm)
            recipe = replace(recipe, task=model.task, mean=model.mean, std=model.std)
            recipes.append(recipe if entry.data.has_pictures else recipe.for_arrays(model.resize))
        return recipes


@dataclass(frozen=True)
class EffortOptions:
    effort: Annotated[str | None, attack_option(help=HELP["effort"])] = None
    seed: Annotated[int, attack_option(metavar="N", help=HELP["seed"])] = Config.seed
    no_images: Annotated[
        bool, Option("--no-images", help="Do not store the adversarial images in --out.")
    ] = False
    clean_tolerance: Annotated[
        float,
        model_option(
            min=0,
            metavar="POINTS",
            help="Refuse a model whose clean accuracy differs from its published figure by more "
            "than so many percentage points.",
        ),
    ] = CLEAN_TOLERANCE
    tune: Annotated[str, speed_option(metavar="MODE", help=HELP["tune"])] = Config.tune
    batch_size: BatchSize = None

    def settings(self) -> dict[str, Any]:
        """For an `Evaluator`, checked before any model is loaded."""
        parse_tuning(self.tune)
        checked = {"effort": self.effort, "seed": check_seed(self.seed)}
        return checked | {"tune": self.tune, "batch_size": self.batch_size}

    def arguments(self) -> list[str]:
        """Those that are part of a job's identity."""
        words = ["--seed", str(self.seed)]
        if self.effort:
            words += ["--effort", self.effort]
        if self.no_images:
            words.append("--no-images")
        return words


@dataclass(frozen=True)
class SearchOptions(EffortOptions):
    attack: Annotated[
        list[str] | None,
        attack_option(
            metavar="NAME",
            help=f"One of {', '.join(BY_NAME)}. Of several, with commas between, each attacks the "
            "images that are still robust. Default: race, robfast's own attack.",
        ),
    ] = None
    access: Annotated[
        str | None,
        threat_option(
            help=f"{HELP['access']} Default: gradients, but an ONNX model has only scores "
            "or labels."
        ),
    ] = None
    queries: Annotated[int | None, threat_option(metavar="N", help=HELP["queries"])] = None
    passes: Annotated[int | None, attack_option(metavar="N", help=HELP["passes"])] = None
    draws: Annotated[int | None, attack_option(metavar="N", help=HELP["draws"])] = None

    @property
    def names(self) -> list[str]:
        return ",".join(self.attack or ["race"]).split(",")

    def settings_for(self, entries: list[Entry]) -> dict[str, Any]:
        for norm in {entry.norm for entry in entries}:
            cascade(self.names, self.effort, norm)
        return self.settings() | {"attack": self.names} | self.query_settings() | self.budget()

    def budget(self) -> dict[str, Any]:
        parse_budget(self.passes, self.draws)
        return without_none({"passes": self.passes, "draws": self.draws})

    def query_settings(self) -> dict[str, Any]:
        """Only those given, since an ONNX model implies its own access."""
        access = self.access and parse_access(self.access)
        return without_none({"access": access, "queries": self.queries})

    def arguments(self) -> list[str]:
        given = self.query_settings() | self.budget()
        limits = (f"--{name}={value}" for name, value in given.items())
        return ["--attack", ",".join(self.names), *limits, *super().arguments()]


def is_distributed(out: Path | None) -> bool:
    is_launched = torch.distributed.is_torchelastic_launched()
    if is_launched and not out:
        raise InputError("the workers of a torchrun share a results folder; name one with --out")
    return is_launched


def use_device(name: str | None) -> torch.device:
    """Under torchrun, each worker on a node has the GPU of its own number."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    device = parse_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda":  # for models that call .cuda() themselves
        torch.cuda.set_device(device)
    return device


def check_plot(plot: Path | None) -> None:
    if plot and not (plot.suffix.lower() in (".png", ".svg", ".pdf") and plot.parent.is_dir()):
        raise InputError(f"--plot needs a .png, .svg or .pdf in a folder that exists, not {plot}")

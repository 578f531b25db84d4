"""Every option, declared once. The entry points' signatures and help follow from it."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from os import PathLike
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from robfast.core.classification import MarginFunction
from robfast.core.norms import Norm
from robfast.core.objective import Objective
from robfast.core.settings import Numbers
from robfast.core.tasks import TASKS
from robfast.core.verdict import Model

P = ParamSpec("P")
T = TypeVar("T")
FolderName: TypeAlias = str | PathLike[str]
USUAL_EPS = 8 / 255  # in L∞; the other norms have no default
HELP_NORMS = (
    "Linf, L2 or L1; L0, where at most eps pixels change; or patch, where one square with a side "
    "of eps pixels changes."
)

# Which entry points take an option: `curve` and `perturb` beside `evaluate`. An `Evaluator` takes
# those of a CALL when it is called, and the rest when it is made.
CURVE, PERTURB, CALL = "curve", "perturb", "call"


def option(default: T, help: str, *takers: str) -> T:
    return field(default=default, metadata={"help": help, "takers": takers})


@dataclass(frozen=True)
class Config:
    """The options as the caller gave them."""

    eps: float | str | Tensor = option(
        USUAL_EPS,
        'The radius, in the pixels\' units: a number, or text such as "8/255". Only L∞ has a '
        "default. In L∞ it may be a tensor that broadcasts to a sample.",
    )
    attack: Any = option(
        "race",
        "An attack's name, a configured attack, or a list of them. In a list, each "
        "attacks the samples that are still robust.",
    )
    seed: int = option(0, "The seed of the attack's random choices.", CURVE)
    effort: str | None = option(
        None,
        "How hard the default attack searches: fast, standard or thorough. Default: standard.",
        CURVE,
    )
    mean: Numbers = option(
        None,
        "Normalise the model's input as (pixels − mean) / std. Give one value, or one for "
        "each channel, such as 0.5,0.4,0.3.",
        CURVE,
        PERTURB,
    )
    std: Numbers = option(
        None, "The std of that normalisation: one value, or one for each channel.", CURVE, PERTURB
    )
    bounds: Numbers = option(
        None,
        "The lowest and highest pixel value, such as 0,255. The radius is in the same "
        "units. Default: 0,1.",
        CURVE,
        PERTURB,
    )
    layout: str | None = option(
        None,
        "The order of the images' axes, as the model takes them: nchw, or nhwc for channels last. "
        "Only L0 and a patch need it, and only if the last axis is the shortest.",
        CURVE,
        PERTURB,
    )
    norm: Norm = option("Linf", f"{HELP_NORMS} It may also be a subclass of `Threat`.", PERTURB)
    tune: str = option(
        "auto",
        "How to speed up the copy of the model that the attack searches on: auto, float32 "
        "(auto without bf16 and fp16), off, or the tuning that an earlier result "
        "reports.",
        CURVE,
        PERTURB,
    )
    batch_size: int | None = option(
        None,
        "How many images the model gets at once. Default: what suits the model and device.",
        CURVE,
    )
    device: torch.device | str | None = option(
        None,
        "Where to run. The model is copied if it is elsewhere. Default: the model's device.",
        CURVE,
    )
    backend: str | None = option(
        None,
        "The kernel for the attack's steps: triton, cpp or eager. Default: the fastest on "
        "the device.",
        CURVE,
    )
    progress: bool = option(False, "Show a progress bar on standard error.", CURVE)
    distributed: bool = option(
        False, "Share the job among the processes of a torchrun. It needs `out`.", CURVE
    )
    trace: bool | Literal["full"] = option(
        False, 'Record every pass in `result.trace`. With "full", a search goes on after a success.'
    )
    out: FolderName | None = option(
        None,
        "A folder in which to store the results as samples finish. Run the same job again "
        "to resume.",
        CURVE,
        CALL,
    )
    keep_images: bool = option(
        True, "Whether to store the adversarial examples in `out`.", CURVE, CALL
    )
    survivors_of: FolderName | None = option(
        None,
        "An earlier results folder. Its adversarial examples are kept, and only the "
        "samples that are still robust are attacked.",
        CALL,
    )
    surrogate: Model | Sequence[Model] | None = option(
        None,
        "Take the gradients from this other model, which has the same classes. With the access "
        "none it may be a list, and the attack sees nothing else.",
        CURVE,
        CALL,
    )
    target: Tensor | ArrayLike | None = option(
        None,
        "Attack towards this class. Only a prediction of it counts as a success.",
        CURVE,
        PERTURB,
    )
    top: int | None = option(
        None, "Count a success only if the true label leaves the top k predictions.", CURVE, PERTURB
    )
    reject: int | None = option(
        None,
        'A class that means "rejected", such as a detector\'s. A prediction of it is not a '
        "success.",
        CURVE,
        PERTURB,
    )
    margin: MarginFunction | None = option(
        None,
        "Your own test of success: a function of logits and labels that is below 0 where "
        "the attack has succeeded.",
        CURVE,
        PERTURB,
    )
    levels: int | None = option(
        None,
        "Allow only so many evenly spaced pixel values: 256 for 8-bit images. Only for Linf.",
        PERTURB,
    )
    access: str = option(
        "gradients",
        "What the attacker gets from the model: gradients (white-box), scores (its "
        "outputs only), labels (its predicted class only; Linf) or none (examples are "
        "transferred from surrogates). Only gradients takes attack and effort.",
    )
    queries: int | None = option(
        None,
        "With access to scores or labels, the most queries of the model for one sample, "
        "at least 10. Default: 5,000.",
    )
    passes: int | None = option(
        None,
        "For a random model, the most passes, forward and backward, that any sample may take; at "
        "least 24. Default: what the effort needs.",
    )
    draws: int | None = option(
        None,
        "For a random model, how many fresh draws measure each clean image, and each worst point; "
        "at least 4. Default: 4 to 24, as the doubt requires or any passes allow.",
    )
    task: str | Objective | None = option(
        None,
        f"What the model does: classification, or one of {', '.join(TASKS)}. "
        "Default: classification.",
        CURVE,
        PERTURB,
    )


HELP: dict[str, str] = {option.name: option.metadata["help"] for option in fields(Config)}


def options_of(taker: str) -> list[str]:
    return [option.name for option in fields(Config) if taker in option.metadata["takers"]]


def with_options(names: Sequence[str]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function that ends in `**options`: it takes these alone, and its signature and its
    docstring's closing list of arguments name them."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        *own, _ = inspect.signature(function).parameters.values()
        own = [parameter.replace(annotation=parameter.empty) for parameter in own]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Config, name))
            for name in names
            if name not in {parameter.name for parameter in own}
        ]
        signature = inspect.Signature([*own, *added])

        @wraps(function)
        def checked(*arguments: P.args, **options: P.kwargs) -> T:
            if unknown := options.keys() - signature.parameters.keys():
                name = function.__qualname__
                raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
            return function(*arguments, **options)

        if "Args:" in (text := inspect.getdoc(function) or ""):
            lines = (f"{name}: {HELP[name]}" for name in names)
            indents = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
            wrapped = (textwrap.TextWrapper(96, **indents).fill(line) for line in lines)  # type: ignore[arg-type]
            checked.__doc__ = "\n".join([text, *wrapped])
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate

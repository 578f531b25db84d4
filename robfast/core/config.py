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
from robfast.core.verdict import Model

P = ParamSpec("P")
T = TypeVar("T")
FolderName: TypeAlias = str | PathLike[str]
USUAL_EPS = 8 / 255  # in L∞; the other norms have no default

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
        "A name, a configured attack, or a list in which each attack gets the survivors of the "
        "one before.",
    )
    seed: int = option(0, "Decides all the attack's random choices.", CURVE)
    effort: str | None = option(None, "fast, standard (the default) or thorough.", CURVE)
    mean: Numbers = option(
        None,
        "For a model that expects (pixels − mean) / std: one value, or one per channel, such as "
        "0.5,0.4,0.3.",
        CURVE,
        PERTURB,
    )
    std: Numbers = option(None, "The standard deviation that goes with the mean.", CURVE, PERTURB)
    bounds: Numbers = option(
        None, "The pixels' range, if it is not 0,1. ε is in its units.", CURVE, PERTURB
    )
    norm: Norm = option("Linf", "Linf, L2, L1, L0 or patch; or a subclass of `Threat`.", PERTURB)
    tune: str = option(
        "auto",
        "How to speed up the search's copy of the model: auto, float32 (auto without bf16 and "
        "fp16), off, or an earlier result's tuning.",
        CURVE,
        PERTURB,
    )
    batch_size: int | None = option(None, "Default: what suits the model and device.", CURVE)
    device: torch.device | str | None = option(
        None, "By default the model's. For another, the model is copied.", CURVE
    )
    backend: str | None = option(
        None, "The step kernel: triton, cpp or eager. Default: the device's fastest.", CURVE
    )
    progress: bool = option(False, "Show a progress bar on standard error.", CURVE)
    distributed: bool = option(
        False, "Share the job among the processes of a torchrun. It needs `out`.", CURVE
    )
    trace: bool | Literal["full"] = option(
        False, 'Record every pass in `result.trace`. With "full", a search goes on after a success.'
    )
    out: FolderName | None = option(
        None, "A folder that takes samples as they finish. The same job resumes there.", CURVE, CALL
    )
    keep_images: bool = option(True, "Whether that folder keeps the examples.", CURVE, CALL)
    survivors_of: FolderName | None = option(
        None, "An earlier folder. Its successes stand, and only its survivors are attacked.", CALL
    )
    surrogate: Model | None = option(
        None, "Another model of the same classes, which gives the gradients.", CURVE, CALL
    )
    target: Tensor | ArrayLike | None = option(
        None, "The class to reach. No other is a success.", CURVE, PERTURB
    )
    top: int | None = option(None, "The label must leave the top k.", CURVE, PERTURB)
    reject: int | None = option(
        None, "A class, such as a detector's, that is no success.", CURVE, PERTURB
    )
    margin: MarginFunction | None = option(
        None, "A function of logits and labels. Below 0 is a success.", CURVE, PERTURB
    )
    levels: int | None = option(None, "256 allows only 8-bit examples. For L∞.", PERTURB)
    access: str = option(
        "gradients", "What the attacker sees of the model: gradients, scores, or labels alone."
    )
    queries: int | None = option(
        None, "Without gradients, the most calls of the model for one sample. Default: 5,000."
    )
    task: str | Objective | None = option(
        None,
        "segmentation, multilabel, regression or embedding, for a model that is no classifier.",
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

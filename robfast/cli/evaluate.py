"""`robfast evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

import robfast
from robfast import bundled, inputs
from robfast.attacks import BY_NAME, cascade
from robfast.cli import options
from robfast.errors import InputError
from robfast.files import read_npz
from robfast.models import load_model


def evaluate(
    model: options.ModelName = None,
    data: Annotated[Path | None, Option(help="An .npz file of `images` and `labels`.")] = None,
    weights: options.Weights = None,
    eps: Annotated[
        str | None, Option(help="The radius. Default: 8/255, or 0.1 for the bundled model.")
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option(
            help=f"{', '.join(BY_NAME)}. Several, with commas, run as a cascade. Default: race."
        ),
    ] = None,
    effort: Annotated[
        str | None, Option(help="Of the race: fast, standard (the default) or thorough.")
    ] = None,
    n: Annotated[int | None, Option("-n", min=1, help="Use only the first n images.")] = None,
    seed: int = 0,
    norm: Annotated[str, Option(help="Only Linf is supported.")] = "Linf",
    tune: Annotated[
        str, Option(help="auto, off, or the tuning that an earlier run printed.")
    ] = "auto",
    batch_size: Annotated[int | None, Option(min=1)] = None,
    device: options.Device = None,
    backend: Annotated[str | None, Option(help="triton, cpp or eager.")] = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's clean and robust accuracy."""
    if model is not None and data is None:
        raise InputError("give the model's test images with --data FILE.npz")
    radius = inputs.parse_eps(eps if eps is not None else 8 / 255 if model else bundled.EPS)
    names = ",".join(attack or ["race"]).split(",")
    attacks = cascade(names, effort)
    images, labels = bundled.data() if data is None else read_npz(data)
    if n is not None and images.ndim > 0:
        images, labels = images[:n], inputs.check_labels(labels, len(images))[:n]
    with redirect_stdout(sys.stderr):  # the user's model may print
        result = robfast.evaluate(
            load_model(model or options.BUNDLED, weights),
            images,
            labels,
            radius,
            attacks,
            seed,
            norm=norm,
            tune=tune,
            batch_size=batch_size,
            device=options.device_or_default(device),
            backend=backend,
            progress=True,
        )
    if as_json:
        print(json.dumps(result.summary(), indent=2))
    else:
        Console().print(summary_table(result, model or "bundled Fashion-MNIST ResNet", names))


def summary_table(result: robfast.Result, model: str, attacks: list[str]) -> Table:
    figures = result.summary()
    n, in_255ths = figures["n"], result.eps * 255
    is_fraction = result.eps > 0 and abs(in_255ths - round(in_255ths)) < 1e-9
    radius = f"{in_255ths:.0f}/255" if is_fraction else f"{result.eps:g}"
    rows = {
        "model": model,
        "attack": f"{' → '.join(attacks)} at L∞ ε = {radius}",
        "clean accuracy": f"{result.clean_accuracy:.2%}  ({int(result.clean.sum())} of {n})",
        "robust accuracy": f"{result.robust_accuracy:.2%}  ({int(result.robust.sum())} of {n})",
        "passes per image": (
            f"{figures['forwards_per_image']:.1f} forward + "
            f"{figures['backwards_per_image']:.1f} backward"
        ),
        "time": f"{result.seconds:.1f} s on {figures['device']} ({figures['backend']} step)",
        "tuning": f"{result.tuning}, batches of {figures['batch_size']}",
    }
    if result.audit.audited:
        audited, fell, bound = result.audit
        rows["audit"] = (
            f"{fell} of {audited} survivors fell; misses ≤ {bound:.0%} at 95% confidence"
        )
    if figures["thin"]:
        rows["thin successes"] = f"{figures['thin']}, broken by no more than rounding noise"
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        table.add_row(name, Text(value), style="bold" if name == "robust accuracy" else None)
    return table

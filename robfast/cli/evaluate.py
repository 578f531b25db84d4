"""`robfast evaluate`."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch.distributed as dist
from typer import Option

import robfast
from robfast import bundled, inputs
from robfast.attacks import BY_NAME, cascade
from robfast.cli import options, summaries
from robfast.errors import InputError
from robfast.models import absolute_name, load_model
from robfast.workers import Workers


def parse_radii(text: str) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    if len(parts) == 2 and parts[0] == "0" and parts[1].isdecimal():
        raise InputError(f"a comma separates radii; for one, write 0.{parts[1]}")
    return sorted(set(map(inputs.parse_eps, parts)))


def evaluate(
    model: options.ModelName = None,
    weights: options.Weights = None,
    eps: Annotated[
        str | None,
        Option(
            help="The radius, or several with commas. Default: 8/255, or 0.1 for the bundled model."
        ),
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
    seed: int = 0,
    out: Annotated[
        Path | None, Option(help="A results folder. The same command resumes it.")
    ] = None,
    no_images: Annotated[bool, Option("--no-images", help="Store no adversarial images.")] = False,
    earlier: Annotated[
        Path | None, Option("--from", help="Attack only the survivors in this results folder.")
    ] = None,
    plot: options.Plot = None,
    norm: Annotated[str, Option(help="Only Linf is supported.")] = "Linf",
    tune: Annotated[
        str, Option(help="auto, off, or the tuning that an earlier run printed.")
    ] = "auto",
    batch_size: Annotated[int | None, Option(min=1)] = None,
    device: options.Device = None,
    backend: Annotated[str | None, Option(help="triton, cpp or eager.")] = None,
    as_json: options.Json = False,
    data: options.Data = None,
    dataset: options.Dataset = None,
    data_dir: options.DataDir = Path("data"),
    n: options.Count = None,
    resize: options.Resize = None,
    crop: options.Crop = None,
    grey: options.Grey = False,
) -> None:
    """Measure a model's clean and robust accuracy."""
    if model and not (data or dataset):
        raise InputError("give the model's test images with --data or --dataset")
    radii = parse_radii(eps) if eps is not None else [8 / 255 if model else bundled.EPS]
    names = ",".join(attack or ["race"]).split(",")
    attacks, distributed = cascade(names, effort), dist.is_torchelastic_launched()
    if distributed and not out:
        raise InputError("the workers of a torchrun share a results folder; name one with --out")
    options.check_plot(plot)
    recipe = options.data_recipe(data, dataset, data_dir, n, resize, crop, grey)
    provenance = {
        "model": absolute_name(model or options.BUNDLED),
        "weights": str(weights.resolve()) if weights else None,
        "data": asdict(recipe),
    }
    workers, results = Workers(distributed), []
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # the user's model may print
        if distributed:
            stack.callback(dist.destroy_process_group)
        network, source = load_model(model or options.BUNDLED, weights), recipe.open(workers)
        folders = [out]
        if len(radii) > 1:  # each radius takes its survivors from the folder of the one before
            root = out or Path(stack.enter_context(TemporaryDirectory()))
            folders = [root / f"eps-{summaries.radius_text(r).replace('/', '_')}" for r in radii]
        for radius, folder, before in zip(radii, folders, [earlier, *folders], strict=False):
            evaluator = robfast.Evaluator(
                source,
                eps=radius,
                attack=attacks,
                seed=seed,
                norm=norm,
                tune=tune,
                batch_size=batch_size,
                device=options.device_or_default(device),
                backend=backend,
                progress=True,
                distributed=distributed,
            )
            keeps = not no_images and (out is not None or len(radii) == 1)
            stored = {"out": folder, "survivors_of": before, "keep_images": keeps}
            results.append(evaluator(network, provenance=provenance, **stored))  # type: ignore[arg-type]
    if workers.rank > 0:
        return
    if out and len(radii) > 1 and find_spec("matplotlib"):
        plot = plot or out / "curve.png"
    if plot:
        summaries.draw_curve(results, plot)
    if as_json:
        curve = {"curve": [result.summary() for result in results]} if len(radii) > 1 else {}
        print(json.dumps(results[-1].summary() | curve, indent=2))
        return
    rows = {"model": model or "bundled Fashion-MNIST ResNet", "attack": " → ".join(names)}
    if len(radii) == 1:
        rows["attack"] += f" at L∞ ε = {summaries.radius_text(radii[0])}"
    rows |= summaries.curve_rows(results) if len(radii) > 1 else summaries.summary_rows(results[0])
    summaries.print_rows(
        rows | {name: str(path) for name, path in (("results", out), ("plot", plot)) if path}
    )

"""`robfast export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast.cli import options
from robfast.cli.stored_model import model_of
from robfast.core.errors import InputError, writing
from robfast.leaderboard.submission import write_submission
from robfast.model.interface import adapted
from robfast.results.export import write_csv, write_tensor
from robfast.results.folder import finished_folder
from robfast.results.png import write_pictures
from robfast.results.stored import source_of


def export(
    results: Annotated[Path, Argument(help="A results folder.")],
    model: Annotated[str | None, Argument(help="For --png, as for `robfast verify`.")] = None,
    tensor: Annotated[Path | None, Option(help="A .pt of every sample's image, in order.")] = None,
    csv: Annotated[Path | None, Option(help="A table with a row per sample.")] = None,
    png: Annotated[
        bool, Option("--png", help="8-bit examples in the folder's png/, checked after rounding.")
    ] = False,
    robustbench: Annotated[
        bool, Option("--robustbench", help="An external evaluation, in the folder's robustbench/.")
    ] = False,
    *,
    weights: options.WeightOptions,
    margin: options.MarginOption,
    device: options.Device = None,
    data: options.SampleOptions,
) -> None:
    """Write the adversarial tensor, a CSV or pictures: by default the first two."""
    folder = finished_folder(results)
    if (model or weights.weights) and not png:
        raise InputError("only --png needs a model; a file's name follows --tensor or --csv")
    recipe = data.recipe()
    if not (tensor or csv or png or robustbench):
        tensor = results / "adversarial.pt" if folder.identity["images"] else None
        csv = results / "samples.csv"
    if (tensor or png or robustbench) and not folder.identity["images"]:
        raise InputError(f"{results} was written without its adversarial images")
    if robustbench:
        for path in write_submission(folder, recipe):
            print(f"wrote {path}")
    if csv:
        with writing(csv):
            write_csv(csv, folder.records, folder.is_curve)
        print(f"wrote {csv}")
    if tensor:
        source = source_of(folder, recipe)
        with writing(tensor):
            write_tensor(tensor, source, folder.examples)
        print(f"wrote {tensor}")
    if png:
        source, place, path = source_of(folder, recipe), options.use_device(device), results / "png"
        network = model_of(folder, model, weights, recipe.dataset)
        with adapted(network, source, place, folder.normalisation) as (probe, _), writing(path):
            fooling = write_pictures(
                path,
                source,
                folder.examples,
                folder.threat,
                margin.of(folder),
                lambda x: probe.logits(x.to(place)),
            )
        print(f"wrote {len(folder.examples)} pictures to {path}; {fooling} still fool the model")

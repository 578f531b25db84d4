"""`robfast export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast.cli import options
from robfast.errors import InputError
from robfast.results.export import write_csv, write_tensor
from robfast.results.folder import writing
from robfast.results.ledger import finished_folder
from robfast.results.stored import source_of


def export(
    results: Annotated[Path, Argument(help="A results folder.")],
    tensor: Annotated[Path | None, Option(help="A .pt of every sample's image, in order.")] = None,
    csv: Annotated[Path | None, Option(help="A table with a row per sample.")] = None,
    data: options.Data = None,
    dataset: options.Dataset = None,
    data_dir: options.DataDir = Path("data"),
    resize: options.Resize = None,
    crop: options.Crop = None,
    grey: options.Grey = False,
) -> None:
    """Write the adversarial tensor and a CSV: by default both, into the folder."""
    folder = finished_folder(results)
    if not (tensor or csv):
        tensor = results / "adversarial.pt" if folder.identity["images"] else None
        csv = results / "samples.csv"
    if tensor and not folder.identity["images"]:
        raise InputError(f"{results} was written without its adversarial images")
    if csv:
        with writing(csv):
            write_csv(csv, folder.records)
        print(f"wrote {csv}")
    if tensor:
        recipe = options.data_recipe(data, dataset, data_dir, None, resize, crop, grey)
        source = source_of(folder, recipe)
        with writing(tensor):
            write_tensor(tensor, source, folder)
        print(f"wrote {tensor}")

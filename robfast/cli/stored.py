"""`robfast compare` and `export`, and loading the model that made a results folder."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast.catalog.recipe import BUNDLED, ModelRecipe, absolute
from robfast.cli import options, summaries
from robfast.cli.options import WeightOptions
from robfast.cli.summaries import print_json
from robfast.core.errors import InputError, writing
from robfast.core.tasks import name_of
from robfast.core.verdict import Model
from robfast.model.batching import BatchSize
from robfast.model.borrowing import unwrapped
from robfast.model.fingerprint import weights_digest
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.reports.submission import write_submission
from robfast.reports.terminal import say
from robfast.results.export import write_csv, write_pictures, write_tensor
from robfast.results.statistics import mcnemar
from robfast.results.stored import source_of
from robfast.store.folder import Folder, at_one_radius, finished_folder


def named_model(folder: Folder, weights: WeightOptions) -> ModelRecipe:
    origin = folder.origin
    if origin.model is None:
        raise InputError(f"{folder.path} does not name its model; give it after the folder")
    if origin.model != BUNDLED and not weights.trust:
        raise InputError(
            f"{folder.path} names the model {origin.model!r}, and importing it runs its code; "
            "give the model yourself, or pass --trust"
        )
    file = origin.weights
    key = weights.weights_key or origin.weights_key
    if weights.weights:
        file = absolute(weights.weights)
        key = weights.weights_key
    return ModelRecipe(origin.model, file, origin.model_dir or "models", weights_key=key)


def model_of(
    folder: Folder, name: str | None, weights: WeightOptions, dataset: str | None
) -> Model:
    if name:
        stored_dataset = (folder.origin.data or {}).get("dataset")
        recipe = weights.recipe(name, dataset or stored_dataset, folder.threat.norm)
    else:
        recipe = named_model(folder, weights)
    recipe = replace(
        recipe,
        task=name_of(folder.objective),
        mean=folder.spec.mean,
        std=folder.spec.std,
        scales_arrays=folder.origin.scales_arrays,
        resize=folder.origin.resize,
    )
    return unwrapped(recipe.load())


def check_weights(folder: Folder, judge: Judge) -> None:
    digest = weights_digest(judge)
    if digest and folder.spec.weights and digest != folder.spec.weights:
        raise InputError(f"these are not the weights that {folder.path} was made with")


def compare(
    a: Annotated[Path, Argument(help="A results folder.")],
    b: Annotated[Path, Argument(help="Another results folder, made on the same images.")],
    as_json: options.Json = False,
) -> None:
    """It counts the images that are robust in both results, in one or in neither, and gives the
    p-value of McNemar's exact test."""
    first = at_one_radius(a)
    second = at_one_radius(b)
    for folder in (first, second):
        if not folder.has_verdicts:
            raise InputError(
                f"{folder.path} has no threshold, so no sample is robust or broken; evaluate with "
                "--threshold, or pair the rows that `robfast export --csv` writes"
            )
    if first.spec.data != second.spec.data:
        raise InputError(f"{a} and {b} are of different images, so their samples cannot be paired")
    pairs = Counter((first.records[i].robust, second.records[i].robust) for i in range(first.count))
    both = pairs[True, True]
    only_a = pairs[True, False]
    only_b = pairs[False, True]
    neither = pairs[False, False]
    p = mcnemar(only_a, only_b)
    if as_json:
        counts = {"both": both, "only_a": only_a, "only_b": only_b, "neither": neither}
        print_json({"n": first.count, **counts, "p": p})
        return

    def described(folder: Folder, robust: int) -> str:
        return f"{summaries.share(robust, folder.count)} robust at {folder.title}: {folder.path}"

    summaries.print_rows(
        {
            "A": described(first, both + only_a),
            "B": described(second, both + only_b),
            "robust in both": str(both),
            "only in A": str(only_a),
            "only in B": str(only_b),
            "in neither": str(neither),
            "McNemar's p": f"{p:.3g}",
        }
    )


def export(
    results: Annotated[Path, Argument(help="A results folder.")],
    model: Annotated[
        str | None,
        Argument(
            help="Only for --png. Named as for `robfast evaluate`. Default: the model that the "
            "folder names."
        ),
    ] = None,
    tensor: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a .pt file with one image for each sample, in order."),
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write a table with one row for each sample.")
    ] = None,
    png: Annotated[
        bool,
        Option(
            "--png",
            help="Write the examples as 8-bit pictures to RESULTS/png/, and count those that still "
            "fool the model.",
        ),
    ] = False,
    robustbench: Annotated[
        bool,
        Option(
            "--robustbench",
            help="Write the files for submitting an external evaluation to RobustBench, to "
            "RESULTS/robustbench/.",
        ),
    ] = False,
    *,
    weights: options.WeightOptions,
    margin: options.MarginOption,
    device: options.Device = None,
    data: options.SampleOptions,
) -> None:
    """Without options, it writes adversarial.pt and samples.csv into the results folder."""
    folder = finished_folder(results)
    if (model or weights.weights) and not png:
        raise InputError("only --png needs a model; a file's name follows --tensor or --csv")
    if png and not folder.objective.has_classes:
        raise InputError(
            "--png is for classifiers; evaluate with --levels 256, and export the --tensor"
        )
    recipe = data.recipe()
    if not (tensor or csv or png or robustbench):
        tensor = results / "adversarial.pt" if folder.spec.keeps_images else None
        csv = results / "samples.csv"
    if (tensor or png or robustbench) and not folder.spec.keeps_images:
        raise InputError(f"{results} was written without its adversarial images")
    if robustbench:
        for path in write_submission(folder, recipe):
            say(f"wrote {path}")
    if csv:
        with writing(csv):
            write_csv(csv, folder)
        say(f"wrote {csv}")
    if tensor:
        source = source_of(folder, recipe)
        with writing(tensor):
            write_tensor(tensor, source, folder.examples)
        say(f"wrote {tensor}")
    if png:
        source = source_of(folder, recipe)
        place = options.use_device(device)
        path = results / "png"
        network = model_of(folder, model, weights, recipe.dataset)
        borrowing = open_model(
            network,
            source,
            place,
            folder.normalisation,
            purpose=Purpose.MEASURE,
            threat=folder.threat,
            objective=margin.of(folder),
            batch=BatchSize(folder.latest.batch_size),
            access=folder.latest.access,
        )
        with borrowing as judge, writing(path):
            check_weights(folder, judge)
            fooling = write_pictures(path, judge, folder.examples, folder.threat)
        say(f"wrote {len(folder.examples)} pictures to {path}; {fooling} still fool the model")

"""`robfast study` and `transfer`: analyses of how attacks behave."""

import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
from typer import Argument, Option

from robfast.attacks.pgd import PGD
from robfast.catalog.entry import Entry
from robfast.cli import options
from robfast.cli.summaries import print_json
from robfast.core.errors import InputError, writing
from robfast.core.settings import check_seed, choose
from robfast.core.text import as_csv, printable, radius_text
from robfast.core.workers import Workers
from robfast.data.layouts import FIRST, LAST, check_layout_known, in_model_layout
from robfast.data.sources import TensorSource
from robfast.model.batching import BatchSize
from robfast.model.borrowing import on_device, unwrapped
from robfast.model.opening import Purpose, open_model
from robfast.perturbation import perturb
from robfast.reports.terminal import print_table, right_aligned, say

if TYPE_CHECKING:
    from robfast.studies.figures import StudyResult

STUDY_NAMES = (
    "On ACG: diversity, targets, beta, switch, restarts or toy. "
    "On CR: relaxation, overlap or components."
)


def study(
    name: Annotated[str, Argument(help=STUDY_NAMES)],
    model: options.ModelName = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for NAME.csv and NAME.png.")
    ] = Path("studies"),
    *,
    weights: options.WeightOptions,
    eps: options.Radius = None,
    seed: Annotated[
        int, options.attack_option(metavar="N", help="The seed of the attacks' random choices.")
    ] = 0,
    tune: Annotated[
        str | None,
        options.speed_option(
            metavar="MODE",
            help="As for `robfast evaluate`. Default: one float32 tuning for all attacks.",
        ),
    ] = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """ACG is Auto Conjugate Gradient, and CR is Constraint Relaxation. Without -n, a study takes 80
    to 1,000 images."""
    from robfast.studies import STUDIES  # matplotlib is slow to import
    from robfast.studies.acg import toy
    from robfast.studies.lab import Lab, float32_tuning

    name = choose("study", name, {key: key for key in (*STUDIES, "toy")})
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
    if name == "toy":
        if any((model, weights.weights, eps, data.data, data.dataset, n)):
            raise InputError("the toy study has its own function and box; give it only --out")
        return print_and_save(toy(), out / name)
    entry = data.entry(model, weights, n).at(eps, norm="Linf")
    place = options.use_device(device)
    if entry.eps == 0:
        raise InputError("there is no search to study at a radius of 0; give a larger --eps")
    analysis, default_count = STUDIES[name]
    with redirect_stdout(sys.stderr):  # the user's model may print
        network, source = entry.load(place, Workers())
        if n is None and len(source) > default_count:
            source = TensorSource(
                source.read(range(default_count)), source.labels[:default_count], source.bounds
            )
        pixels = {"eps": entry.eps, "mean": entry.model.mean, "std": entry.model.std}
        how = {"tune": tune or float32_tuning(place), "batch_size": batch_size, "device": place}
        result = analysis(Lab(network, source, seed, {**pixels, **how, "progress": True}, print))
    title = f"{name}: {printable(entry.name)}, {len(source):,} images, ε = {radius_text(entry.eps)}"
    if "success" in result.table[0]:  # the axis is zoomed in, so one image can look like a lot
        title += f"; one image is {100 / len(source):.2g} points"
    result.figure.suptitle(title, parse_math=False)
    print(title)
    return print_and_save(result, out / name)


def print_and_save(result: "StudyResult", stem: Path) -> None:
    from robfast.studies.figures import cell_text

    first, *others = columns = list({key: None for row in result.table for key in row})
    headings = right_aligned(*(key.replace("_", " ") for key in others))
    cells = ([cell_text(row.get(key)) for key in columns] for row in result.table)
    print_table([first.replace("_", " "), *headings], cells)
    tables = {Path(f"{stem}.csv"): result.table, Path(f"{stem}-steps.csv"): result.steps}
    written = {path: rows for path, rows in tables.items() if rows}
    with writing(stem.parent):
        for path, rows in written.items():
            path.write_text(as_csv(rows), "utf-8", newline="")
        result.figure.savefig(f"{stem}.png", dpi=130)
    say(f"wrote {stem}.png, {', '.join(path.name for path in written)}")


def transfer_accuracies(
    entries: list[Entry], attack: PGD, seed: int, rows: int, device: torch.device
) -> list[list[float]]:
    """A row for the clean images, then one for each model's examples; a column per model."""
    threat = entries[0].threat
    first, source = entries[0].load(device, Workers())
    loaded = [first, *(entry.model.load() for entry in entries[1:])]
    models = [on_device(unwrapped(model), device) for model in loaded]
    if threat.is_discrete:
        check_layout_known(source, threat.norm)
    correct = torch.zeros(1 + len(models), len(models))
    with ExitStack() as stack:
        judges = []
        for model, entry in zip(models, entries, strict=True):
            opened = open_model(
                model,
                source,
                device,
                entry.model.normalisation,
                batch=BatchSize(rows),
                purpose=Purpose.MEASURE,
            )
            judges.append(stack.enter_context(opened))
        for ids, clean in source.batches(range(len(source)), rows):
            images = clean.to(device)
            labels = source.labels[ids]
            examples = [
                perturb(
                    model,
                    in_model_layout(images, source.channels_last),
                    labels,
                    threat.eps,
                    attack,
                    seed + ids[0],
                    norm=threat.norm,
                    bounds=threat.bounds,
                    mean=entry.model.mean,
                    std=entry.model.std,
                    layout=LAST if source.channels_last else FIRST,
                )
                for model, entry in zip(models, entries, strict=True)
            ]
            if source.channels_last:
                examples = [batch.movedim(-1, 1) for batch in examples]
            for row, batch in enumerate([images, *examples]):
                for column, judge in enumerate(judges):
                    correct[row, column] += (judge.outputs(batch).argmax(1).cpu() == labels).sum()
    return (correct.double() / len(source)).tolist()


def transfer(
    models: options.ModelNames,
    eps: options.Radius = None,
    norm: options.Norm = "Linf",
    steps: Annotated[
        int, options.attack_option(min=1, metavar="N", help="The number of PGD steps.")
    ] = 20,
    seed: Annotated[
        int, options.attack_option(metavar="N", help="The seed of PGD's random start.")
    ] = 0,
    batch_size: Annotated[
        int, options.speed_option(min=1, metavar="N", help="How many images are attacked at once.")
    ] = 128,
    device: options.Device = None,
    as_json: options.Json = False,
    *,
    weights: options.BoardOptions,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """It attacks each model with PGD, and prints every model's accuracy on those examples."""
    entries = data.entries(models, weights, eps, norm, n)
    if len({(entry.data, entry.threat) for entry in entries}) > 1:
        raise InputError(
            "the models need the same images and threat; give --eps, --resize and --crop"
        )
    with redirect_stdout(sys.stderr):  # a model may print
        clean, *attacked = transfer_accuracies(
            entries, PGD(steps=steps), check_seed(seed), batch_size, options.use_device(device)
        )
    names = [entry.name for entry in entries]
    threat = entries[0].threat
    if as_json:
        heading = {"norm": threat.norm, "eps": threat.eps, "models": names}
        print_json(heading | {"clean": clean, "accuracy": attacked})
        return
    numbers = right_aligned(*(str(number) for number in range(1, len(names) + 1)))
    labels = ["(clean)", *(f"{i}. {printable(name)}" for i, name in enumerate(names, 1))]
    rows = (
        [label, *(f"{100 * share:.1f}" for share in row)]
        for label, row in zip(labels, [clean, *attacked], strict=True)
    )
    print(f"Accuracy in per cent of the model in each column, under PGD-{steps} at {threat}")
    print_table(["examples made on", *numbers], rows)

"""`robfast transfer`."""

import sys
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from robfast.attacks.transfer import Transfer
from robfast.catalog.entry import Entry
from robfast.cli import options
from robfast.cli.summaries import print_json
from robfast.core.errors import InputError
from robfast.core.settings import check_seed
from robfast.core.text import printable
from robfast.core.workers import Workers
from robfast.engine.job import Job
from robfast.engine.transfer import TransferSearch
from robfast.model.batching import BatchSize
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.pipeline.transfer import readied
from robfast.reports.terminal import print_table, right_aligned


def are_right(judges: list[Judge], images: Tensor, ids: list[int]) -> Tensor:
    """A row for each model, and a column for each image."""
    chosen = torch.stack([judge.outputs(images).argmax(1).cpu() for judge in judges])
    return chosen == judges[0].source.labels[ids]


def count_right(
    judges: list[Judge], searches: list[TransferSearch], clean: Tensor, ids: list[int]
) -> Tensor:
    """A row for the clean images, then one for each model's examples; a column per model."""
    when_clean = are_right(judges, clean, ids)
    rows = [when_clean]
    for search in searches:
        points, _ = search.last_points(clean, ids)
        rows.append(when_clean & are_right(judges, points, ids))
    return torch.stack(rows).sum(2)


def transfer_accuracies(
    entries: list[Entry], attack: Transfer, seed: int, rows: int, device: torch.device
) -> Tensor:
    """As `count_right` lays them out."""
    first, source = entries[0].load(device, Workers())
    models = [first, *(entry.model.load() for entry in entries[1:])]
    threat = entries[0].threat.less_rounding(source.rounding, source.shape)
    backend = Job(threat, (attack,), seed).backend(None, device, source.shape)
    opened = partial(open_model, purpose=Purpose.ATTACK, threat=threat, batch=BatchSize(rows))
    with ExitStack() as stack:
        judges = []
        searches = []
        for model, entry in zip(models, entries, strict=True):
            try:
                judge = stack.enter_context(
                    opened(model, source, device, entry.model.normalisation)
                )
                judge.seed_draws(seed)
                surrogate = readied(judge, threat, seed, backend)
            except InputError as error:
                raise error.prefixed(printable(entry.name)) from error
            judges.append(judge)
            searches.append(TransferSearch(attack, [surrogate], threat, seed, backend))
        batches = source.batches(range(len(source)), rows)
        counts = [count_right(judges, searches, clean.to(device), ids) for ids, clean in batches]
    return torch.stack(counts).sum(0).double() / len(source)


def transfer(
    models: options.ModelNames,
    eps: options.Radius = None,
    norm: options.Norm = "Linf",
    steps: Annotated[
        int, options.attack_option(min=1, metavar="N", help="The number of the attack's steps.")
    ] = 20,
    seed: Annotated[
        int, options.attack_option(metavar="N", help="The seed of the attack's random choices.")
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
    """It makes examples on each model, and prints every model's accuracy on them."""
    entries = data.entries(models, weights, eps, norm, n)
    if len({(entry.data, entry.threat) for entry in entries}) > 1:
        raise InputError(
            "the models need the same images and threat; give --eps, --resize and --crop"
        )
    with redirect_stdout(sys.stderr):  # a model may print
        accuracies = transfer_accuracies(
            entries, Transfer(steps=steps), check_seed(seed), batch_size, options.use_device(device)
        )
    clean, attacked = accuracies[0], accuracies[1:]
    success_rates = (1 - attacked / clean).nan_to_num(0)
    names = [entry.name for entry in entries]
    threat = entries[0].threat
    if as_json:
        heading = {"norm": threat.norm, "eps": threat.eps, "models": names}
        figures = {"clean": clean, "accuracy": attacked, "success_rate": success_rates}
        print_json(heading | {name: shares.tolist() for name, shares in figures.items()})
        return
    numbers = right_aligned(*(str(number) for number in range(1, len(names) + 1)))
    rows = [["(clean)", *(f"{100 * share:.1f}" for share in clean)]]
    for row, name in enumerate(names):
        pairs = zip(attacked[row], success_rates[row], strict=True)
        cells = (f"{100 * accuracy:.1f} ({100 * success:.1f})" for accuracy, success in pairs)
        rows.append([f"{row + 1}. {printable(name)}", *cells])
    print(f"Accuracy in per cent of the model in each column, under a transfer attack at {threat}")
    print("In brackets is the success rate on the images that it classifies correctly")
    print_table(["examples made on", *numbers], rows)

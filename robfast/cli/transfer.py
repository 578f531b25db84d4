"""`robfast transfer`."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from typing import Annotated

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from robfast.attacks.pgd import PGD
from robfast.catalog.entry import Entry
from robfast.cli import options
from robfast.core.errors import InputError
from robfast.core.settings import check_seed
from robfast.core.text import printable
from robfast.core.workers import Workers
from robfast.model.borrowing import on_device, unwrapped
from robfast.model.interface import adapted
from robfast.perturbation import perturb


def accuracies(
    entries: list[Entry], attack: PGD, seed: int, rows: int, device: torch.device
) -> list[list[float]]:
    """A row for the clean images, then one for each model's examples; a column per model."""
    threat, (model, source) = entries[0].threat, entries[0].load(device, Workers())
    models = [
        on_device(unwrapped(m), device) for m in (model, *(e.model.load() for e in entries[1:]))
    ]
    correct = torch.zeros(1 + len(models), len(models))
    with ExitStack() as stack:
        pairs = list(zip(models, entries, strict=True))
        probes = [
            stack.enter_context(adapted(m, source, device, e.model.normalisation, rows))[0]
            for m, e in pairs
        ]
        for ids, clean in source.batches(range(len(source)), rows):
            job = clean.to(device), source.labels[ids], threat.eps, attack, seed + ids[0]
            points = [
                perturb(
                    m,
                    *job,
                    norm=threat.norm,
                    bounds=threat.bounds,
                    mean=e.model.mean,
                    std=e.model.std,
                )
                for m, e in pairs
            ]
            for row, batch in zip(correct, (job[0], *points), strict=True):
                row += torch.stack(
                    [(p.logits(batch).argmax(1).cpu() == job[1]).sum() for p in probes]
                )
    return (correct.double() / len(source)).tolist()


def transfer(
    models: options.ModelNames,
    eps: options.Radius = None,
    norm: options.Norm = "Linf",
    steps: Annotated[int, Option(min=1, help="Of PGD.")] = 20,
    seed: Annotated[int, Option(help="Of PGD's random start.")] = 0,
    batch_size: Annotated[int, Option(min=1, help="Images attacked at once.")] = 128,
    device: options.Device = None,
    as_json: options.Json = False,
    *,
    weights: options.BoardOptions,
    data: options.DataOptions,
    n: options.Count = None,
) -> None:
    """Tabulate each model's accuracy on the examples made against each other."""
    entries = data.entries(models, weights, eps, norm, n)
    if len({(entry.data, entry.threat) for entry in entries}) > 1:
        raise InputError(
            "the models need the same images and threat; give --eps, --resize and --crop"
        )
    with redirect_stdout(sys.stderr):  # a model may print
        found = accuracies(
            entries, PGD(steps=steps), check_seed(seed), batch_size, options.use_device(device)
        )
    names, threat = [entry.name for entry in entries], entries[0].threat
    if as_json:
        heading = {"version": 1, "norm": threat.norm, "eps": threat.eps, "models": names}
        print(json.dumps(heading | {"clean": found[0], "accuracy": found[1:]}, indent=2))
        return
    table = Table("examples made on", box=None, pad_edge=False)
    for number in range(1, len(names) + 1):
        table.add_column(str(number), justify="right")
    labels = ["(clean)", *(f"{i}. {printable(name)}" for i, name in enumerate(names, 1))]
    for label, row in zip(labels, found, strict=True):
        table.add_row(Text(label), *(f"{100 * share:.1f}" for share in row))
    print(f"Accuracy in per cent of the model in each column, under PGD-{steps} at {threat}")
    Console(highlight=False).print(table)

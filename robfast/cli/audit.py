"""`robfast audit`."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from robfast import auditing
from robfast.cli import options
from robfast.cli.stored import model_of
from robfast.cli.summaries import print_json
from robfast.core.errors import InputError, RobfastError
from robfast.reports.terminal import plain_console, say
from robfast.results.audit_text import failed_rows
from robfast.results.result import result_of
from robfast.results.stored import source_of
from robfast.store.folder import at_one_radius

audit_option = partial(Option, rich_help_panel="Audit")
WIDTH_HELP = (
    "How far the audit's bound may lie below the figure, if AutoAttack breaks nothing. With 0 it "
    "attacks every survivor."
)
BUDGET_HELP = "In place of a width, the share of the survivors that AutoAttack gets. Default: 0.05."
Width = Annotated[float | None, audit_option(metavar="POINTS", help=WIDTH_HELP)]
Budget = Annotated[float | None, audit_option(metavar="SHARE", help=BUDGET_HELP)]


def board_audit(
    is_wanted: bool, width: float | None, budget: float | None
) -> auditing.AuditSize | None:
    """Of the commands that audit each model that they evaluate."""
    if is_wanted:
        return auditing.AuditSize(width, budget)
    if width is not None or budget is not None:
        raise InputError("--audit-width and --audit-budget need --audit")
    return None


def audit(
    results: Annotated[Path, Argument(help="A results folder.")],
    model: Annotated[
        str | None,
        Argument(help="Named as for `robfast evaluate`. Default: the model that the folder names."),
    ] = None,
    *,
    width: Width = None,
    budget: Budget = None,
    seed: Annotated[
        int, audit_option(metavar="N", help="The seed of the samples and the attacks.")
    ] = 0,
    add: Annotated[
        bool, audit_option("--add", help="Add the examples that it finds to the results folder.")
    ] = False,
    weights: options.WeightOptions,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
    data: options.DataOptions,
) -> None:
    """It attacks random samples of the survivors, and exits with status 1 if a check fails. Run the
    same command again to resume."""
    auditing.AuditSize(width, budget)  # refuses a wrong one before the model is loaded
    place = options.use_device(device)
    with redirect_stdout(sys.stderr):  # the user's model may print
        recipe = data.recipe()
        folder = at_one_radius(results)
        network = model_of(folder, model, weights, recipe.dataset)
        report = auditing.audit(
            result_of(folder, partial(source_of, folder, recipe)),
            network,
            width=width,
            budget=budget,
            seed=seed,
            device=place,
            batch_size=batch_size,
            progress=True,
        )
    result = report.add_examples() if add else None
    if as_json:
        print_json(report.summary())
    else:
        plain_console().print(str(report))
        if report.found and result:
            say(f"With them, {results} has a robust accuracy of {result.robust_accuracy:.2%}.")
        elif report.found:
            say(f"--add puts them in {results}.")
    if failed_rows(report._audit):
        raise RobfastError("the audit failed; attack the survivors harder, with `evaluate --from`")

"""The `robfast` command."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from robfast.cli.analyses import study, transfer
from robfast.cli.corruptions import corruptions
from robfast.cli.curve import curve
from robfast.cli.diagnostics import profile, selftest
from robfast.cli.evaluate import evaluate
from robfast.cli.leaderboard import leaderboard, models, report
from robfast.cli.paper import paper
from robfast.cli.stored import compare, export
from robfast.cli.verify import verify
from robfast.core.errors import RobfastError, one_line
from robfast.core.text import printable
from robfast.results.identity import installed


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each dataclass parameter by its fields, since Typer has no groups of options."""
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }

    @wraps(command)
    def flattened(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat = [
        part.replace(kind=Parameter.KEYWORD_ONLY)
        for p in parameters
        for part in (signature(groups[p.name]).parameters.values() if p.name in groups else [p])
    ]
    vars(flattened)["__signature__"] = Signature(flat)
    flattened.__annotations__ = {p.name: p.annotation for p in flat}
    return flattened


app = typer.Typer(
    help="Fast, verified adversarial robustness evaluation of PyTorch image classifiers.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS = evaluate, curve, corruptions, paper, leaderboard, report, models, verify, export, compare
TOOLS = transfer, study, profile, selftest
for command in (*COMMANDS, *TOOLS):
    app.command()(with_groups(command))


def print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"robfast {installed('robfast')}")
        raise typer.Exit


@app.callback()
def shared_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=print_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")] = False,
) -> None:
    """`main` takes --debug out, so that it may stand anywhere. This lists it in the help."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    words = [word for word in sys.argv[1:] if word != "--debug"]
    try:
        sys.exit(app(words or ["--help"], prog_name="robfast", standalone_mode=False) or 0)
    except Exception as error:
        if "--debug" in sys.argv:
            raise
        if is_usage := hasattr(error, "format_message"):
            line = f"{error.format_message()} See --help."
        elif isinstance(error, RobfastError):
            line = str(error)
        else:
            line = f"{one_line(error)}; --debug shows where"
        print(f"error: {printable(line)}", file=sys.stderr)
        sys.exit(2 if is_usage else 1)

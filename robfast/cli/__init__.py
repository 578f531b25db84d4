"""The `robfast` command. Only the command that is asked for is imported, and torch with it."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import wraps
from importlib import import_module
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from robfast import __version__
from robfast.core.errors import RobfastError, one_line
from robfast.core.notes import each_note_once
from robfast.core.text import printable

# Each command's module, which has a function of the command's name, and its summary. That
# function's docstring, if any, follows the summary in the command's own help.
COMMANDS = {
    "evaluate": ("evaluate", "Measure a model's clean and robust accuracy."),
    "curve": ("curve", "Measure robust accuracy at every radius."),
    "corruptions": ("corruptions", "Measure accuracy under noise, blur, weather and compression."),
    "audit": ("audit", "Bound AutoAttack's figure for a stored result, and run sanity checks."),
    "paper": ("paper", "Write a paper's tables, figures and methods paragraph."),
    "leaderboard": ("leaderboard", "Evaluate many models and rank them."),
    "report": ("leaderboard", "Show stored results, and write them as reports."),
    "models": ("leaderboard", "List RobustBench's models and their published accuracies."),
    "verify": ("verify", "Check stored adversarial examples again, in plain PyTorch."),
    "export": ("stored", "Write stored results as a tensor, a CSV file or pictures."),
    "compare": ("stored", "Test whether two results on the same images differ."),
    "transfer": ("transfer", "Measure how adversarial examples transfer between models."),
    "study": ("analyses", "Repeat an analysis from the paper on the ACG or CR attack."),
    "profile": ("diagnostics", "Time a model, and predict how long an evaluation takes."),
    "selftest": ("diagnostics", "Check and time the attack's kernels on this machine."),
}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each dataclass parameter by its fields, since Typer has no groups of options."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for parameter in signature(command).parameters.values():
        group: Any = parameter.annotation
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = group
            parameters += signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            members = {field.name: values.pop(field.name) for field in fields(group)}
            values[name] = group(**members)
        command(**values)

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(flattened)["__signature__"] = Signature(keywords)
    flattened.__annotations__ = {keyword.name: keyword.annotation for keyword in keywords}
    return flattened


class LazyCommands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module, summary = COMMANDS[name]
        function = getattr(import_module(f"robfast.cli.{module}"), name)
        text = f"{summary}\n\n{function.__doc__ or ''}"
        single = typer.Typer(add_completion=False)
        single.command(name, help=text)(with_groups(function))
        command = typer.main.get_command(single)
        for option in command.params:
            if getattr(option, "is_flag", False):
                option.metavar = " "  # Typer would show <bool>, as if it took a value
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class Program(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = LazyCommands()  # type: ignore[assignment]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Lists the commands by their summaries alone, since loading one imports torch."""
        listing = TyperGroup(name=self.name, params=self.params, help=self.help)
        for name, (_, summary) in COMMANDS.items():
            listing.add_command(TyperCommand(name, help=summary))
        listing.format_help(ctx, formatter)


app = typer.Typer(
    cls=Program,
    help="Fast, verified adversarial robustness evaluation of PyTorch image classifiers.\n\n"
    "Try `robfast evaluate -n 100`, which attacks a small bundled model.\n\n"
    "`robfast COMMAND --help` lists a command's options.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"robfast {__version__}")
        raise typer.Exit


@app.callback()
def shared_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=print_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """`main` takes --debug out, so that it may stand anywhere. This lists it in the help."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    words = [word for word in sys.argv[1:] if word != "--debug"]
    try:
        with each_note_once():
            sys.exit(app(words or ["--help"], prog_name="robfast", standalone_mode=False) or 0)
    except Exception as error:
        if "--debug" in sys.argv:
            raise
        status = 1
        if hasattr(error, "format_message"):  # Typer's, for a wrong use of the command
            line = f"{error.format_message()} See --help."
            status = 2
        elif isinstance(error, RobfastError):
            line = one_line(error)
        else:
            line = f"{one_line(error)}; --debug shows where"
        print(f"error: {printable(line)}", file=sys.stderr)
        sys.exit(status)

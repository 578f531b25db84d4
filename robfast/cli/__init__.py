"""The `robfast` command."""

import sys
import warnings

import typer

from robfast.cli.compare import compare
from robfast.cli.evaluate import evaluate
from robfast.cli.export import export
from robfast.cli.leaderboard import leaderboard
from robfast.cli.models import models
from robfast.cli.profile import profile
from robfast.cli.report import report
from robfast.cli.selftest import selftest
from robfast.cli.verify import verify
from robfast.errors import RobfastError

app = typer.Typer(
    help="Fast, verified L∞ robustness evaluation of PyTorch image classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (evaluate, leaderboard, report, models, verify, export, compare, profile, selftest):
    app.command()(command)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="robfast")
    except RobfastError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)

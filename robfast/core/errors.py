"""The errors and warnings that robfast raises on purpose."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class RobfastError(Exception):
    """The base of every error with a one-line message that names the cause and the fix."""


class InputError(RobfastError, ValueError):
    """The model, the data or a setting cannot be evaluated as given.

    Attributes:
        cause: What is wrong.
        remedy: What to do about it, however robfast was called.
        in_python: Another remedy, which takes a setting, as Python's entry points name it.
        on_command_line: That remedy, as the command line names it.
    """

    def __init__(
        self, cause: str = "", remedy: str = "", *, in_python: str = "", on_command_line: str = ""
    ) -> None:
        self.cause = cause
        self.remedy = remedy
        self.in_python = in_python
        self.on_command_line = on_command_line or in_python
        super().__init__(self.message(in_python))

    def remedies(self, by_setting: str) -> str:
        return ", or ".join(text for text in (self.remedy, by_setting) if text)

    def message(self, by_setting: str) -> str:
        remedies = self.remedies(by_setting)
        return f"{self.cause}; {remedies}" if remedies else self.cause

    def prefixed(self, context: str) -> "InputError":
        """The same error, said of a part of the job."""
        return type(self)(
            f"{context}: {self.cause}",
            self.remedy,
            in_python=self.in_python,
            on_command_line=self.on_command_line,
        )


# For each of these, some entry point has a remedy of its own. See `advising`.
class PixelsOutOfRange(InputError):
    pass


class TooFewClasses(InputError):
    pass


class GradientUnavailable(InputError):
    pass


class DependsOnBatch(InputError):
    pass


class DatasetMissing(InputError):
    pass


class RobfastWarning(UserWarning):
    """The evaluation goes on, but not as asked, or its figure needs care."""


def dataset_missing(cause: str, remedy: str) -> DatasetMissing:
    """The remedy ends in the folder where the files belong."""
    return DatasetMissing(
        cause,
        remedy,
        in_python="name that folder's parent with data_dir",
        on_command_line="name that folder's parent with --data-dir",
    )


def first_line(error: BaseException) -> str:
    """Someone else's error, cut down to fit in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def one_line(error: BaseException) -> str:
    """Any error, for a user of the command line."""
    if isinstance(error, InputError):
        return error.message(error.on_command_line)
    if isinstance(error, RobfastError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RobfastError(
            f"cannot write {path}: {first_line(error)}; mend that and run the same job again"
        ) from error


@contextmanager
def advising(remedies: Mapping[type[InputError], str]) -> Iterator[None]:
    """For an entry point that lacks robfast's settings. A remedy that takes one is replaced by the
    entry point's own for that kind of error, or else left out."""
    try:
        yield
    except InputError as error:
        if not error.in_python:
            raise
        reworded = type(error)(error.cause, error.remedies(remedies.get(type(error), "")))
        raise reworded.with_traceback(error.__traceback__) from error.__cause__


def require_extra(module: str, extra: str, purpose: str) -> Any:
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs robfast's `{extra}` extra: pip install {module}")
    return import_module(module)

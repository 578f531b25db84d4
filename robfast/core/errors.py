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
    """The model, the data or a setting cannot be evaluated as given."""


class PixelsOutOfRange(InputError):
    pass


class TooFewClasses(InputError):
    pass


class RobfastWarning(UserWarning):
    """The evaluation goes on, but not as asked, or its figure needs care."""


def first_line(error: BaseException) -> str:
    """Someone else's error, cut down to fit in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def one_line(error: BaseException) -> str:
    """Any error, for a user to read."""
    is_ours = isinstance(error, RobfastError)
    return str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RobfastError(
            f"cannot write {path}: {first_line(error)}; mend that and run the same job again"
        ) from error


@contextmanager
def advising(fixes: Mapping[type[InputError], str]) -> Iterator[None]:
    """For a way in that lacks the setting which an error would advise. The fix follows a "; "."""
    try:
        yield
    except tuple(fixes) as error:
        raise InputError(f"{str(error).partition('; ')[0]}; {fixes[type(error)]}") from None


def require_extra(module: str, extra: str, purpose: str) -> Any:
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs robfast's `{extra}` extra: pip install {module}")
    return import_module(module)

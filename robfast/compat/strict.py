"""What the stand-ins share: no setting is ignored, and the log goes where the original's does."""

from collections.abc import Callable
from os import PathLike
from typing import Any

from robfast.core.errors import InputError
from robfast.results.result import Result
from robfast.tuning.options import Tuning, parse_tuning


class Unsupported(InputError, AttributeError):
    """An attribute of the original that the stand-in does not have."""


class Strict:
    """Has the attributes that it was made with. Any other would be set to no effect."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)

    def _refusal(self, name: str) -> Unsupported:
        known = ", ".join(vars(self))
        return Unsupported(f"robfast's {type(self).__name__} has no {name}; it has {known}")

    def __getattr__(self, name: str) -> Any:
        raise self._refusal(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass in the user's script may keep attributes of its own.
        if name not in vars(self) and type(self).__module__.startswith("robfast."):
            raise self._refusal(name)
        vars(self)[name] = value


class Logger:
    def __init__(self, log_path: str | PathLike[str] | None) -> None:
        self.log_path = log_path

    def log(self, line: str) -> None:
        print(line)
        if self.log_path is not None:
            try:
                with open(self.log_path, "a", encoding="utf-8") as file:
                    print(line, file=file)
            except OSError as error:
                raise InputError(f"cannot write the log: {error}") from None


def log_precision(result: Result, log: Callable[[str], None]) -> None:
    if dtype := (parse_tuning(result.tuning) or Tuning.OFF).dtype:
        log(f"unlike the original, the search ran in {dtype}; verification did not")

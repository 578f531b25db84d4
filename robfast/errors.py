"""The errors and warnings that robfast raises on purpose."""


class RobfastError(Exception):
    """The base of every error with a one-line message that names the cause and the fix."""


class InputError(RobfastError, ValueError):
    """The model, the data or a setting cannot be evaluated as given."""


class RobfastWarning(UserWarning):
    """The evaluation goes on, but not as asked, or its figure needs care."""


def first_line(error: BaseException) -> str:
    """Someone else's error, cut down to fit in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__

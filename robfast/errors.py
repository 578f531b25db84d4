"""The public path of the errors."""

from robfast.core.errors import InputError, RobfastError, RobfastWarning

__all__ = ["InputError", "RobfastError", "RobfastWarning"]

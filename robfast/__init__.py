"""Fast, verified robustness evaluation of PyTorch image classifiers."""

# Nothing here imports torch, which takes seconds, so that `robfast --help` need not wait for it.

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"  # pyproject.toml reads it, so a clone runs without being installed


class _TorchFirst:
    """Imports torch before the extension, whichever module or pickle asks for that first, so that
    the two share one OpenMP runtime and its threads. The extension cannot do this itself: the
    system's runtime would be loaded before any of its code ran."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "robfast._core":
            import_module("torch")


sys.meta_path.insert(0, _TorchFirst)

if TYPE_CHECKING:
    from robfast._public import *  # noqa: F403
else:

    def __getattr__(name):
        """Loads all public names at once, and with them paths such as `robfast.results.curve`."""
        if name == "__all__" or not name.startswith("_"):
            public = vars(import_module("robfast._public"))
            if name in ("__all__", *public.get("__all__", ())):  # it has none while it loads
                globals()[name] = public[name]
        if name not in globals():
            raise AttributeError(f"module 'robfast' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})

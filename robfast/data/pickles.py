"""What training scripts save beside the weights. Stand-ins take their places, so none of their
code runs, and torch's `weights_only` loader refuses every other type."""

from collections import OrderedDict
from typing import Any


class Bystander:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class AsDictionary:
    """The loader fills only exact dictionaries."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def as_list(*_: object) -> list[object]:
    return []


BUILTINS = "bool bytes dict float frozenset int list range slice str tuple".split()  # noqa: SIM905
PATHS = "Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"
BYSTANDERS = {
    "argparse": ["Namespace"],
    "builtins": BUILTINS,
    "datetime": ["date", "datetime", "timedelta", "timezone"],
    "numpy": ["dtype", "ndarray"],
    "numpy._core.multiarray": ["_reconstruct", "scalar"],
    "numpy.core.multiarray": ["_reconstruct", "scalar"],
    "pathlib": PATHS,
    "pathlib._local": PATHS,
    "types": ["SimpleNamespace"],
}
DICTIONARIES = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
STAND_INS: list[Any] = [
    *((Bystander, f"{module}.{name}") for module, names in BYSTANDERS.items() for name in names),
    *((AsDictionary, name) for name in DICTIONARIES),
    (as_list, "collections.deque"),
]

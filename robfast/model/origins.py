"""Follows a forward pass, to tell what made an output, and whether noise was drawn."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

SQUASHES = {"sigmoid", "expit", "special_expit", "hardsigmoid", "softmax", "special_softmax"}
LOG_SQUASHES = {"log_sigmoid", "logsigmoid", "log_softmax"}
LINEAR_LAYERS = {"linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "conv_transpose2d"}
# These choose, move or average their first argument's values.
KEEPERS = {
    *("to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach", "clone"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "permute", "transpose"),
    *("getitem", "select", "slice", "cat", "stack", "mean", "amax", "interpolate", "dropout"),
}
DRAWS = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm"),
    *("normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential", "random"),
}


class Origin(Enum):
    SQUASH = auto()  # a sigmoid or a softmax, so it holds probabilities
    LOG_SQUASH = auto()  # the logarithm of one
    LINEAR = auto()  # a linear layer on other features, so it holds logits
    UNKNOWN = auto()  # anything else, and all that is hidden in TorchScript, ONNX or NumPy


def name_of(function: Any) -> str:
    """The same for a function, a method, its in-place form and an exported program's operator."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def writes_to(tensor: Tensor) -> int:
    """In place, through any view of it. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


class Origins(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.known = WeakTensorKeyDictionary()

    def of(self, tensor: object) -> Origin:
        if not (isinstance(tensor, Tensor) and tensor in self.known):
            return Origin.UNKNOWN
        origin, writes = self.known[tensor]
        return Origin(origin) if writes == writes_to(tensor) else Origin.UNKNOWN

    def of_result(self, name: str, args: Any) -> Origin:
        if name in SQUASHES:
            return Origin.SQUASH
        if name in LOG_SQUASHES or (name == "log" and args and self.of(args[0]) is Origin.SQUASH):
            return Origin.LOG_SQUASH
        if name in LINEAR_LAYERS:  # on probabilities, it may be a weighted vote
            mixes_probabilities = Origin.SQUASH in map(self.of, tensors_in(args))
            return Origin.UNKNOWN if mixes_probabilities else Origin.LINEAR
        origins = {self.of(tensor) for tensor in tensors_in(args[:1])}
        return origins.pop() if name in KEEPERS and len(origins) == 1 else Origin.UNKNOWN

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point():
            self.known[result] = self.of_result(name_of(func), args), writes_to(result)
        return result


class NoiseWatch(TorchFunctionMode):
    """Sees a draw from any of torch's generators, even one that the model makes for itself."""

    has_drawn = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if name_of(func) in DRAWS:
            self.has_drawn = True
        return func(*args, **kwargs or {})

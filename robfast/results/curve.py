"""What a search for the closest examples found: robust accuracy at every radius."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.norms import parse_eps
from robfast.core.threat import LARGEST_EPS, Bounds
from robfast.results.proxies import ProxyUse
from robfast.results.result import Result
from robfast.results.summary import Figure, counted_accuracy

if TYPE_CHECKING:
    import matplotlib.figure

OF_ONE_RADIUS = "robust_accuracy", "robust_interval", "broken_by", "audit", "eps", "metrics"


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """What `curve` found. The tensors have one entry per sample, in the input's order, and are on
    the CPU."""

    distances: Tensor
    """In float64: 0 if the clean image is wrong, and infinite if nothing was found."""
    clean: Tensor
    """Whether the clean image is classified correctly."""
    forwards: Tensor
    """Forward passes, as in a `Result`."""
    backwards: Tensor
    """Backward passes."""
    norm: str
    """Of the distances."""
    max_eps: float
    """The largest radius searched, or infinity for the whole pixel range."""
    warnings: list[str]
    """Reasons to doubt the figures."""
    tuning: str
    """As in a `Result`."""
    seconds: float
    """Wall time."""
    _result: Result  # at the largest radius

    @property
    def clean_accuracy(self) -> float:
        """The share of all samples that are classified correctly."""
        return self._result.clean_accuracy

    @property
    def bridges(self) -> tuple[str, ...]:
        """As in a `Result`."""
        return self._result.bridges

    @property
    def proxies(self) -> tuple[ProxyUse, ...]:
        """As in a `Result`."""
        return self._result.proxies

    def robust_accuracy(self, eps: float | str) -> float:
        """The share of the samples with no example within `eps`."""
        radius = parse_eps(eps, Bounds(0, LARGEST_EPS), type(self._result._threat))
        if radius > self.max_eps:
            raise InputError(
                f"this curve ends at {self.max_eps:g}, short of {radius:g}; raise max_eps"
            )
        return self._robust_at(radius).value

    @property
    def median(self) -> float:
        """The smallest radius at which half of all samples are wrong or broken."""
        return float(self.distances.median())

    @property
    def adversarial(self) -> Tensor:
        """A new tensor like the input: the example at each distance, or else the clean image."""
        return self._result.adversarial

    def plot(self) -> "matplotlib.figure.Figure":
        """Robust accuracy against the radius."""
        from robfast.results.picture import curve_picture  # matplotlib is slow to import

        return curve_picture(self.distances, self.norm, self.max_eps)

    def summary(self) -> dict[str, Any]:
        """The figures and settings, ready for JSON, in which null stands for infinity."""
        of_examples = self.distances[self.clean & self.distances.isfinite()]
        radii = {
            "max_eps": self.max_eps,
            "median": self.median,
            "mean_found": float(of_examples.mean()),
        }
        at_the_end = self._result.summary()
        fields = {key: value for key, value in at_the_end.items() if key not in OF_ONE_RADIUS}
        fields |= {key: value if math.isfinite(value) else None for key, value in radii.items()}
        return fields | {"unbroken": int(self.distances.isinf().sum())}

    def _robust_at(self, eps: float) -> Figure:
        return counted_accuracy(int((self.distances > eps).sum()), len(self.distances))

    def __repr__(self) -> str:
        return (
            f"Curve(n={len(self.clean)}, norm={self.norm!r}, "
            f"clean_accuracy={self.clean_accuracy:.4f}, median={self.median:.4g})"
        )


def curve_of(result: Result, shape: torch.Size) -> Curve:
    threat = result._threat
    distances = [record.smallest_distance for record in result._records]
    return Curve(
        distances=torch.tensor(distances, dtype=torch.float64, device="cpu"),
        clean=result.clean,
        forwards=result.forwards,
        backwards=result.backwards,
        norm=threat.norm,
        max_eps=threat.eps if threat.eps < threat.largest(shape) else math.inf,
        warnings=result.warnings,
        tuning=result.tuning,
        seconds=result.seconds,
        _result=result,
    )

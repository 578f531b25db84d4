"""What an evaluation found."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from robfast.findings import Audit


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The tensors have one entry per sample, in the input's order, and are on the CPU."""

    clean: Tensor  # classified correctly
    robust: Tensor  # and no adversarial example was found
    thin: Tensor  # broken, but by no more than rounding noise
    forwards: Tensor
    backwards: Tensor
    audit: Audit
    warnings: list[str]
    eps: float
    seconds: float
    _settings: dict[str, Any]
    _images: Tensor
    _found: dict[int, Tensor]

    @property
    def clean_accuracy(self) -> float:
        return int(self.clean.sum()) / len(self.clean)

    @property
    def robust_accuracy(self) -> float:
        return int(self.robust.sum()) / len(self.robust)

    @property
    def adversarial(self) -> Tensor:
        """A new tensor like the input: the example found, or else the clean image."""
        images = self._images.clone()
        for index, image in self._found.items():
            images[index] = image
        return images

    def summary(self) -> dict[str, Any]:
        """The figures and settings, ready for JSON."""
        count = len(self.clean)
        return {
            "version": 1,
            "n": count,
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "thin": int(self.thin.sum()),
            "forwards_per_image": int(self.forwards.sum()) / count,
            "backwards_per_image": int(self.backwards.sum()) / count,
            "audit": self.audit._asdict(),
            "warnings": self.warnings,
            "seconds": self.seconds,
            "eps": self.eps,
            **self._settings,
        }

    def __repr__(self) -> str:
        return (
            f"Result(n={len(self.clean)}, eps={self.eps:.4g}, "
            f"clean_accuracy={self.clean_accuracy:.4f}, robust_accuracy={self.robust_accuracy:.4f})"
        )

"""What an evaluation found."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from robfast.core.record import Note, Record
from robfast.core.threat import Threat, parse_bounds
from robfast.data.sources import Source
from robfast.engine.tracer import Trace
from robfast.results.expected import Estimate, expected_of
from robfast.results.findings import Audit, audit_of, warnings_of
from robfast.results.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETTINGS = "norm", "eps", "attacks", "seed", "mean", "std", "bounds", "goal"
HOW = "classes", "output", "device", "backend", "batch_size", "tuning"


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The tensors have one entry per sample, in the input's order, and are on the CPU."""

    clean: Tensor  # classified correctly
    robust: Tensor  # and no adversarial example was found
    thin: Tensor  # broken, but by no more than rounding noise
    nonfinite: Tensor  # the search met output that was not finite
    margin: Tensor  # the lowest seen: the label's output minus the highest other
    forwards: Tensor
    backwards: Tensor
    audit: Audit
    warnings: list[str]
    tuning: str  # pass it as `tune` to repeat this run
    eps: float
    seconds: float
    _records: list[Record]
    _settings: dict[str, Any]
    _source: Callable[[], Source]
    _found: Mapping[int, Tensor]
    trace: Trace | None = None  # a row for each pass, if it was asked for
    bridges: tuple[str, ...] = ()  # where the model lost its gradient, and the search made one up
    # For a random model: the clean and the robust accuracy on fresh draws, with their intervals.
    expected: tuple[Estimate, Estimate] | None = None

    @property
    def _threat(self) -> Threat:
        return Threat(self.eps, parse_bounds(self._settings["bounds"]), self._settings["norm"])

    @property
    def clean_accuracy(self) -> float:
        return (
            self.expected[0].accuracy if self.expected else int(self.clean.sum()) / len(self.clean)
        )

    @property
    def robust_accuracy(self) -> float:
        return (
            self.expected[1].accuracy
            if self.expected
            else int(self.robust.sum()) / len(self.robust)
        )

    @property
    def adversarial(self) -> Tensor:
        """A new tensor like the input: the example found, or else the clean image.

        These prove the figure, and stop at the boundary. To train on examples, or to transfer them,
        use `perturb`."""
        images = self._source().read(range(len(self.clean)))
        for index, image in self._found.items():
            images[index] = image
        return images

    def plot(self) -> "Figure":
        """A few examples, and robust accuracy against the passes spent."""
        from robfast.results.picture import picture  # matplotlib is slow to import

        return picture(self._records, self._found, self._source)

    def summary(self) -> dict[str, Any]:
        """The figures and settings, ready for JSON."""
        count = len(self.clean)
        return {
            "version": 1,
            "n": count,
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "thin": int(self.thin.sum()),
            "nonfinite": int(self.nonfinite.sum()),
            "forwards_per_image": int(self.forwards.sum()) / count,
            "backwards_per_image": int(self.backwards.sum()) / count,
            "audit": self.audit._asdict(),
            "bridges": list(self.bridges),
            "expected": self.expected and [part._asdict() for part in self.expected],
            "warnings": self.warnings,
            "seconds": self.seconds,
            **self._settings,
        }

    def __repr__(self) -> str:
        return (
            f"Result(n={len(self.clean)}, eps={self.eps:.4g}, "
            f"clean_accuracy={self.clean_accuracy:.4f}, robust_accuracy={self.robust_accuracy:.4f})"
        )


def result_of(store: Store, source: Callable[[], Source], trace: Trace | None = None) -> Result:
    """`source` gives the clean images, if they are asked for."""
    records = [store.records[index] for index in range(len(store.records))]
    settings = {key: store.identity[key] for key in SETTINGS} | {
        key: store.fact(key) for key in HOW
    }
    settings["levels"] = (store.identity.get("region") or {}).get("levels")
    tensor = partial(torch.tensor, device="cpu")
    passes = tensor([(record.forwards, record.backwards) for record in records])
    passes[0] += tensor(store.overhead)  # so that the sums are the whole job's
    forwards, backwards = passes.T.contiguous()
    audit = audit_of(records)
    return Result(
        clean=tensor([record.correct for record in records]),
        robust=tensor([record.robust for record in records]),
        thin=tensor([record.verdict == "thin" for record in records]),
        nonfinite=tensor([Note.NONFINITE_OUTPUT in record.notes for record in records]),
        margin=tensor([record.margin for record in records]),
        forwards=forwards,
        backwards=backwards,
        audit=audit,
        warnings=warnings_of(store, audit),
        tuning=settings["tuning"],
        eps=settings["eps"],
        seconds=store.seconds,
        trace=trace,
        bridges=tuple(store.fact("bridges") or ()),
        expected=expected_of(records),
        _records=records,
        _settings=settings,
        _source=source,
        _found=store.examples,
    )

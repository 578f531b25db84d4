"""What an evaluation found."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from robfast.core.errors import InputError
from robfast.core.record import Note, Record
from robfast.core.tasks import Task
from robfast.core.threat import Threat
from robfast.data.layouts import in_model_layout
from robfast.data.sources import Source
from robfast.engine.tracer import Trace
from robfast.results.attack_summary import broken_by, summary_of, task_metrics
from robfast.results.expected import Estimate, expected_of
from robfast.results.findings import Audit, audit_of, warnings_of
from robfast.results.methods import WILSON, methods_of
from robfast.results.metrics import Metric
from robfast.results.proxies import ProxyUse, proxies_of
from robfast.results.statistics import wilson
from robfast.results.summary import Summary, drawn_interval
from robfast.store.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ClassFigures(NamedTuple):
    """The samples of one label."""

    n: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What `evaluate` found. The tensors have one entry per sample, in the input's order, and are
    on the CPU. A result can be pickled, with its clean images or its data set."""

    clean: Tensor
    """Whether the clean image is classified correctly."""
    robust: Tensor
    """Whether it is, and no adversarial example was found."""
    thin: Tensor
    """Whether the sample is broken, but by no more than rounding noise."""
    nonfinite: Tensor
    """Whether the search met output that was not finite."""
    margin: Tensor
    """The label's output minus the highest other: the example's, or else the lowest seen."""
    forwards: Tensor
    """Forward passes, with the clean pass and verification. Entry 0 also has those that the whole
    job spent on checking, measuring and tuning the model, so that the sum is the whole cost."""
    backwards: Tensor
    """Backward passes, counted as `forwards` are."""
    audit: Audit
    """The race's self-check: how many survivors got a stronger search (`audited`), how many `fell`,
    and the `bound`. For evidence from other attacks, call `robfast.audit`."""
    warnings: list[str]
    """Reasons to doubt the figure. They are also printed on standard error."""
    tuning: str
    """How the search's copy of the model was sped up. Pass it as `tune` to repeat this run."""
    eps: float
    """The radius."""
    seconds: float
    """Wall time."""
    _records: list[Record]
    _settings: dict[str, Any]
    _source: Callable[[], Source]
    _examples: Mapping[int, Tensor]
    _store: Store
    trace: Trace | None = None
    """A row for each pass, if it was asked for."""
    bridges: tuple[str, ...] = ()
    """Where the model lost its gradient, and the search made one up."""
    proxies: tuple[ProxyUse, ...] = ()
    """The parts of a defence that were attacked in its place, and what each broke."""
    expected: tuple[Estimate, Estimate] | None = None
    """For a random model, the clean and the robust accuracy with intervals for its noise."""

    @property
    def _threat(self) -> Threat:
        return self._store.threat

    @property
    def _task(self) -> Task | None:
        return self._store.task

    @property
    def _has_verdicts(self) -> bool:
        return self._store.has_verdicts

    @cached_property
    def _summary(self) -> Summary:
        return summary_of(self._store, self.audit, self.warnings, self.seconds)

    def __getattribute__(self, name: str) -> Any:
        if name in ("clean", "robust") and not self._has_verdicts:
            raise InputError(
                "without a threshold or tolerance, no sample is right or wrong; read `metrics`, or "
                "give the task one (see robfast.tasks)"
            )
        return super().__getattribute__(name)

    @property
    def metrics(self) -> dict[str, Metric]:
        """By name, each with its `clean` and `attacked` value. A classifier has "accuracy"."""
        if self._task is None:
            return {"accuracy": Metric(self.clean_accuracy, self.robust_accuracy)}
        return task_metrics(self._task, self._records)

    @property
    def clean_accuracy(self) -> float:
        """The share of all samples that are classified correctly."""
        if self.expected:
            return self.expected[0].accuracy
        return int(self.clean.sum()) / len(self.clean)

    @property
    def robust_accuracy(self) -> float:
        """The share of all samples that are robust."""
        if self.expected:
            return self.expected[1].accuracy
        return int(self.robust.sum()) / len(self.robust)

    @property
    def success_rate(self) -> float:
        """The share of the correctly classified samples that the attack broke."""
        clean = self.clean_accuracy
        return 1 - self.robust_accuracy / clean if clean else 0.0

    @property
    def clean_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval around `clean_accuracy`, for the choice of test images. A random
        model's is widened to cover its draws too."""
        return self._interval(self.clean, attacked=False)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The same, around `robust_accuracy`."""
        return self._interval(self.robust, attacked=True)

    def _interval(self, verdicts: Tensor, attacked: bool) -> tuple[float, float]:
        if not self.expected:
            return wilson(int(verdicts.sum()), len(verdicts))
        clean, robust = self.expected
        low, high = drawn_interval(robust if attacked else clean, len(verdicts))
        return low, high

    @property
    def labels(self) -> Tensor:
        """The true classes. A folder of format 1 takes them from its clean data."""
        if not self._store.objective.has_classes:
            raise InputError("this task has no one class for each sample; read `metrics`")
        labels = torch.tensor([record.label for record in self._records], device="cpu")
        return self._source().labels.clone() if labels.min() < 0 else labels

    @property
    def adversarial_predictions(self) -> Tensor:
        """The class that the model gives each image of `adversarial`."""
        pairs = zip(self._records, self.labels.tolist(), strict=True)
        chosen = [label if record.target is None else record.target for record, label in pairs]
        return torch.tensor(chosen, device="cpu")

    @property
    def per_class(self) -> dict[int, ClassFigures]:
        """For each label that occurs, its samples' `n`, `clean_accuracy` and `robust_accuracy`."""
        shares: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        for record, label in zip(self._records, self.labels.tolist(), strict=True):
            draws = [hits.count("1") / len(hits) for hits in record.hits or ()]
            shares[label].append(tuple(draws) or (record.correct, record.robust))
        return {
            label: ClassFigures(len(rows), *map(fmean, zip(*rows, strict=True)))
            for label, rows in sorted(shares.items())
        }

    @property
    def broken_by(self) -> dict[str, int]:
        """How many samples each attack broke, in the cascade's order."""
        return broken_by(self._store)

    @property
    def adversarial(self) -> Tensor:
        """A new tensor like the input: the example found, or else the clean image.

        These prove the figure, and stop at the boundary. To train on examples, or to transfer them,
        use `perturb`."""
        images = self._source().read(range(len(self._records)))
        for index, image in self._examples.items():
            images[index] = image
        return in_model_layout(images, self._store.spec.channels_last)

    def methods(self) -> str:
        """A methods paragraph for a paper, filled in from this run, and its references."""
        intervals = [WILSON] if self._has_verdicts else []
        return methods_of([self._store], intervals).text()

    @property
    def _class_names(self) -> dict[int, str]:
        """Of each class in a segmentation's figures: its name, or else its number."""
        names = dict(enumerate(self._store.latest.class_names or ()))
        numbers = sorted(set(names).union(*self.metrics.get("iou", ())))
        return {number: names.get(number) or f"class {number}" for number in numbers}

    def plot(
        self,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        samples: Iterable[int] | None = None,
    ) -> "Figure":
        """A few examples, and robust accuracy against the passes or queries. For another task
        than classification: a few worst points, or predicted maps, and every sample's measurement.

        Args:
            class_names: By class number. By default, those that the command line found.
            samples: The positions of up to 20 samples to show. By default, the first five broken.
        """
        from robfast.results.picture import picture  # matplotlib is slow to import
        from robfast.results.task_picture import task_picture

        records = self._records
        if self._task:
            names = self._class_names if class_names is None else class_names
            return task_picture(self._task, records, self._examples, self._source, names, samples)
        by_queries = self._store.latest.access in ("scores", "labels")
        return picture(records, self._examples, self._source, class_names, samples, by_queries)

    def summary(self) -> dict[str, Any]:
        """The figures and settings, ready for JSON, with a format `version` of 1."""
        summary = self._summary
        accuracies: dict[str, Any] = dict.fromkeys(
            ("clean_accuracy", "robust_accuracy", "clean_interval", "robust_interval")
        )
        if summary.accuracy:
            for name, figure in zip(("clean", "robust"), summary.accuracy, strict=True):
                accuracies[f"{name}_accuracy"] = figure.value
                accuracies[f"{name}_interval"] = figure.interval and list(figure.interval)
        return {
            "version": 1,
            "n": summary.n,
            **accuracies,
            "success_rate": self.success_rate if summary.accuracy else None,
            "metrics": {name: metric._asdict() for name, metric in self.metrics.items()},
            "broken_by": self.broken_by,
            "thin": int(self.thin.sum()),
            "nonfinite": int(self.nonfinite.sum()),
            **summary.cost._asdict(),
            "audit": self.audit._asdict(),
            "bridges": list(self.bridges),
            "proxies": [proxy._asdict() for proxy in self.proxies],
            "expected": self.expected and [part._asdict() for part in self.expected],
            "warnings": self.warnings,
            **self._settings,
        }

    def __repr__(self) -> str:
        if self._task:
            name = self._task.headline
            clean, attacked = self.metrics[name]
            figures = f"{name}: clean={clean:.4g}, attacked={attacked:.4g}"
            return f"Result(n={len(self._records)}, eps={self.eps:.4g}, {figures})"
        return (
            f"Result(n={len(self.clean)}, eps={self.eps:.4g}, "
            f"clean_accuracy={self.clean_accuracy:.4f}, robust_accuracy={self.robust_accuracy:.4f})"
        )


def settings_of(store: Store) -> dict[str, Any]:
    """Those that `Result.summary` shows."""
    spec = store.spec
    facts = store.latest
    return {
        "norm": spec.norm,
        "eps": spec.eps,
        "attacks": [attack.text for attack in spec.attacks],
        "seed": spec.seed,
        "mean": list(spec.mean) if spec.mean else None,
        "std": list(spec.std) if spec.std else None,
        "bounds": list(spec.bounds) if spec.bounds else None,
        "goal": spec.goal,
        "classes": facts.classes,
        "output": facts.output,
        **({"class_names": list(facts.class_names)} if facts.class_names else {}),
        "device": facts.device,
        "backend": facts.backend,
        "batch_size": facts.batch_size,
        "tuning": facts.tuning,
        "levels": spec.region.levels if spec.region else None,
    }


def result_of(
    store: Store,
    source: Callable[[], Source],
    trace: Trace | None = None,
    seconds: float | None = None,
) -> Result:
    """`source` gives the clean images, if they are asked for."""
    records = [store.records[index] for index in range(len(store.records))]
    tensor = partial(torch.tensor, device="cpu")
    passes = tensor([(record.forwards, record.backwards) for record in records])
    passes[0] += tensor(list(store.overhead))  # so that the sums are the whole job's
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
        tuning=store.latest.tuning,
        eps=store.spec.eps,
        seconds=store.seconds if seconds is None else seconds,
        trace=trace,
        bridges=tuple(store.latest.bridges),
        proxies=proxies_of(store),
        expected=expected_of(records),
        _records=records,
        _settings=settings_of(store),
        _source=source,
        _examples=store.examples,
        _store=store,
    )

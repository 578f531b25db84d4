"""The user's model as a job uses it: `judge` gives its own outputs, and `search` gives scores and
gradients by the fastest faithful means. `prepare` makes one."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError
from robfast.core.limits import CLASSES
from robfast.core.norms import Linf
from robfast.core.objective import Objective, lowest_margins
from robfast.core.randomness import generators, generators_kept, seed_generators, with_one_draw
from robfast.core.settings import Normalisation
from robfast.core.tasks import Task
from robfast.core.threat import Threat
from robfast.core.verdict import Model, Verdict
from robfast.data.sources import Source
from robfast.kernels.cpu.network import Network
from robfast.model.adapter import Adapter, Normalise
from robfast.model.batching import BatchSize, first_batch_size, layer_sizes
from robfast.model.borrowing import borrowed, on_device, unwrapped
from robfast.model.bpda import Bridges
from robfast.model.bpda_choice import BridgeChooser
from robfast.model.calibration import IMAGES, Calibration, calibrate, with_surrogate
from robfast.model.gradients import GradientCheck, check_gradient, in_float32
from robfast.model.independence import (
    LEAK_BETWEEN_SIZES,
    PLACES,
    FoundRandom,
    dependence,
    differ,
    is_repeatable,
)
from robfast.model.masked_gradient import visible_share
from robfast.model.onnx_model import implied_access
from robfast.model.precision import NO_TF32
from robfast.model.probing import Probe, check_logits, find_interface, thinned
from robfast.model.smoothing import PLAIN, SearchModel, SmoothedModel


class CleanPass(NamedTuple):
    ids: Sequence[int]
    scores: Tensor  # a row for each id, as attacks see it
    correct: Tensor
    chosen: Tensor  # the highest output
    witnesses: list[
        tuple[int, Tensor]
    ]  # ids and outputs: a full batch's last, and the closest call
    layer_bytes: int  # per image
    seconds: float  # per image, in the fastest batch


class Measured(NamedTuple):
    verdict: int
    margin: float
    value: Any  # as the task measures it


class ModelRunner:
    """It starts as the plain model. The checks, BPDA, calibration and tuning each add to it."""

    def __init__(
        self,
        given: Model,
        probe: Probe,
        normalisation: Normalisation | None,
        objective: Objective,
        batch: BatchSize,
    ) -> None:
        self.given, self.probe, self.normalisation = given, probe, normalisation
        self.objective, self.batch = objective, batch
        self.source, self.device, self.passes = probe.source, probe.pair.device, probe.passes
        self.classes = probe.output_shape.numel()  # or other outputs, which come flattened
        self.annotations = self.source.annotations
        if self.annotations is not None:
            self.annotations = self.annotations.to(self.device, copy=True)
        self.judge: Model = probe.adapter.as_given()

        self.access = "gradients"  # or else it is never differentiated or copied
        self.is_checked = self.is_random = False
        self.gradient = GradientCheck(exists=False)
        self.differentiable = probe.adapter  # or a float32 copy, with its bridges
        self.surrogate: ModelRunner | None = None
        self.calibration: Calibration | None = None
        self.visible_share = 1.0  # of the model's slope, in its gradient

        self.exact = SmoothedModel(self.judge, PLAIN)
        self.captured: SearchModel | None = None  # `exact` in CUDA graphs
        self.tuned: SearchModel | None = None  # a faster copy of `exact`
        self.fused: Network | None = None  # what `tuned` is, if it is one
        self.callers_tf32 = NO_TF32  # under which a success must hold too
        self.tf32 = NO_TF32  # for passes that need not be exact
        self.exact_below = 0.0  # a margin below this share of the largest logit needs exact passes
        self.draws = 1  # of a random model, that each pass averages over
        self.noise: dict[int, float] = {}  # by id: how far a random model's margin varies

    def check(self) -> None:
        """Refuses a model that no verdict can rest on, and finds whether it is random."""
        self.is_checked = True
        if not is_repeatable(self.probe):
            self.set_random()
        if self.access == "gradients":
            self.differentiable = in_float32(self.probe)
            self.check_gradient()
        elif self.is_random:
            raise InputError(
                "the model is random, and averaging would overrun the queries; leave out access"
            )

    def set_random(self) -> None:
        self.is_random = True
        self.probe.generators |= self.probe.generators or generators(self.device).keys()

    def check_gradient(self) -> None:
        self.gradient = check_gradient(self.differentiable, self.probe)
        self.differentiable.detaches = not self.gradient.exists
        self.exact = SmoothedModel(self.differentiable.as_given(), PLAIN)

    def check_places(self, witnesses: list[tuple[int, Tensor]]) -> None:
        """The other checks saw two images, in batches of three at most."""
        if not self.is_checked:
            return
        ids, outputs = zip(*witnesses * (PLACES // len(witnesses)), strict=True)
        images = self.source.read(ids)

        def again() -> Tensor:
            return self.outputs(images, lambda batch: thinned(self.judge(batch))).cpu()

        copies = again()
        self.passes.add(PLACES)
        if self.is_random or not differ(copies, torch.cat(outputs), LEAK_BETWEEN_SIZES):
            return
        if any(differ(copies, again()) for _ in range(PLACES)):
            raise FoundRandom("the model is random")
        raise dependence(self.given, "its place in the batch, or the batch's size")

    @property
    def gradient_source(self) -> "ModelRunner":
        return self.surrogate or self

    @property
    def bridges(self) -> Bridges:
        return self.gradient_source.differentiable.bridges

    @property
    def has_own_gradient(self) -> bool:
        return not (self.surrogate or self.bridges)

    @property
    def takes_widths(self) -> bool:
        """Of soft slopes, in each pass."""
        return self.objective.takes_widths or not self.exact.smoothing.is_plain

    @property
    def objective_bytes(self) -> int:
        labels = torch.Size() if self.annotations is None else self.annotations.shape[1:]
        return 4 * self.objective.working_elements(self.probe.output_shape, labels)

    def calibrated_radius(self, threat: Threat) -> float:
        """That of the calibration's noise, in units of the threat's."""
        return self.calibration.eps / threat.eps if self.calibration else 1.0

    def facts(self) -> dict[str, Any]:
        """For a result, as they stand now."""
        return self.source.facts() | {
            "classes": self.classes if self.objective.has_classes else None,
            "random_model": self.is_random,
            "own_labels": (given := self.source.annotations) is not None and not given.numel(),
            "output": self.probe.choice,
            "has_slope": self.gradient.has_slope,
            "gradient_error": self.gradient.error,
            "device": str(self.device),
            "batch_size": self.batch.rows,
            "tf32": any(self.tf32),
            "bridges": list(dict.fromkeys(map(str, self.bridges))),
            "access": self.access,
            "visible_share": self.visible_share,
            "overhead": tuple(self.passes),
        }

    def fit_task(self, task: Task, for_verdicts: bool) -> None:
        """Makes the labels if there are none, and checks them against the first outputs."""

        def outputs(images: Tensor) -> Tensor:
            self.passes.add(len(images))
            return self.outputs(images).view(-1, *self.probe.output_shape)

        self.batch.hold(max(self.objective_bytes, 4 * self.classes))
        if self.annotations is None or not self.annotations.numel():
            batches = self.source.batches(range(len(self.source)), self.batch.rows)
            self.annotations = torch.cat([task.own_labels(outputs(x)) for _, x in batches])
        count = max(min(IMAGES, CLASSES // self.classes), 1)
        task.check(first := outputs(self.first_images()[:count]), self.annotations)
        if for_verdicts:
            task.check_measurable(first, self.annotations)

    def label_by_predictions(self, images: Tensor) -> None:
        predictions = self.outputs(images).argmax(1)
        if self.annotations is None:
            self.source.labels.copy_(predictions)
        else:
            self.annotations = predictions

    def seed_draws(self, *key: object) -> None:
        for model in (self, self.gradient_source):
            if model.is_random:
                seed_generators(self.device, model.probe.generators, *key)

    def scores(self, outputs: Tensor, columns: Tensor, ids: Tensor) -> Tensor:
        """The objective's. If the outputs have unsquashed logits after them, so do the scores."""
        parts = torch.split(outputs, self.classes, 1)
        parts = parts if self.objective.follows_order else parts[:1] * len(parts)
        scores = [self.objective.scores(*self.labelled(part, columns, ids)) for part in parts]
        return scores[0] if len(scores) == 1 else torch.cat(scores, 1)

    def judged(self, outputs: Tensor, columns: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.objective.judged(*self.labelled(outputs, columns, ids))

    def confirmed(self, verdicts: Tensor, points: Tensor, columns: Tensor, ids: Tensor) -> Tensor:
        """A success that the caller's own TF32 undoes is thin. This takes a pass."""
        with self.callers_tf32.allowed():
            again = self.judged(self.judge(points.clone()), columns, ids)[0]
        is_undone = (verdicts == Verdict.BROKEN) & (again != Verdict.BROKEN)
        return verdicts.masked_fill(is_undone, Verdict.THIN)

    def labelled(self, rows: Tensor, columns: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs in the model's own shape, and labels as the caller gave them."""
        if self.annotations is None:
            return rows, columns, ids
        return rows.reshape(-1, *self.probe.output_shape), self.annotations[ids], ids

    def whose(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """These samples' own columns and ids, on the device."""
        columns = self.source.labels[list(ids)].to(self.device)
        return columns, torch.tensor(ids, device=self.device)

    def measured(self, task: Task, images: Tensor, ids: Sequence[int]) -> list[Measured]:
        """On the user's own model, a batch at a time."""
        found: list[Measured] = []
        while len(found) < len(ids):
            rows = slice(len(found), len(found) + self.batch.rows)
            given = self.labelled(self.outputs(images[rows]), *self.whose(ids[rows]))
            with torch.no_grad():
                verdicts, scores = task.judged(*given)
            margins = (-scores[:, 1:].amax(1)).tolist()
            found += map(Measured, verdicts.tolist(), margins, task.measure(*given))
        return found

    def clean_scores(self, outputs: Tensor, ids: Sequence[int]) -> Tensor:
        """As attacks choose their targets from them."""
        columns, places = self.whose(ids)
        outputs, count = outputs.float(), outputs.shape[1] // self.classes
        parts = self.scores(outputs, columns, places).detach().chunk(count, 1)
        logits = outputs[:, : self.classes]
        return torch.cat([self.objective.only_targets(s, logits, columns) for s in parts], 1).cpu()

    def search(self, widths: Tensor | None, columns: Tensor, ids: Tensor, is_exact: bool) -> Model:
        """From a batch of images to its scores. `widths` are those of its soft slopes."""
        model = (self.captured if is_exact else self.tuned) or self.exact
        slopes = None if self.exact.smoothing.is_plain else widths

        def scores(images: Tensor) -> Tensor:
            outputs = model(images, slopes).float()
            if self.objective.takes_widths and widths is not None:
                return self.objective.annealed(*self.labelled(outputs, columns, ids), widths)
            return self.scores(outputs, columns, ids)

        return scores

    def precision(self, is_exact: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_exact else self.tf32.allowed()

    def outputs(self, images: Tensor, model: Model | None = None) -> Tensor:
        """Of any number of images, on the device. By default the user's own."""

        def first_batch(rows: int) -> Tensor:
            batch = images[:rows].to(self.device, copy=True, memory_format=torch.contiguous_format)
            with torch.no_grad():
                return check_logits((model or self.judge)(batch), len(batch)).clone()

        parts = []
        while len(images):
            parts.append(self.batch.fitting(first_batch, len(images)))
            images = images[len(parts[-1]) :]
        return torch.cat(parts)

    def clean_pass(self, ids: Sequence[int], model: Model | None = None) -> CleanPass:
        # Filled in place: small tensors kept between large ones would fragment the heap.
        scores = torch.empty(0, dtype=torch.float32, device="cpu")
        correct = torch.empty(len(ids), dtype=torch.bool, device="cpu")
        chosen = torch.empty(len(ids), dtype=torch.long, device="cpu")
        done, layer_bytes, seconds, closest = 0, 0, math.inf, math.inf
        witnesses: list[tuple[int, Tensor]] = []
        for rows, images in self.source.batches(ids, self.batch.rows):
            started = time.perf_counter()
            with layer_sizes(None if done else self.judge) as sizes:
                outputs = self.outputs(images, model)
            here = slice(done, done + len(rows))
            chosen[here] = outputs[:, : self.classes].argmax(1)
            seconds = min(seconds, (time.perf_counter() - started) / len(rows))
            with torch.no_grad():
                columns, places = self.whose(rows)
                verdicts, judged = self.judged(outputs[:, : self.classes], columns, places)
                verdicts, leads = verdicts.cpu(), lowest_margins(judged, columns).abs().cpu()
                found = self.clean_scores(outputs, rows)
            if (invalid := verdicts == Verdict.INVALID).any():
                raise InputError(
                    f"the model's logits are NaN or infinite on clean image "
                    f"{rows[int(invalid.nonzero()[0])]}; check its weights and normalisation"
                )
            if not done:
                last = min(len(rows), self.batch.rows) - 1
                witnesses = [(rows[last], thinned(outputs[[last]]).cpu())] * 2
                layer_bytes = sum(sizes) // len(rows) + self.objective_bytes
                scores = scores.new_empty(len(ids), found.shape[1])
            if leads[row := int(leads.argmin())] < closest:
                closest, witnesses[1] = (
                    float(leads[row]),
                    (rows[row], thinned(outputs[[row]]).cpu()),
                )
            scores[here], correct[here], done = found, verdicts <= Verdict.TIED, here.stop
        return CleanPass(ids, scores, correct, chosen, witnesses, layer_bytes, seconds)

    def comparable(self, seed: int) -> Callable[[Model], Model]:
        """Gives a random model the same draws in each call."""
        draw = self.device, self.probe.generators, seed
        return lambda model: with_one_draw(model, *draw) if self.is_random else model

    def first_images(self) -> Tensor:
        return self.source.read(range(len(self.source))[:IMAGES]).to(self.device)

    def find_bridges(self, threat: Threat, seed: int) -> None:
        """BPDA, for the operations at which it makes a short attack stronger."""
        owner = self.gradient_source

        def choose(rows: int) -> Bridges:
            images, comparable = self.first_images(), owner.comparable(seed)
            chooser = BridgeChooser(owner.differentiable, comparable, images, threat, rows)
            bridges = chooser.choose()
            owner.passes.add(*chooser.passes)
            return bridges

        if owner.gradient.may_be_partial and (bridges := self.batch.fitting(choose, IMAGES)):
            owner.differentiable = owner.differentiable.with_bridges(bridges)
            owner.exact = SmoothedModel(owner.differentiable.forward, PLAIN)
        if self.surrogate:
            self.use_surrogate(self.surrogate)

    def use_surrogate(self, surrogate: "ModelRunner") -> None:
        if surrogate.classes != self.classes:
            raise InputError(
                f"the surrogate has {surrogate.classes} classes and the model {self.classes}; "
                "it must give the same classes, in the same order"
            )
        self.surrogate, self.exact = surrogate, self.exact._replace(surrogate=surrogate.exact)

    def calibrated(self, threat: Threat, seed: int) -> Calibration:
        def scores(outputs: Tensor, ids: Sequence[int]) -> Tensor:
            return self.scores(outputs, *self.whose(ids))

        def measure(rows: int) -> Calibration:
            model, reduce = self.comparable(seed)(self.exact.model), self.annotations is not None
            scene = self.source, self.classes, threat, seed, self.device, rows
            return calibrate(model, *scene, scores if reduce else None)

        found = self.batch.fitting(measure, IMAGES)
        self.passes.add(*found.passes)
        return found

    def calibrate(self, threat: Threat, seed: int) -> None:
        """Measures the widths of the soft slopes, and finds any last softmax or sigmoid."""
        self.calibration = own = self.calibrated(threat, seed)
        self.exact = self.exact._replace(smoothing=own.smoothing)
        if self.surrogate:
            theirs = self.surrogate.calibrated(threat, seed)
            self.calibration, factor = with_surrogate(own, theirs)
            smoothed = self.surrogate.exact._replace(smoothing=theirs.smoothing)
            self.exact = self.exact._replace(surrogate=smoothed, factor=factor)

    def unsquashed(self, images: Tensor) -> Tensor:
        """The outputs, with the logits from before any last softmax or sigmoid after them."""
        return self.exact(images, images.new_zeros(len(images)))

    def measure_masking(self, threat: Threat) -> None:
        def logits(images: Tensor) -> Tensor:
            return self.unsquashed(images)[:, -self.classes :]

        def measure(rows: int) -> float:
            return visible_share(logits, self.first_images(), threat, rows, self.passes)

        applies = self.is_checked and self.has_own_gradient and self.objective.has_classes
        if applies and self.gradient.has_slope and not self.is_random:
            self.visible_share = self.batch.fitting(measure, IMAGES)


@contextmanager
def prepare(
    model: Model,
    source: Source,
    device: torch.device,
    normalisation: Normalisation | None = None,
    *,
    threat: Threat | None = None,
    objective: Objective = WRONG_CLASS,
    batch: BatchSize | None = None,
    for_verdicts: bool = True,
    keeps_generators: bool = True,
    has_labels: bool = True,
    access: str | None = None,
) -> Iterator[ModelRunner]:
    """Borrows the model, and finds out on two images how it is to be called. Unless it is
    `for_verdicts`, the caller's precision stays in force."""
    if not callable(model):
        raise InputError(f"the model must be a module or a function, not {type(model).__name__}")
    if normalisation and not {*map(len, normalisation)} <= {1, source.shape[0]}:
        raise InputError(
            f"mean and std need one value, or one for each of the images' {source.shape[0]} "
            f"channels, not {len(normalisation.mean)} and {len(normalisation.std)}"
        )
    access = access or implied_access(model)
    batch = batch or BatchSize(first_batch_size(source.shape.numel()))
    rows = 3 if batch.is_provisional else min(batch.rows, 3)
    with (
        borrowed(model := unwrapped(model), device, for_verdicts) as first_call,
        generators_kept(device) if keeps_generators else nullcontext(set[str]()) as drawn,
    ):
        normalise = normalisation and Normalise(*normalisation).to(device)
        adapter = Adapter(on_device(model, device), normalise)
        probe = Probe(adapter, source, threat or Linf(0, source.bounds), device, rows)
        probe.generators = drawn
        with first_call():
            find_interface(probe, objective, has_labels, access == "labels")
        runner = ModelRunner(model, probe, normalisation, objective, batch)
        runner.access = access
        if isinstance(objective, Task):
            runner.fit_task(objective, for_verdicts)
        yield runner

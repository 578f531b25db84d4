"""What the user's own model says. Every verdict comes from here. `open_model` makes a judge."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robfast.core import limits
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError
from robfast.core.objective import Objective, lowest_margins
from robfast.core.randomness import generators, seed_generators, with_one_draw
from robfast.core.record import Passes
from robfast.core.settings import Normalisation
from robfast.core.tasks import Task
from robfast.core.verdict import Model, Verdict, without_masks
from robfast.data.sources import Source
from robfast.model.adapter import Adapter
from robfast.model.batching import BatchSize, layer_sizes
from robfast.model.gradients import GradientCheck
from robfast.model.independence import LEAK_BETWEEN_SIZES, PLACES, FoundRandom, dependence, differ
from robfast.model.precision import Tf32
from robfast.model.probing import Probe, check_logits, thinned

FIRST_IMAGES = 16  # that the checks and the calibration look at
# A verdict in the caller's TF32 stands if the top class leads by more than both of these.
TF32_ERRORS = 32  # times the largest error that TF32 made on the first images
TF32_LEAD = 0.02  # of the largest logit. TF32 rounds each factor to 0.0005 of its size.


class Witness(NamedTuple):
    """A sample's output in the clean pass, to compare with its output in another batch."""

    id: int
    output: Tensor


class CleanPass(NamedTuple):
    ids: Sequence[int]
    scores: Tensor  # a row for each id, as attacks see it
    correct: Tensor
    chosen: Tensor  # the highest output
    witnesses: list[Witness]  # a full batch's last sample, and the closest call
    layer_bytes: int  # per image
    seconds: float  # per image, in the fastest batch


class Measured(NamedTuple):
    verdict: int
    margin: float
    value: Any  # as the task measures it


@dataclass(frozen=True, kw_only=True, eq=False)
class Judge:
    """It never changes. The batch size and the count of passes belong to the whole job."""

    user_model: Model
    model: Model  # the same, from float32 pixels to a row of outputs for each
    differentiable: Adapter  # the same again, or else a float32 copy
    probe: Probe  # what the checks found
    normalisation: Normalisation | None
    objective: Objective
    annotations: Tensor | None  # labels that are not class numbers, on the device
    batch: BatchSize
    access: str  # unless it is "gradients", the model is never differentiated or copied
    gradient: GradientCheck
    gives_verdicts: bool  # so it has passed every check
    is_random: bool
    callers_tf32: Tf32  # under which a success must hold too
    surrogate: "Judge | None" = None  # the caller's, which gives the gradients
    transfers_from: "tuple[Judge, ...]" = ()  # without access, the surrogates: all the attack sees

    @property
    def source(self) -> Source:
        return self.probe.source

    @property
    def device(self) -> torch.device:
        return self.probe.pair.device

    @property
    def passes(self) -> Passes:
        """Those that belong to no sample."""
        return self.probe.passes

    @property
    def classes(self) -> int:
        """Or other outputs, which come flattened."""
        return self.probe.output_shape.numel()

    @property
    def objective_bytes(self) -> int:
        """The objective's working memory for one sample."""
        label_shape = torch.Size() if self.annotations is None else self.annotations.shape[1:]
        return 4 * self.objective.working_elements(self.probe.output_shape, label_shape)

    def as_random(self) -> "Judge":
        if not self.probe.generators:  # it is not known which it draws from, so all are put back
            self.probe.generators.update(generators(self.device))
        self.probe.steady_logits = None
        return replace(self, is_random=True)

    def with_surrogates(self, surrogates: Sequence["Judge"]) -> "Judge":
        for surrogate in surrogates:
            # A model that gives class numbers does not show how many classes it has.
            classes = surrogates[0].classes if self.probe.adapter.head.classes else self.classes
            if surrogate.classes != classes:
                raise InputError(
                    f"the surrogate has {surrogate.classes} classes and the model {classes}; "
                    "it must give the same classes, in the same order"
                )
        if self.access == "none":
            return replace(self, transfers_from=tuple(surrogates))
        return replace(self, surrogate=surrogates[0]) if surrogates else self

    @property
    def surrogates(self) -> "tuple[Judge, ...]":
        """In either role."""
        return (self.surrogate,) if self.surrogate else self.transfers_from

    def seed_draws(self, *key: object) -> None:
        for judge in (self, *self.surrogates):
            if judge.is_random:
                seed_generators(self.device, judge.probe.generators, *key)

    def with_same_draws(self, model: Model, seed: int) -> Model:
        """A form of this model that, if it is random, draws the same numbers in each call."""
        if not self.is_random:
            return model
        return with_one_draw(model, self.device, self.probe.generators, seed)

    def first_images(self) -> Tensor:
        count = min(len(self.source), FIRST_IMAGES)
        return self.source.read(range(count)).to(self.device)

    def columns_and_ids(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """These samples' own columns among their scores, and their ids, on the device."""
        columns = self.source.labels[list(ids)].to(self.device)
        return columns, torch.tensor(ids, device=self.device)

    def labelled(self, rows: Tensor, columns: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For an objective: outputs in the model's shape, the caller's labels, and ids."""
        if self.annotations is None:
            return rows, columns, ids
        return rows.reshape(-1, *self.probe.output_shape), self.annotations[ids], ids

    def outputs(self, images: Tensor, model: Model | None = None) -> Tensor:
        """Of any number of images, on the device. By default the user's own."""

        def first_batch(rows: int) -> Tensor:
            batch = images[:rows].to(self.device, copy=True, memory_format=torch.contiguous_format)
            with torch.no_grad():
                return check_logits((model or self.model)(batch), len(batch)).clone()

        parts = []
        while len(images):
            parts.append(self.batch.fitting(first_batch, len(images)))
            images = images[len(parts[-1]) :]
        return torch.cat(parts)

    def scores(self, outputs: Tensor, columns: Tensor, ids: Tensor) -> Tensor:
        """The objective's. If the outputs have unsquashed logits after them, so do the scores."""
        parts = list(torch.split(outputs, self.classes, 1))
        if not self.objective.follows_order:  # so the unsquashed logits would mislead it
            parts = [parts[0] for _ in parts]
        scores = [self.objective.scores(*self.labelled(part, columns, ids)) for part in parts]
        return scores[0] if len(scores) == 1 else torch.cat(scores, 1)

    def clean_scores(self, outputs: Tensor, ids: Sequence[int]) -> Tensor:
        """As attacks choose their targets from them."""
        columns, device_ids = self.columns_and_ids(ids)
        outputs = outputs.float()
        logits = outputs[:, : self.classes]
        scores = self.scores(outputs, columns, device_ids).detach()
        parts = scores.chunk(outputs.shape[1] // self.classes, 1)
        targets = [self.objective.only_targets(part, logits, columns) for part in parts]
        return torch.cat(targets, 1).cpu()

    def judged(self, outputs: Tensor, columns: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's `Verdict`, and its scores."""
        return self.objective.judged(*self.labelled(outputs, columns, ids))

    @property
    def may_trust_tf32(self) -> bool:
        """Not where rounding can make the outputs jump, or where a verdict is more than a class."""
        is_continuous = self.gradient.has_slope and not self.gradient.may_be_partial
        is_plain = self.objective is WRONG_CLASS and not self.is_random
        return any(self.callers_tf32) and is_continuous and is_plain

    def measure_tf32(self, images: Tensor, strict: Tensor) -> None:
        """From these images' outputs in strict float32."""
        with self.callers_tf32.allowed():
            rounded = self.outputs(images)
        self.passes.add(len(images))
        error = torch.where(rounded == strict, 0, rounded - strict).abs().max()
        usual_size = without_masks(strict).abs().amax(1).median()
        self.probe.tf32_doubt = float(torch.maximum(TF32_ERRORS * error, TF32_LEAD * usual_size))

    def needs_strict_pass(self, rounded: Tensor) -> Tensor:
        """Whether strict float32 could choose another class than each of these rows in TF32."""
        assert self.probe.tf32_doubt is not None
        first, second = rounded.topk(2).values.unbind(1)
        lead = first - second
        size = without_masks(rounded).abs().amax(1)
        return ~((lead > self.probe.tf32_doubt) & (lead > TF32_LEAD * size) & first.isfinite())

    def confirmed(self, verdicts: Tensor, rounded: Tensor, columns: Tensor, ids: Tensor) -> Tensor:
        """A success is thin if the outputs in the caller's own TF32 undo it."""
        again, _ = self.judged(rounded, columns, ids)
        is_undone = (verdicts == Verdict.BROKEN) & (again != Verdict.BROKEN)
        return verdicts.masked_fill(is_undone, Verdict.THIN)

    def measured(self, task: Task, images: Tensor, ids: Sequence[int]) -> list[Measured]:
        """A batch at a time, since the outputs may be large."""
        measurements: list[Measured] = []
        while len(measurements) < len(ids):
            rows = slice(len(measurements), len(measurements) + self.batch.rows)
            batch = self.labelled(self.outputs(images[rows]), *self.columns_and_ids(ids[rows]))
            with torch.no_grad():
                verdicts, scores = task.judged(*batch)
            margins = -scores[:, 1:].amax(1)
            measurements += map(Measured, verdicts.tolist(), margins.tolist(), task.measure(*batch))
        return measurements

    def outputs_in_tf32(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """With the narrow calls made again in strict float32. Also, which those were."""
        with self.callers_tf32.allowed():
            outputs = self.outputs(images)
        is_strict = self.needs_strict_pass(outputs).cpu()
        rows = is_strict.nonzero()[:, 0].tolist()
        if rows:
            outputs[rows] = self.outputs(images[rows])
            self.passes.add(len(rows))
        return outputs, is_strict

    def clean_pass(self, ids: Sequence[int], model: Model | None = None) -> CleanPass:
        """Over these samples' clean images. `model` may add unsquashed logits to the outputs."""
        # Filled in place: small tensors kept between large ones would fragment the heap.
        scores = torch.empty(0, dtype=torch.float32, device="cpu")
        correct = torch.empty(len(ids), dtype=torch.bool, device="cpu")
        chosen = torch.empty(len(ids), dtype=torch.long, device="cpu")
        witnesses: list[Witness] = []
        done = 0
        layer_bytes = 0
        seconds = math.inf
        smallest_lead = math.inf
        takes_tf32 = self.may_trust_tf32 and model is None  # after the first batch
        for batch_ids, images in self.source.batches(ids, self.batch.rows):
            is_first_batch = done == 0
            rows = slice(done, done + len(batch_ids))
            done = rows.stop

            started = time.perf_counter()
            is_strict = torch.ones(len(batch_ids), dtype=torch.bool, device="cpu")
            with layer_sizes(self.model if is_first_batch else None) as sizes:
                if takes_tf32 and not is_first_batch:
                    outputs, is_strict = self.outputs_in_tf32(images)
                else:
                    outputs = self.outputs(images, model)
            chosen[rows] = outputs[:, : self.classes].argmax(1)
            seconds = min(seconds, (time.perf_counter() - started) / len(batch_ids))

            with torch.no_grad():
                correct[rows], leads = self.clean_verdicts(outputs[:, : self.classes], batch_ids)
                batch_scores = self.clean_scores(outputs, batch_ids)
            if is_first_batch:
                last = min(len(batch_ids), self.batch.rows) - 1
                witness = Witness(batch_ids[last], thinned(outputs[[last]]).cpu())
                witnesses = [witness, witness]
                layer_bytes = sum(sizes) // len(batch_ids) + self.objective_bytes
                if self.differentiable.chain:
                    layer_bytes = max(layer_bytes - self.differentiable.chain.spared_bytes, 0)
                scores = scores.new_empty(len(ids), batch_scores.shape[1])
                if takes_tf32:
                    self.measure_tf32(images[:FIRST_IMAGES], outputs[:FIRST_IMAGES])
            scores[rows] = batch_scores

            leads = leads.masked_fill(~is_strict, math.inf)  # a witness is compared in float32
            closest = int(leads.argmin())
            if leads[closest] < smallest_lead:
                smallest_lead = float(leads[closest])
                witnesses[1] = Witness(batch_ids[closest], thinned(outputs[[closest]]).cpu())
        return CleanPass(ids, scores, correct, chosen, witnesses, layer_bytes, seconds)

    def clean_verdicts(self, outputs: Tensor, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Whether each clean image is right, and how far it is from the boundary."""
        columns, device_ids = self.columns_and_ids(ids)
        verdicts, scores = self.judged(outputs, columns, device_ids)
        kept_scores = len(self.source) * scores.shape[1]
        limits.check_limit(kept_scores, limits.LOGITS, "scores", "evaluate in parts")
        verdicts = verdicts.cpu()
        invalid = (verdicts == Verdict.INVALID).nonzero()
        if len(invalid):
            row = int(invalid[0])
            if outputs[row].isfinite().all():
                raise InputError(
                    f"your loss or margin is NaN or infinite on clean image {ids[row]}, where the "
                    "model's outputs are finite; look for a log, root or quotient of logits"
                )
            raise InputError(
                f"the model's logits are NaN or infinite on clean image {ids[row]}; "
                "check its weights and normalisation"
            )
        return verdicts <= Verdict.TIED, lowest_margins(scores, columns).abs().cpu()

    def check_places(self, witnesses: list[Witness]) -> None:
        """Refuses a model whose outputs in the clean pass depended on their batch. The other
        checks saw two images, in batches of three at most."""
        if not self.gives_verdicts:
            return
        repeated = witnesses * (PLACES // len(witnesses))
        images = self.source.read(witness.id for witness in repeated)
        before = torch.cat([witness.output for witness in repeated])

        def outputs_again() -> Tensor:
            return self.outputs(images, lambda batch: thinned(self.model(batch))).cpu()

        after = outputs_again()
        self.passes.add(PLACES)
        if self.is_random or not differ(after, before, LEAK_BETWEEN_SIZES):
            return
        if any(differ(after, outputs_again()) for _ in range(PLACES)):
            raise FoundRandom("the model is random")
        raise dependence(self.user_model, "its place in the batch, or the batch's size")

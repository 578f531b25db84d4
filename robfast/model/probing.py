"""Finds out, on two images, how the model is to be called and what it returns."""

import math

import torch
from torch import Tensor

from robfast.core import limits
from robfast.core.classification import Margin, TopK
from robfast.core.errors import InputError, first_line
from robfast.core.objective import Objective
from robfast.core.randomness import drawn_by, generator_states
from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.data.layouts import may_be_channels_last
from robfast.data.sources import Source, TensorSource
from robfast.model.adapter import Adapter
from robfast.model.borrowing import tensors_of
from robfast.model.heads import FAILURES as FAILURES
from robfast.model.heads import Head, HeadFinder, plain_head
from robfast.model.origins import NoiseWatch

OTHER_TYPES = (torch.float64, torch.float16, torch.bfloat16)  # for a model that shows no weights


def check_logits(logits: object, rows: int) -> Tensor:
    if not isinstance(logits, Tensor):
        raise InputError(f"the model must return a tensor of logits, not {type(logits).__name__}")
    if logits.ndim != 2 or len(logits) != rows or not logits.is_floating_point():
        cause = (
            f"the model must return floating-point logits of shape ({rows}, classes) for {rows} "
            f"images, not {logits.dtype} of shape {tuple(logits.shape)}"
        )
        if logits.ndim != 4:
            raise InputError(cause)
        raise InputError(
            cause,
            in_python='for maps of logits, use task="segmentation"',
            on_command_line="for maps of logits, use --task segmentation",
        )
    return logits


def thinned(outputs: Tensor) -> Tensor:
    """Enough of a large output to compare it. A copy, since a model may reuse its buffer."""
    stride = math.ceil(outputs.shape[1] / limits.CLASSES)
    return outputs[:, ::stride].clone()


def check_classes(classes: int, source: Source, is_binary: bool) -> None:
    """The limits come first, since a data set must be read through for its labels."""
    limits.check_limit(classes, limits.CLASSES, "classes", "return only the logits that count")
    limits.check_limit(classes * len(source), limits.LOGITS, "logits", "evaluate in parts")
    lowest, highest = source.labels.aminmax()
    if lowest >= 0 and highest < classes:
        return
    fix = "number them as its outputs are"
    if is_binary:
        fix = f"it gives one logit per image, so {fix}, or return at least two classes' logits"
    elif source.class_folders:
        count = len(source.class_folders.labels)
        fix = f"there are {count} class folders for {classes} logits; name each by its class number"
    raise InputError(
        f"labels must be from 0 to {classes - 1} for this model, but range from {lowest} to "
        f"{highest}; {fix}"
    )


class Probe:
    """Calls the model on a few images, in batches of up to `rows`, and counts the passes."""

    def __init__(
        self, adapter: Adapter, source: Source, threat: Threat, device: torch.device, rows: int
    ) -> None:
        self.adapter = adapter
        self.source = source
        self.threat = threat
        self.rows = rows
        self.pair = source.read([0, min(len(source) - 1, 1)]).to(device)
        self.passes = Passes()
        self.generators: set[str] = set()  # the global ones that the model draws from
        self.may_draw_noise = False  # from those, or from any that it seeds itself
        self.output_shape = torch.Size()  # for one image
        self.choice: str | None = None  # what is taken as the logits, unless that is plain
        self.first_logits: Tensor | None = None  # the pair's, from the very first call
        self.steady_logits: Tensor | None = None  # the pair's, if they must stay so to the end
        self.tf32_doubt: float | None = None  # a wider lead in the caller's TF32 is one in float32

    def finder(self, source: Source | None = None) -> HeadFinder:
        rows = min(self.rows, 2)
        other_rows = self.rows if self.rows > rows else 1
        return HeadFinder(self.output, source or self.source, self.threat, rows, other_rows)

    def output(self, batch: Tensor) -> object:
        self.passes.add(len(batch))
        with torch.no_grad():
            return self.adapter.output(batch.to(self.pair.device, copy=True))

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        parts = []
        for batch in torch.split(images, self.rows):
            logits = self.adapter.head.logits(self.output(batch))
            parts.append(thinned(check_logits(logits, len(batch))))
        return torch.cat(parts).to(self.pair.device)


def call_in_its_grad_mode(adapter: Adapter, model_input: Tensor) -> object:
    """Without gradients, unless the model needs them or leaves them on. The adapter is told so."""
    try:
        with torch.no_grad():
            output = adapter.model(model_input)
            adapter.enables_grad = torch.is_grad_enabled()
        return adapter.in_own_layout(output, model_input)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        adapter.enables_grad = True  # it takes a gradient step of its own
        return adapter.call(model_input)


def first_output(probe: Probe) -> object:
    """Sets the type of the input, and whether the model writes to it."""
    adapter = probe.adapter
    batch = probe.pair[: probe.rows]
    weight_types = [
        tensor.dtype for tensor in tensors_of(adapter.model) if tensor.is_floating_point()
    ]
    other_types = weight_types or OTHER_TYPES
    failures = []
    for dtype in dict.fromkeys([torch.float32, *other_types]):
        adapter.dtype = dtype
        model_input = adapter.prepared(batch).clone()
        version = model_input._version  # torch raises it at each write in place
        probe.passes.add(len(batch))
        try:
            output = call_in_its_grad_mode(adapter, model_input)
        except FAILURES as error:
            failures.append(error)
            continue
        adapter.copies_input = model_input._version != version
        return output
    # The failure that tells most is the one in the weights' type, or else in float32.
    failure = failures[-1] if weight_types else failures[0]
    shape = tuple(probe.source.model_shape)
    cause = f"the model failed on images of shape {shape}: {first_line(failure)}"
    if may_be_channels_last(shape):
        raise InputError(cause, "put the channels first") from failure
    if len(shape) < 3:
        raise InputError(cause) from failure
    raise InputError(
        cause,
        in_python='if it takes its channels last, give the images so, with layout="nhwc"',
        on_command_line="if it takes its channels last, give --model-layout nhwc",
    ) from failure


def are_class_numbers(probe: Probe, output: object, rows: int, labels_only: bool) -> bool:
    """As opposed to scores. With two classes, one number may also be a logit or a probability."""
    part = Head().part(output)
    if not isinstance(part, Tensor) or part.numel() != rows:
        return False
    if not part.is_floating_point():
        return True
    if part.frac().any():
        return False
    if int(probe.source.labels.max()) > 1:
        return True
    numbers = probe.finder().whole_numbers(Head())
    if numbers <= {0, 1}:  # to be attacked by gradients, they must count as probabilities
        return bool(numbers) and labels_only
    if min(numbers) >= 0:
        return True
    if numbers <= {-1, 1}:  # a logit's sign
        return False
    raise InputError(
        f"the model returns whole numbers from {min(numbers):g} to {max(numbers):g}, which may be "
        "class numbers or one logit; return class numbers as integers, or a logit for each class"
    )


def among_several(probe: Probe, output: object) -> Head:
    """The logits, for a loss of the caller's own, if the labels are classes that tell which."""
    labels = probe.source.annotations
    if labels is None or labels.ndim > 1 or labels.is_floating_point():
        raise InputError(
            f"the model returns a {type(output).__name__}; return the tensor that you mean alone, "
            "or under the key 'logits'"
        )
    source = TensorSource(probe.source.whole(), labels, probe.source.bounds)
    finder = probe.finder(source)
    heads = finder.candidates(finder.heads(output), output)
    head = finder.best(heads) if len(heads) > 1 else heads[0]
    return Head(head.place, has_classes=False)


def read_class_numbers(probe: Probe, output: object, objective: Objective) -> None:
    if probe.source.kept_logits:
        raise InputError(
            "a model that returns class numbers cannot be restricted to the folders' classes; "
            "return logits, or give --logits all"
        )
    # The last column stands for every class beyond those that the job names.
    highest = max(int(probe.source.labels.max()), objective.highest_class)
    head = Head(classes=highest + 2)
    probe.adapter.head = head
    probe.output_shape = head.logits(output).shape[1:]
    check_classes(probe.output_shape[0], probe.source, is_binary=False)


def restricted(heads: list[Head], probe: Probe, output: object) -> list[Head]:
    """Those that have the logits which the data keeps, with those alone."""
    kept = probe.source.kept_logits
    if not kept:
        return heads
    columns = torch.tensor(kept, device=probe.pair.device)
    parts = [(head, head.part(output)) for head in heads]
    wide = [
        head for head, part in parts if getattr(part, "ndim", 0) == 2 and part.shape[1] > max(kept)
    ]
    if not wide:
        raise InputError(
            f"the folders name class {max(kept)}, for which the model has no logit; if it has one "
            "for each folder, give --logits sorted"
        )
    return [head._replace(kept=columns) for head in wide]


def read_logits(probe: Probe, output: object, rows: int, has_labels: bool) -> None:
    finder = probe.finder()
    all_heads = restricted(finder.heads(output), probe, output)
    heads = finder.candidates(all_heads, output)
    head = finder.best(heads) if len(heads) > 1 and has_labels else heads[0]
    if head.lone == "logit":
        finder.check_not_logarithms(head)
    probe.adapter.head = head
    if len(all_heads) > 1 or head.lone:
        probe.choice = str(head)
    probe.output_shape = check_logits(head.logits(output), rows).shape[1:]
    check_classes(probe.output_shape[0], probe.source, is_binary=head.lone is not None)
    probe.source.check_class_count(probe.output_shape[0])


def read_other_output(probe: Probe, output: object, rows: int) -> None:
    """Of a model that is no classifier."""
    head = plain_head(output) or among_several(probe, output)
    probe.adapter.head = head
    part = head.part(output)
    if isinstance(part, Tensor) and not part.is_floating_point():
        raise InputError(
            f"the model returns {part.dtype}; return its floating-point outputs, from before "
            "any argmax or threshold"
        )
    check_logits(head.logits(output), rows)
    probe.output_shape = part.shape[1:]


@torch.no_grad()
def find_interface(
    probe: Probe, objective: Objective, has_labels: bool, access: str = "gradients"
) -> None:
    """Sets up the adapter. Among several outputs, the labels say which is the logits."""
    adapter = probe.adapter
    device = probe.pair.device
    states = generator_states(device)
    output = first_output(probe)
    has_moved_a_generator = generator_states(device) != states
    rows = min(probe.rows, 2)
    needs_scores = access not in ("labels", "none") or isinstance(objective, TopK | Margin)
    if not objective.has_classes:
        read_other_output(probe, output, rows)
    elif are_class_numbers(probe, output, rows, labels_only=not needs_scores):
        if isinstance(objective, TopK | Margin):
            raise InputError("the model returns class numbers, and top and margin need logits")
        if needs_scores:
            raise InputError(
                "the model returns class numbers, not logits",
                in_python='`evaluate` takes that with access="labels"',
                on_command_line="`robfast evaluate` takes that with --access labels",
            )
        read_class_numbers(probe, output, objective)
    else:
        read_logits(probe, output, rows, has_labels)
        if access == "labels":
            adapter.head = adapter.head._replace(classes=probe.output_shape[0])
    probe.first_logits = thinned(adapter.head.logits(output)).to(probe.pair.device)
    if rows == 1:
        probe.first_logits = torch.cat([probe.first_logits, probe.logits(probe.pair[1:])])
    with NoiseWatch() as watch:
        try:
            probe.generators |= drawn_by(lambda: probe.logits(probe.pair[:1]), device)
        except FAILURES:  # a `squeeze()` in the model drops the axis of a batch of one
            adapter.pairs_lone_images = True
            probe.generators |= drawn_by(lambda: probe.output(probe.pair), device)
    probe.may_draw_noise = watch.has_drawn or has_moved_a_generator

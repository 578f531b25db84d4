"""Finds out, on two images, how the model is to be called and what it returns."""

import math

import torch
from torch import Tensor

from robfast.core import limits
from robfast.core.errors import InputError, first_line
from robfast.core.objective import Objective
from robfast.core.randomness import drawn_by
from robfast.core.record import Passes
from robfast.core.threat import Threat
from robfast.data.sources import Source, TensorSource
from robfast.model.adapter import Adapter
from robfast.model.borrowing import tensors_of
from robfast.model.heads import Head, HeadFinder, heads_of, plain_head

FAILURES = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)  # on a wrong input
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
        self.output_shape = torch.Size()  # for one image
        self.choice: str | None = None  # what is taken as the logits, unless that is plain

    def output(self, batch: Tensor) -> object:
        self.passes.add(len(batch))
        with torch.no_grad():
            return self.adapter.output(batch.to(self.pair.device, copy=True))

    def logits(self, images: Tensor) -> Tensor:
        parts = []
        for batch in torch.split(images, self.rows):
            logits = self.adapter.head.logits(self.output(batch))
            parts.append(thinned(check_logits(logits, len(batch))))
        return torch.cat(parts).to(self.pair.device)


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
            with torch.no_grad():
                output = adapter.model(model_input)
        except FAILURES as error:
            failures.append(error)
            continue
        adapter.copies_input = model_input._version != version
        if probe.rows == 1:  # so that the count of passes does not depend on the batch size
            probe.output(probe.pair[1:])
        return output
    # The failure that tells most is the one in the weights' type, or else in float32.
    failure = failures[-1] if weight_types else failures[0]
    shape = tuple(batch.shape[1:])
    is_channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
    hint = "; put the channels first" if is_channels_last else ""
    raise InputError(
        f"the model failed on images of shape {shape}: {first_line(failure)}{hint}"
    ) from failure


def are_class_numbers(output: object, rows: int, source: Source) -> bool:
    """With two classes, one floating-point number is a logit or a probability."""
    part = Head().part(output)
    if not isinstance(part, Tensor) or part.numel() != rows:
        return False
    if not part.is_floating_point():
        return True
    are_whole = not part.frac().any()
    return are_whole and int(source.labels.max()) > 1


def among_several(probe: Probe, output: object, rows: int) -> Head:
    """The logits, for a loss of the caller's own, if the labels are classes that tell which."""
    labels = probe.source.annotations
    if labels is None or labels.ndim > 1 or labels.is_floating_point():
        raise InputError(
            f"the model returns a {type(output).__name__}; return the tensor that you mean alone, "
            "or under the key 'logits'"
        )
    source = TensorSource(probe.source.whole(), labels, probe.source.bounds)
    finder = HeadFinder(probe.output, source, probe.threat, rows)
    heads = finder.candidates(heads_of(output, rows), output)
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
    finder = HeadFinder(probe.output, probe.source, probe.threat, rows)
    all_heads = restricted(heads_of(output, rows), probe, output)
    heads = finder.candidates(all_heads, output)
    head = finder.best(heads) if len(heads) > 1 and has_labels else heads[0]
    probe.adapter.head = head
    if len(all_heads) > 1 or head.lone:
        probe.choice = str(head)
    probe.output_shape = check_logits(head.logits(output), rows).shape[1:]
    check_classes(probe.output_shape[0], probe.source, is_binary=head.lone is not None)


def read_other_output(probe: Probe, output: object, rows: int) -> None:
    """Of a model that is no classifier."""
    head = plain_head(output) or among_several(probe, output, rows)
    probe.adapter.head = head
    part = head.part(output)
    if isinstance(part, Tensor) and not part.is_floating_point():
        raise InputError(
            f"the model returns {part.dtype}; return its floating-point outputs, from before "
            "any argmax or threshold"
        )
    check_logits(head.logits(output), rows)
    probe.output_shape = part.shape[1:]


def find_interface(
    probe: Probe, objective: Objective, has_labels: bool, labels_only: bool = False
) -> None:
    """Sets up the adapter. Among several outputs, the labels say which is the logits."""
    adapter = probe.adapter
    output = first_output(probe)
    rows = min(probe.rows, 2)
    if not objective.has_classes:
        read_other_output(probe, output, rows)
    elif are_class_numbers(output, rows, probe.source):
        if not labels_only:
            raise InputError(
                "the model returns class numbers, not logits",
                in_python='`evaluate` takes that with access="labels"',
                on_command_line="`robfast evaluate` takes that with --access labels",
            )
        read_class_numbers(probe, output, objective)
    else:
        read_logits(probe, output, rows, has_labels)
        if labels_only:
            adapter.head = adapter.head._replace(classes=probe.output_shape[0])
    try:
        probe.generators |= drawn_by(lambda: probe.logits(probe.pair[:1]), probe.pair.device)
    except FAILURES:  # a `squeeze()` in the model drops the axis of a batch of one
        adapter.pairs_lone_images = True
        probe.generators |= drawn_by(lambda: probe.output(probe.pair), probe.pair.device)

"""Finds out, on two images, how the model is to be called and what it returns."""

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

FAILURES = RuntimeError, ValueError, TypeError, IndexError, AssertionError  # on a wrong input
OTHER_TYPES = torch.float64, torch.float16, torch.bfloat16


def check_logits(logits: object, rows: int) -> Tensor:
    if not isinstance(logits, Tensor):
        raise InputError(f"the model must return a tensor of logits, not {type(logits).__name__}")
    if logits.ndim != 2 or len(logits) != rows or not logits.is_floating_point():
        hint = '; for maps of logits, use task="segmentation" (--task)' * (logits.ndim == 4)
        raise InputError(
            f"the model must return floating-point logits of shape ({rows}, classes) for {rows} "
            f"images, not {logits.dtype} of shape {tuple(logits.shape)}{hint}"
        )
    return logits


def thinned(outputs: Tensor) -> Tensor:
    """Enough of a large output to compare it. A copy, since a model may reuse its buffer."""
    return outputs[:, :: -(-outputs.shape[1] // limits.CLASSES)].clone()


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
        self.adapter, self.source, self.threat, self.rows = adapter, source, threat, rows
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
        batches, head = torch.split(images, self.rows), self.adapter.head
        return torch.cat(
            [thinned(check_logits(head.logits(self.output(b)), len(b))) for b in batches]
        ).to(self.pair.device)


def first_output(probe: Probe) -> object:
    """Sets the type of the input, and whether the model writes to it."""
    adapter, batch, failures = probe.adapter, probe.pair[: probe.rows], []
    weights = [t.dtype for t in tensors_of(adapter.model) if t.is_floating_point()]
    for adapter.dtype in dict.fromkeys([torch.float32, *(weights or OTHER_TYPES)]):
        given = adapter.prepared(batch).clone()
        probe.passes.add(len(batch))
        try:
            with torch.no_grad():
                version, output = given._version, adapter.model(given)
        except FAILURES as error:
            failures.append(error)
            continue
        adapter.copies_input = given._version != version
        if probe.rows == 1:  # so that the count of passes does not depend on the batch size
            probe.output(probe.pair[1:])
        return output
    failure, shape = failures[-1 if weights else 0], tuple(batch.shape[1:])
    is_channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
    hint = "; put the channels first" if is_channels_last else ""
    raise InputError(
        f"the model failed on images of shape {shape}: {first_line(failure)}{hint}"
    ) from failure


def are_class_numbers(output: object, rows: int, source: Source) -> bool:
    """With two classes, one floating-point number is a logit or a probability."""
    if not (isinstance(part := Head().part(output), Tensor) and part.numel() == rows):
        return False
    return not part.is_floating_point() or bool(not part.frac().any() and source.labels.max() > 1)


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
    return Head((finder.best(heads) if len(heads) > 1 else heads[0]).place, has_classes=False)


def find_interface(
    probe: Probe, objective: Objective, has_labels: bool, labels_only: bool = False
) -> None:
    """Sets up the adapter. Among several outputs, the labels say which is the logits."""
    adapter, output, rows = probe.adapter, first_output(probe), min(probe.rows, 2)
    if objective.has_classes and are_class_numbers(output, rows, probe.source):
        if not labels_only:
            raise InputError(
                "the model returns class numbers, not logits; `evaluate` takes that with "
                'access="labels" (--access)'
            )
        # The last column stands for every class beyond those that the job names.
        highest = max(int(probe.source.labels.max()), objective.highest_class)
        adapter.head = Head(classes=highest + 2)
        probe.output_shape = adapter.head.logits(output).shape[1:]
        check_classes(probe.output_shape[0], probe.source, False)
    elif objective.has_classes:
        finder = HeadFinder(probe.output, probe.source, probe.threat, rows)
        heads = finder.candidates(found := heads_of(output, rows), output)
        adapter.head = head = finder.best(heads) if len(heads) > 1 and has_labels else heads[0]
        probe.choice = str(head) if len(found) > 1 or head.lone else None
        probe.output_shape = check_logits(head.logits(output), rows).shape[1:]
        check_classes(probe.output_shape[0], probe.source, head.lone is not None)
        if labels_only:
            adapter.head = head._replace(classes=probe.output_shape[0])
    else:
        adapter.head = head = plain_head(output) or among_several(probe, output, rows)
        if isinstance(part := head.part(output), Tensor) and not part.is_floating_point():
            raise InputError(
                f"the model returns {part.dtype}; return its floating-point outputs, from before "
                "any argmax or threshold"
            )
        check_logits(head.logits(output), rows)
        probe.output_shape = head.part(output).shape[1:]
    try:
        probe.generators |= drawn_by(lambda: probe.logits(probe.pair[:1]), probe.pair.device)
    except FAILURES:  # a `squeeze()` in the model drops the axis of a batch of one
        adapter.pairs_lone_images = True
        probe.generators |= drawn_by(lambda: probe.output(probe.pair), probe.pair.device)

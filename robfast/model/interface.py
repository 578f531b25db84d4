"""Finds out, on two images, how the model is to be called."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from robfast.core.errors import InputError, first_line
from robfast.core.settings import Normalisation
from robfast.core.verdict import Model
from robfast.data.sources import Source
from robfast.model.adapter import Adapter, Normalise
from robfast.model.borrowing import borrowed, on_device, tensors_of, unwrapped
from robfast.model.heads import HeadFinder, heads_of
from robfast.model.outputs import check_classes, check_logits

FAILURES = RuntimeError, ValueError, TypeError, IndexError, AssertionError  # on a wrong input
OTHER_TYPES = torch.float64, torch.float16, torch.bfloat16


@dataclass
class Probe:
    """Calls the model on a few images, and counts the passes."""

    adapter: Adapter
    pair: Tensor  # the first two images, on the model's device
    rows: int  # in a batch
    forwards: int = 0
    backwards: int = 0
    choice: str | None = None  # what is taken as the logits, unless that is plain

    def output(self, batch: Tensor) -> object:
        self.forwards += len(batch)
        with torch.no_grad():
            return self.adapter.output(batch.clone())

    def logits(self, images: Tensor) -> Tensor:
        batches, head = torch.split(images, self.rows), self.adapter.head
        # Cloned, since a model may return the same buffer every time.
        return torch.cat(
            [check_logits(head.logits(self.output(b)), len(b)).clone() for b in batches]
        )


def first_output(probe: Probe) -> object:
    """Sets the type of the input, and whether the model writes to it."""
    adapter, batch, failures = probe.adapter, probe.pair[: probe.rows], []
    weights = [t.dtype for t in tensors_of(adapter.model) if t.is_floating_point()]
    for adapter.dtype in dict.fromkeys([torch.float32, *(weights or OTHER_TYPES)]):
        given, probe.forwards = adapter.prepared(batch).clone(), probe.forwards + len(batch)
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


def find_logits(probe: Probe, source: Source, has_labels: bool) -> int:
    """Sets the adapter's head, and returns the number of classes."""
    output, rows = first_output(probe), min(probe.rows, 2)
    finder = HeadFinder(lambda images: probe.output(images.to(probe.pair.device)), source, rows)
    heads = finder.candidates(found := heads_of(output, rows), output)
    head = finder.best(heads) if len(heads) > 1 and has_labels else heads[0]
    logits = check_logits(head.logits(output), rows)
    probe.adapter.head = head
    probe.choice = str(head) if len(found) > 1 or head.lone else None
    return logits.shape[1]


def takes_lone_images(probe: Probe) -> bool:
    """A `squeeze()` in the model drops the axis of a batch of one."""
    try:
        probe.logits(probe.pair[:1])
    except FAILURES:
        return False
    return True


@contextmanager
def adapted(
    model: Model,
    source: Source,
    device: torch.device,
    normalisation: Normalisation | None,
    rows: int = 3,
    has_labels: bool = True,
) -> Iterator[tuple[Probe, int]]:
    """Borrows the model. Yields a probe, whose adapter is ready, and the number of classes."""
    if not callable(model):
        raise InputError(f"the model must be a module or a function, not {type(model).__name__}")
    if normalisation and not {*map(len, normalisation)} <= {1, source.shape[0]}:
        raise InputError(
            f"mean and std need one value, or one for each of the images' {source.shape[0]} "
            f"channels, not {len(normalisation.mean)} and {len(normalisation.std)}"
        )
    with borrowed(model := unwrapped(model), device) as borrowing_callees:
        normalise = normalisation and Normalise(*normalisation).to(device)
        adapter = Adapter(on_device(model, device), normalise)
        probe = Probe(adapter, source.read([0, min(len(source) - 1, 1)]).to(device), rows)
        with borrowing_callees():
            classes = find_logits(probe, source, has_labels)
        check_classes(classes, source, adapter.head.lone is not None)
        adapter.pairs_lone_images = not takes_lone_images(probe)
        yield probe, classes

"""What a peer would take if it paid only for its model passes, made in a bare loop."""

from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from benchmarks.bare import bare_loop
from robfast.core.timing import timings


class PassTimes(NamedTuple):
    """Seconds per image."""

    forward: float
    gradient: float  # with its forward pass

    def charge(self, forwards, backwards):
        return (forwards - backwards) * self.forward + backwards * self.gradient


def pass_times(model, images, batch_sizes, repeats=2):
    """Of the model as given, with torch's own flags. Each pass has its fastest batch size."""
    device = next(model.parameters()).device

    def seconds(size, backwards):
        batch = images[torch.arange(size) % len(images)].to(device)
        work = partial(bare_loop, model, batch, size, backwards)
        return median(timings(work, device, repeats)) / size

    return PassTimes(
        forward=min(seconds(size, backwards=0) for size in batch_sizes),
        gradient=min(seconds(size, backwards=size) for size in batch_sizes),
    )

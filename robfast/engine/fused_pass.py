"""A search pass through a fused network, in NumPy. On a small model, torch's calls and autograd
around the pass would cost more than the pass."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from robfast.core.losses import Loss, targeted_margin
from robfast.kernels.cpu.network import Floats, Network
from robfast.model.passes import Losses


def fused_pass(
    network: Network,
    pool: Floats,
    table: NDArray[np.int64],
    groups: Sequence[tuple[Loss, int]],
    widths: Floats | None,
) -> tuple[Floats, Floats, Floats | None]:
    """Logits and losses of the scheduler's batch, and the gradient if there are `widths`."""
    rows, labels, targets, _ = table
    if widths is None:
        logits = network.forward(pool, rows)
    else:
        logits, pullback = network.with_pullback(pool, widths, rows)
    if len(groups) == 1 and groups[0][0] is targeted_margin:
        each = np.arange(len(rows))
        slopes = np.zeros(logits.shape, np.float32)
        with np.errstate(all="ignore"):
            losses = logits[each, targets] - logits[each, labels]
        slopes[each, targets] = 1
        slopes[each, labels] = -1
    else:
        climbed = Losses(groups, torch.from_numpy(labels), torch.from_numpy(targets))
        if widths is None:
            return logits, climbed.values(torch.from_numpy(logits)).numpy(), None
        losses, slopes = (t.numpy() for t in climbed.with_slopes(torch.from_numpy(logits)))
    return logits, losses, None if widths is None else pullback(slopes)

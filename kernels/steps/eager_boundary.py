"""FAB's moves: onto the plane where the linearised loss is 0, and back towards the clean image."""

from collections.abc import Callable

import torch
from torch import Tensor

from robfast._core import Flag, Measure, Move, Norm, Plane, Stat
from robfast.kernels.steps.eager_rows import Rows
from robfast.kernels.steps.eager_threshold import (
    L1_PLANE,
    L2_PLANE,
    LARGEST_PULL,
    LEAST_PEAK,
    LINF_PLANE,
    fit,
    peak_of,
    total,
)
from robfast.kernels.table import COLUMNS, column

LEAST_LOSS, LEAST_MOVE = 1e-20, 1e-8
DUALS = {Norm.LINF: Norm.L1, Norm.L2: Norm.L2, Norm.L1: Norm.LINF}
FITS = {Norm.LINF: LINF_PLANE, Norm.L2: L2_PLANE, Norm.L1: L1_PLANE}
LENGTHS: dict[Norm, Callable[[Tensor], Tensor]] = {
    Norm.LINF: peak_of,
    Norm.L2: lambda x: total(x.double().square()).sqrt(),
    Norm.L1: lambda x: total(x.abs()),
}


def norm_of(x: Tensor, norm: Norm) -> Tensor:
    return LENGTHS[norm](x).float()


def linearise(rows: Rows, gradient: Tensor, norm: Norm) -> Tensor:
    """The nearer plane has the longer normal, in the dual norm."""
    loss, g = rows.field("loss"), gradient.index_select(0, rows.field("row")[:, 0])
    normal = -torch.where(loss.abs() < LEAST_LOSS, -LEAST_LOSS, loss).reciprocal() * g
    normal = normal.nan_to_num(0).clamp(-LARGEST_PULL, LARGEST_PULL)
    for part, at in rows.having(Flag.NEAREST):
        known = part.read(Plane.GRADIENT)
        is_nearer = norm_of(normal[at], DUALS[norm]) > norm_of(known, DUALS[norm])
        normal[at] = normal[at].where(is_nearer, known)
    rows.write(Plane.GRADIENT, normal)
    return normal


def shortest(rows: Rows, x: Tensor, w: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    """The shortest move d from x, within the pixel range, with ⟨w, d⟩ = residual."""
    way = w.where(residual >= 0, -w)
    return fit(FITS[norm], w, rows.room(x, way), residual.abs()).copysign(way)


def carry_out(rows: Rows, gradient: Tensor, move: Move, norm: Norm) -> Tensor:
    """`size` is the overshoot, and `inertia` the most that the clean image's move may weigh."""
    x, clean, size = rows.read(Plane.POINT), rows.read(Plane.CLEAN), rows.field("size")
    stats = x.new_zeros(len(x), COLUMNS)
    if move == Move.SHRINK:
        rows.write(Plane.POINT, rows.clip(clean + size * (x - clean)))
        return stats
    normal = linearise(rows, gradient, norm)
    if move == Move.LINEARISE:
        return stats
    residual = peak_of(normal).clamp(min=LEAST_PEAK).reciprocal()
    w = residual * normal
    risen = total(w * (x - clean)).float()
    near = shortest(rows, x, w, residual, norm)
    far = shortest(rows, clean, w, residual + risen, norm)
    from_point, from_clean = (norm_of(d, norm).clamp(min=LEAST_MOVE) for d in (near, far))
    weight = (from_point / (from_point + from_clean)).minimum(rows.field("inertia"))
    new = rows.clip((1 - weight) * (x + size * near) + weight * (clean + size * far))
    rows.write(Plane.POINT, new)
    rows.write(Plane.PROBE, new)
    stats[:, Stat.GAIN] = (total(w * (new - clean)) - risen)[:, 0]
    stats[:, column(Measure.LENGTH)] = norm_of(new - clean, norm)[:, 0]
    return stats

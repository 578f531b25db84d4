"""The Diversity Index of a search's last points (Yamamura et al., ICML 2022)."""

import torch
from torch import Tensor

WINDOW = 10
ROWS_AT_ONCE = 256  # each has a graph for every distance


def diversity_index(distances: Tensor, diameter: Tensor) -> Tensor:
    """One minus the mean clustering coefficient, averaged over thresholds from 0 to `diameter`.

    `distances` is [row, point, point]. The graph changes only where the threshold passes one of
    them, so the integral is a sum."""
    first, second = torch.triu_indices(
        distances.shape[1], distances.shape[1], 1, device=distances.device
    )
    thresholds = distances[:, first, second].sort().values
    ends = torch.cat([thresholds, diameter[:, None]], 1).minimum(diameter[:, None])
    joined = (distances[:, None] <= thresholds[:, :, None, None]).to(distances.dtype)
    joined.diagonal(dim1=2, dim2=3).zero_()
    neighbours, closed = joined.sum(3), (joined @ joined * joined).sum(3)
    clustering = (closed / (neighbours * (neighbours - 1)).clamp(min=1)).mean(2)
    return 1 - (clustering * ends.diff()).sum(1) / diameter


class RecentPoints:
    """Each slot's last points, in a ring, and the distances between them."""

    def __init__(self, slots: int, length: int, device: torch.device) -> None:
        self.points = torch.empty(slots, WINDOW, length, device=device)
        self.distances = torch.zeros(slots, WINDOW, WINDOW, device="cpu")
        self.counts = torch.zeros(slots, dtype=torch.int64, device="cpu")

    def add(self, slots: Tensor, points: Tensor, diameter: Tensor) -> Tensor:
        """The index with these new points, or NaN where a run has had too few."""
        places = self.counts[slots] % WINDOW
        self.counts[slots] += 1
        self.points[slots, places] = points
        apart = self.points[slots].sub_(points[:, None]).norm(dim=2).cpu()
        self.distances[slots, places] = self.distances[slots, :, places] = apart
        parts = (torch.split(t, ROWS_AT_ONCE) for t in (self.distances[slots], diameter.cpu()))
        index = torch.cat(list(map(diversity_index, *parts)))
        return index.where(self.counts[slots] >= WINDOW, torch.nan)

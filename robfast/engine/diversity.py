"""The Diversity Index of a search's last points (Yamamura et al., ICML 2022)."""

import torch
from torch import Tensor

WINDOW = 10
ROWS_AT_ONCE = 256  # each has a graph for every distance


def diversity_index(distances: Tensor, diameter: Tensor) -> Tensor:
    """One minus the mean clustering coefficient, averaged over thresholds from 0 to `diameter`.

    `distances` is [row, point, point]. The graph changes only where the threshold passes one of
    them, so the integral is a sum."""
    count = distances.shape[1]
    first, second = torch.triu_indices(count, count, offset=1, device=distances.device)
    thresholds = distances[:, first, second].sort().values
    ends = torch.cat([thresholds, diameter[:, None]], 1).minimum(diameter[:, None])
    # [row, threshold, point, point]
    adjacency = (distances[:, None] <= thresholds[:, :, None, None]).to(distances.dtype)
    adjacency.diagonal(dim1=2, dim2=3).zero_()
    neighbours = adjacency.sum(3)
    joined_neighbours = ((adjacency @ adjacency) * adjacency).sum(3)
    pairs_of_neighbours = (neighbours * (neighbours - 1)).clamp(min=1)
    clustering = (joined_neighbours / pairs_of_neighbours).mean(2)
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
        new_distances = self.points[slots].sub_(points[:, None]).norm(dim=2).cpu()
        self.distances[slots, places] = new_distances
        self.distances[slots, :, places] = new_distances
        distance_chunks = torch.split(self.distances[slots], ROWS_AT_ONCE)
        diameter_chunks = torch.split(diameter.cpu(), ROWS_AT_ONCE)
        index = torch.cat(list(map(diversity_index, distance_chunks, diameter_chunks)))
        return index.where(self.counts[slots] >= WINDOW, torch.nan)

"""The nearest points to each query."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchkreg.reduction.dense import distances
from torchkreg.reduction.tiling import row_slices

TREE_COLUMNS = 16  # In more dimensions a k-d tree visits most points.
TREE_QUERIES = 2**6  # Building a tree costs about as much as scanning all points for this many.


class Neighbours:
    """Exact searches among `points` (n, D), without a graph, in memory linear in the queries and points."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.detach()
        self.suits_a_tree = points.is_cpu and points.shape[1] <= TREE_COLUMNS

    @cached_property
    def tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(self.points.numpy(), balanced_tree=False)

    def nearest(self, query: Tensor, k: int, apart: bool = False) -> tuple[Tensor, Tensor]:
        """The float64 distances (m, k) from `query` (m, D) to its `k` nearest points, rising, and their rows.

        With `apart`, a point that coincides with the query counts as infinitely far.
        """
        query, n = query.detach(), len(self.points)
        if self.suits_a_tree and not apart and len(query) >= TREE_QUERIES and k * k <= n:
            found = self.tree.query(query.numpy(), range(1, k + 1), workers=torch.get_num_threads())
            return torch.from_numpy(found[0]), torch.from_numpy(found[1])
        points = self.points.double()
        lengths, rows = (query.new_empty(len(query), k, dtype=kind) for kind in (torch.float64, torch.int64))
        for tile in row_slices(len(query), n, query.device):
            block = distances(query[tile], points)
            block = block.masked_fill_(block == 0, torch.inf) if apart else block
            lengths[tile], rows[tile] = block.min(1, keepdim=True) if k == 1 else block.topk(k, largest=False)
        return lengths, rows

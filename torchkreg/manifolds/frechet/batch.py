"""Broadcast points and weights as a list of rows, visited in blocks without expanding either."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# Rows that share their points get blocks of their own once they hold this many pairs.
_WORTH_SHARING = 2**14


class Batch:
    """The rows of `points` (..., n, *point_shape) against `weights` (..., n)."""

    def __init__(self, points: Tensor, weights: Tensor, point_ndim: int) -> None:
        leading = points.shape[: points.ndim - point_ndim - 1]
        self.shape = torch.broadcast_shapes(leading, weights.shape[:-1])
        self.size, self.count = math.prod(self.shape), weights.shape[-1]
        self.points = points.reshape(math.prod(leading), *points.shape[len(leading) :])
        self.weights = weights.reshape(-1, self.count)
        self.point_rows, self.weight_rows = (
            torch.arange(math.prod(shape), device=points.device).reshape(shape).expand(self.shape).flatten()
            for shape in (leading, weights.shape[:-1])
        )
        run = 1
        for own, full in zip(reversed((1,) * len(self.shape) + leading), reversed(self.shape), strict=False):
            if own != 1:
                break
            run *= full
        self.shared = run == self.size or run * self.count >= _WORTH_SHARING
        self.run = max(run if self.shared else self.size, 1)

    def blocks(self, pairs: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Blocks of about `pairs` pairs, or one row: rows, points (1 or b, n, ...) and weights (b, n)."""
        height = max(1, pairs // self.count)
        for first in range(0, self.size, self.run):
            for start in range(first, first + self.run, height):
                rows = slice(start, min(start + height, first + self.run))
                weights = self.weights[rows if len(self.weights) == self.size else self.weight_rows[rows]]
                yield rows, self.points[self.point_index(rows)], weights

    def point_index(self, rows: slice) -> Tensor:
        """Which sets of points a block uses."""
        return self.point_rows[rows][:1] if self.shared else self.point_rows[rows]

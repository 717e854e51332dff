"""Choose how to fit the local lines, and keep that accurate."""

from collections.abc import Iterator
from copy import copy
from typing import Self

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.core.statistics import column_means
from torchkreg.core.tracing import is_concrete
from torchkreg.estimators.local_linear import moments, weights
from torchkreg.estimators.local_linear.regressors import Regressors, regressors_of
from torchkreg.reduction import Support

RIDGE = 0.01  # In squared bandwidths.
MOMENT_COLUMNS, MOMENT_WIDTH, MOMENT_ELEMENTS = 128, 48, 2**25
CHUNK_ELEMENTS = 2**23

# Moments about a point r bandwidths away lose a factor r² of float64's precision: (r, CG's tolerance).
ACCURACY = {torch.float64: (3e2, 1e-12), torch.float32: (1e4, 1e-7)}
ROUGH_ACCURACY = (1e5, 1e-4)


class LocalLinear:
    """Local linear fits against one support, at any bandwidth.

    All ranks take their moments about the same point, so that those merge as means do.
    """

    def __init__(self, support: Support) -> None:
        self.support, self.wide, ranks = support, support.double(), support.ranks
        if ranks.size > 1 and (width := support.points.shape[-1]) > MOMENT_WIDTH:
            raise ValueError(
                f"with degree=1, a sharded embedding may have {MOMENT_WIDTH} columns at most; got {width}"
            )
        self.reach, self.tolerance = ACCURACY[support.points.dtype]
        centre, self.origin = (ranks.broadcast(column_means(t)) for t in (self.wide.points, self.wide.values))
        self.regressors = (
            regressors_of(support.points, centre) if ranks.size == 1 else Regressors(centre, None)
        )
        self.points = self.regressors(support.points)

    def accurate_to(self, rough: bool) -> Self:
        """These fits, or `rough` ones that are good enough to rank bandwidths."""
        if not rough:
            return self
        other = copy(self)
        other.reach, other.tolerance = ROUGH_ACCURACY
        return other

    def weights(self, query: Tensor, kernel_weights: Tensor, bandwidth: Tensor) -> Tensor:
        """The estimate's own weights (..., m, n), which sum to 1 and may be negative."""
        ridge = RIDGE * bandwidth**2
        return weights.tilted(kernel_weights, self.regressors(query), self.points, ridge, self.tolerance)

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        """The estimate (..., m, C). The arguments are those of `Support.mean`."""
        width, values = self.points.shape[-1], self.wide.values
        columns = moments.column_count(width, values.shape[-1])
        fits = columns <= MOMENT_COLUMNS or columns * self.points[..., 0].numel() <= MOMENT_ELEMENTS
        if (width > MOMENT_WIDTH or not fits) and self.support.ranks.size == 1:

            def combine(part: Tensor, kernel_weights: Tensor) -> Tensor:
                return self.weights(part, kernel_weights, bandwidth) @ (values - self.origin)

            mean = self.support.map_weights(combine, query, bandwidth, kernel, query_groups, validate)
        else:
            mean = self._from_moments(query.double(), bandwidth, kernel, query_groups, validate, columns)
        return (mean + self.origin).to(query.dtype)

    def _from_moments(
        self,
        query: Tensor,
        bandwidth: Tensor,
        kernel: Kernel,
        groups: Tensor | None,
        validate: bool,
        columns: int,
    ) -> Tensor:
        def means(support: Support, rows: Tensor | slice) -> Tensor:
            row_groups = None if groups is None else groups[..., rows]
            return support.mean(query[..., rows, :], bandwidth, kernel, row_groups, validate)

        def with_moments(anchor: Tensor | float) -> Support:
            return self.wide.with_values(
                moments.columns(self.points - anchor, self.wide.values - self.origin)
            )

        def fit(support: Support, rows: Tensor | slice, anchor: Tensor | float) -> Tensor:
            at = self.regressors(query[..., rows, :]) - anchor
            return moments.intercept(means(support, rows), at, RIDGE * bandwidth**2)

        step = CHUNK_ELEMENTS // columns
        reads_values = is_concrete() and (validate or query.is_cpu) and query.numel() > 0
        if not reads_values or self._radius() <= self.reach * bandwidth:
            support = self.support.derived("moments", lambda: with_moments(0))
            if not is_concrete() or query.shape[-2] <= step:
                return fit(support, slice(None), 0)
            starts = range(0, query.shape[-2], step)
            return torch.cat([fit(support, slice(start, start + step), 0) for start in starts], -2)
        # The moments must be taken about a point near each query's own neighbours.
        with torch.no_grad():
            centres = means(self.wide.with_values(self.points), slice(None)).nan_to_num(0.0)
        order, parts = [], []
        for rows in _clusters(centres, self.reach * bandwidth.item(), step):
            anchor = centres[..., rows, :].mean(-2, keepdim=True)
            order.append(rows)
            parts.append(fit(with_moments(anchor), rows, anchor))
        return torch.cat(parts, -2)[..., torch.cat(order).argsort(), :]

    def _radius(self) -> Tensor:
        ranks = self.support.ranks
        return self.support.derived("radius", lambda: ranks.largest(self.points.detach().norm(dim=-1).max()))


def _clusters(centres: Tensor, radius: float, size: int) -> Iterator[Tensor]:
    """Split the rows of `centres` (..., m, r) until none exceeds `size` rows or, in any batch, `radius`."""
    flat = centres.movedim(-2, 0).flatten(1)
    pending = [torch.arange(len(flat), device=flat.device)]
    while pending:
        rows = pending.pop()
        low, high = flat[rows].aminmax(dim=0)
        extent, axis = (high - low).max(0)
        below = flat[rows, axis] < low[axis] + extent / 2
        if extent > radius and below.any():
            pending += [rows[below], rows[~below]]
        else:
            yield from rows.split(size)

"""The kernel matrix, as the solvers see it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.core.ranks import ONE_PROCESS, Ranks
from torchkreg.core.statistics import column_means
from torchkreg.core.tracing import is_concrete
from torchkreg.reduction import Support
from torchkreg.reduction.dense import LogKernel
from torchkreg.reduction.tiling import TILE_ELEMENTS, row_slices

# Smaller entries change nothing, and their products would be denormals, which stall a factorisation.
LEAST_LOG = -120.0


def from_logs(logs: Tensor) -> Tensor:
    """K from log K, which may be overwritten."""
    shared = logs.requires_grad or not is_concrete()
    return (logs.clamp_min(LEAST_LOG) if shared else logs.clamp_min_(LEAST_LOG)).exp_()


def mean_of(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else sum(terms[1:], terms[0]) / len(terms)


def kernel_matrix(query: Tensor, points: Tensor, bandwidth: Tensor, kernel: Kernel, **options: Any) -> Tensor:
    """The float64 K (..., m, n), differentiable. The `options` are those of `LogKernel`."""
    pairs = zip(kernel.split(query), kernel.split(points), strict=True)
    return mean_of(
        [
            from_logs(LogKernel(part, bandwidth, term, **options).in_tiles(rows))
            for (term, rows), (_, part) in pairs
        ]
    )


def kernel_sum(query: Tensor, support: Support, bandwidth: Tensor, kernel: Kernel) -> Tensor:
    """Σ_j K(query_i, point_j) value_j as (..., m, C), differentiable, in linear memory."""
    if kernel.terms:

        def split() -> list[Support]:
            options: dict[str, Any] = {
                "loop": support.loop,
                "cached": support.cache is not None,
                "ranks": support.ranks,
            }
            return [
                Support(part.contiguous(), support.values, **options)
                for _, part in kernel.split(support.points)
            ]

        pairs = zip(kernel.split(query), support.derived("terms", split, kernel), strict=True)
        return mean_of([kernel_sum(rows.contiguous(), part, bandwidth, term) for (term, rows), part in pairs])
    small = query.numel() // query.shape[-1] * support.points.numel() <= TILE_ELEMENTS["cpu"]
    if small and support.loop is None and support.ranks.size == 1 and query.is_cpu and query.numel():
        return kernel_matrix(query, support.points, bandwidth, kernel).to(query.dtype) @ support.values
    mean, log_mass = support.average(query, bandwidth, kernel)
    return mean * log_mass.exp().to(mean.dtype)[..., None]


def across(function: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    """Apply a map of columns (n, C) to a whole batch (..., n, C) in one call."""
    result = function(vectors.movedim(-2, 0).flatten(1))
    return result.unflatten(1, (*vectors.shape[:-2], -1)).movedim(0, -2)


@dataclass(eq=False)
class KernelOperator:
    """K among float64 `points` (n, D), at a scalar float64 `bandwidth`. Solvers know K by its methods alone.

    With several `ranks`, the points are this rank's rows, and so are those of every vector.
    """

    points: Tensor
    bandwidth: Tensor
    kernel: Kernel
    loop: str | None = None
    ranks: Ranks = ONE_PROCESS

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """What K is differentiable in."""
        return self.points, self.bandwidth

    def with_tensors(self, points: Tensor, bandwidth: Tensor) -> Self:
        return replace(self, points=points, bandwidth=bandwidth)

    @cached_property
    def diagonal(self) -> float:
        """K between a point and itself."""
        return self.kernel.log_profile(self.points.new_zeros(())).exp().item()

    @property
    def screens(self) -> bool:
        """Whether a point's neighbours leave farther points little to add, unlike the Gaussian's."""
        return self.kernel.log_profile is not gaussian or bool(self.kernel.terms)

    # ---- Between any points

    def block(self, query: Tensor, points: Tensor) -> Tensor:
        """K (m, k) between `query` (m, D) and `points` (k, D), differentiable."""
        return kernel_matrix(query, points, self.bandwidth, self.kernel)

    @torch.no_grad()
    def fill(self, out: Tensor, query: Tensor, points: Tensor) -> Tensor:
        """`block` without a graph, written to `out` a tile at a time, which spares the large temporaries."""
        terms = [LogKernel(part, self.bandwidth, term) for term, part in self.kernel.split(points)]
        for rows in row_slices(len(query), 2 * len(points), query.device):
            first, *others = (
                term(part) for term, (_, part) in zip(terms, self.kernel.split(query[rows]), strict=True)
            )
            tile = torch.exp(first.clamp_min_(LEAST_LOG), out=out[rows])
            for logs in others:
                tile.add_(from_logs(logs))
        return out if len(terms) == 1 else out.div_(len(terms))

    def evaluate(self, query: Tensor, centres: Tensor, alpha: Tensor) -> Tensor:
        """`block(query, centres) @ alpha` for a batch (..., k, C), differentiable, in linear memory."""

        def product(vectors: Tensor) -> Tensor:
            return kernel_sum(query, Support(centres, vectors, loop=self.loop), self.bandwidth, self.kernel)

        return across(product, alpha)

    # ---- Among the rows of all ranks

    @cached_property
    def counts(self) -> list[int]:
        """How many rows each rank holds."""
        return self.ranks.counts(self.points)

    def total(self, partial: Tensor) -> Tensor:
        """A sum over all rows, from that over the rows held here."""
        return self.ranks.total(partial)

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        """The inner product (..., 1, C) of each pair of columns of (..., n, C)."""
        return self.total((a * b).sum(-2, keepdim=True))

    def apply(self, alpha: Tensor) -> Tensor:
        """K · `alpha` (..., n, C), differentiable."""
        everywhere = self.evaluate(self.ranks.gather(self.points, self.counts), self.points, alpha)
        return self.total(everywhere)[..., self.ranks.own(self.counts), :]

    def product(self, vectors: Tensor) -> Tensor:
        """K · vectors (n, C) for an iteration: no graph, one plan, and a rougher pass if they are float32."""
        exact, bandwidth = vectors.dtype == torch.float64, self.bandwidth.detach()
        support = (self._exact if exact else self._rough).with_values(vectors)
        # Each shard in turn is the queries of all, so that no rank holds more than two.
        for source, count in enumerate(self.counts):
            query = self.ranks.broadcast(support.points, source, count)
            total = self.total(kernel_sum(query, support, bandwidth, self.kernel))
            if source == self.ranks.rank:
                own = total
        return own

    @cached_property
    def _exact(self) -> Support:
        return Support(self.points.detach(), self.points[:, :0], loop=self.loop, cached=True)

    @cached_property
    def _rough(self) -> Support:
        points = (self.points.detach() - self.ranks.broadcast(column_means(self.points))).float()
        return Support(points, points[:, :0], loop=self.loop, cached=True)

"""The kernel matrix, as the solvers see it."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel
from torchkreg.core.tracing import is_concrete
from torchkreg.reduction import Support
from torchkreg.reduction.torch_loop import TILE_ELEMENTS, LogKernel, row_slices

# Smaller entries change nothing, and their products would be denormals, which stall a factorisation.
LEAST_LOG = -120.0


def matrix(query: Tensor, points: Tensor, bandwidth: Tensor, kernel: Kernel, wait: bool = True) -> Tensor:
    """K (..., m, n) in float64, differentiable. Without `wait`, nothing is read back from a GPU."""
    return from_logs(LogKernel(points, bandwidth, kernel, torch.float64, wait).in_tiles(query))


def from_logs(logs: Tensor) -> Tensor:
    """K from log K, which may be overwritten."""
    shared = logs.requires_grad or not is_concrete()
    return (logs.clamp_min(LEAST_LOG) if shared else logs.clamp_min_(LEAST_LOG)).exp_()


def fill(out: Tensor, query: Tensor, points: Tensor, bandwidth: Tensor, kernel: Kernel) -> Tensor:
    """Write K (m, n) to `out` a tile at a time, which spares the large temporaries. No graph."""
    with torch.no_grad():
        log_kernel = LogKernel(points, bandwidth, kernel, torch.float64)
        for rows in row_slices(len(query), 2 * log_kernel.elements_per_query, query.device):
            torch.exp(log_kernel(query[rows]).clamp_min_(LEAST_LOG), out=out[rows])
    return out


def kernel_sum(query: Tensor, support: Support, bandwidth: Tensor, kernel: Kernel) -> Tensor:
    """Σ_j K(query_i, point_j) value_j as (..., m, C), differentiable, in linear memory."""
    small = query.numel() // query.shape[-1] * support.points.numel() <= TILE_ELEMENTS["cpu"]
    if small and support.loop is None and query.is_cpu and query.numel():
        return matrix(query, support.points, bandwidth, kernel).to(query.dtype) @ support.values
    mean, log_mass = support.average(query, bandwidth, kernel)
    return mean * log_mass.exp().to(mean.dtype)[..., None]


def across(function: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    """Apply a map of columns (n, C) to a whole batch (..., n, C) in one call."""
    result = function(vectors.movedim(-2, 0).flatten(1))
    return result.unflatten(1, (*vectors.shape[:-2], -1)).movedim(0, -2)


class KernelOperator:
    """K among float64 `points` (n, D), at a scalar float64 `bandwidth`.

    The iterative solvers reach the kernel and sum over rows only through this object. To shard the rows
    across ranks, keep the local ones in `points` and override `product`, `total` and `gather`.
    """

    def __init__(self, points: Tensor, bandwidth: Tensor, kernel: Kernel, loop: str | None = None) -> None:
        self.points, self.bandwidth, self.kernel, self.loop = points, bandwidth, kernel, loop

    def product(self, vectors: Tensor) -> Tensor:
        """K · vectors, (n, C) to (n, C), without a graph. Float32 vectors ask for a quicker, rougher pass."""
        support = self._exact if vectors.dtype == torch.float64 else self._rough
        return kernel_sum(support.points, support.with_values(vectors), self.bandwidth.detach(), self.kernel)

    def total(self, partial: Tensor) -> Tensor:
        """A sum over all rows, from that over the rows held here."""
        return partial

    def gather(self, rows: Tensor) -> Tensor:
        """A few rows (k, ...) from each holder, joined in an order that all share. Their k may differ."""
        return rows

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        """The inner product (..., 1, C) of each pair of columns of (..., n, C)."""
        return self.total((a * b).sum(-2, keepdim=True))

    def columns(self, pivots: Tensor, out: Tensor) -> Tensor:
        """K between `pivots` (k, D) and the points, written to `out` (k, n)."""
        for rows in row_slices(len(self.points), 2 * max(pivots.shape), pivots.device):
            fill(out[:, rows], pivots, self.points[rows], self.bandwidth, self.kernel)
        return out

    @cached_property
    def _exact(self) -> Support:
        return self._support(self.points.detach())

    @cached_property
    def _rough(self) -> Support:
        return self._support((self.points - self.points.mean(0)).detach().float())

    def _support(self, points: Tensor) -> Support:
        return Support(points, points[:, :0], loop=self.loop, kept=True)

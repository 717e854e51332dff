"""Wide Gaussians in few dimensions: reduce onto a regular mesh, and from the mesh to the queries.

A Gaussian of width h is the convolution of two of width h/√2. The trapezoid rule on nodes δ apart gives
that integral with a relative error of 2·exp(−π²h²/2δ²) in each dimension, for every pair alike. Both
steps are ordinary reductions with positive weights, so the result keeps the stated error and its
gradients, and costs (m + n) · nodes rather than m · n.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from torchkreg.core.kernels import KERNELS, Kernel
from torchkreg.reduction.layout import origin_between

MAX_WIDTH = 4
LEAST_PAIRS = {"cpu": 2**25, "cuda": 2**34}  # Smaller jobs end before the choice would be made.
GAIN = 3  # The mesh must cut the pairs by this factor to repay its own steps.
SUBTRACTION_COST = 200  # Gathering and subtracting one pair takes about as long as this many fused pairs.
LARGEST_GROUP = 64  # A graph holds every subtracted pair, and must stay linear in the queries.
LOG_ERROR = {torch.float32: math.log(5e-8), torch.float64: math.log(1e-13)}


class Source(Protocol):
    """What a mesh needs of the `Support` that chooses it."""

    points: Tensor
    values: Tensor
    weights: Tensor | None
    groups: Tensor | None

    def derived(self, name: str, make: Callable[[], Any]) -> Any: ...

    def with_values(self, values: Tensor) -> Self: ...

    def direct_average(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class LeftOut:
    """The points of each query's own group: query i leaves out `order[start[i] : start[i] + count[i]]`."""

    order: Tensor  # (n,)
    start: Tensor  # (m,)
    count: Tensor  # (m,), and 0 where the group is `too_large`
    too_large: Tensor  # (m,) bool: subtracting would not pay


@dataclass(frozen=True)
class Mesh:
    nodes: Tensor  # (G, D)
    spacing: float
    left_out: LeftOut | None


def mesh_for(query: Tensor, support: Source, bandwidth: Tensor, query_groups: Tensor | None) -> Mesh | None:
    """The mesh for `query` (m, D) against an unbatched support, if it pays."""
    (m, width), n, dtype = query.shape, len(support.points), query.dtype
    most_nodes = m * n / (GAIN * (m + n))
    if width > MAX_WIDTH or m * n < LEAST_PAIRS.get(query.device.type, math.inf) or most_nodes < 10**width:
        return None
    h, exponent = bandwidth.item(), -LOG_ERROR[dtype]
    (low, high), (query_low, query_high) = support.derived("box", lambda: _box(support.points)), _box(query)
    # Each pair's integrand is centred between the two. Queries beyond `reach` are reduced directly.
    reach, margin = h * math.sqrt(2 * math.log(n)), h * math.sqrt(exponent / 2)
    low = low - (low - query_low).clamp(0, reach) / 2 - margin
    high = high + (query_high - high).clamp(0, reach) / 2 + margin
    # A spacing of four significant bits puts every node exactly on a float.
    fraction, power = math.frexp(h * math.pi / math.sqrt(2 * exponent))
    spacing = math.ldexp(math.floor(16 * fraction), power - 4)
    first, last = (low / spacing).floor(), (high / spacing).ceil()
    exact = torch.maximum(-first, last).max() * 16 * torch.finfo(dtype).eps < 1
    if not (exact and (last - first + 1).prod() <= most_nodes and spacing > 16 * torch.finfo(dtype).tiny):
        return None
    left_out = None if query_groups is None else _left_out(support, query_groups)
    if left_out is not None and 2 * left_out.too_large.sum() > m:
        return None
    axes = [
        torch.arange(a, b + 1, dtype=torch.float64)
        for a, b in zip(first.tolist(), last.tolist(), strict=True)
    ]
    return Mesh((torch.cartesian_prod(*axes).view(-1, width) * spacing).to(query), spacing, left_out)


def _box(points: Tensor) -> Tensor:
    return torch.stack([torch.stack(column.aminmax()) for column in points.detach().T], 1).cpu().double()


def _left_out(support: Source, query_groups: Tensor) -> LeftOut:
    assert support.groups is not None
    groups, order = support.derived("sorted groups", partial(support.groups.sort, stable=True))
    start, stop = (torch.searchsorted(groups, query_groups.contiguous(), right=end) for end in (False, True))
    too_large = stop - start > min(LARGEST_GROUP, max(1, len(groups) / (GAIN * SUBTRACTION_COST)))
    return LeftOut(order, start, (stop - start).masked_fill(too_large, 0), too_large)


def _own_sums(
    left_out: LeftOut, query: Tensor, support: Source, bandwidth: Tensor, log_mass: Tensor
) -> tuple[Tensor, Tensor]:
    """The share (m,) of each query's mass that its own group holds, and Σ share · values (m, C) over it."""
    shares, sums = torch.zeros_like(log_mass), log_mass.new_zeros(len(query), support.values.shape[1])
    for member in range(int(left_out.count.max())):
        rows = (left_out.count > member).nonzero()[:, 0]
        own = left_out.order[left_out.start[rows] + member]
        s = ((query[rows].double() - support.points[own]) / bandwidth).square().sum(1)
        share = (KERNELS["gaussian"].log_profile(s) - log_mass[rows]).exp()
        share = share if support.weights is None else share * support.weights[own]
        shares = shares.index_add(0, rows, share)
        sums = sums.index_add(0, rows, share[:, None] * support.values[own])
    return shares, sums


def average(
    mesh: Mesh,
    query: Tensor,
    support: Source,
    bandwidth: Tensor,
    query_groups: Tensor | None,
    new_source: Callable[[Tensor, Tensor, Tensor], Source],
) -> tuple[Tensor, Tensor]:
    """The mean (m, C) and float64 log mass (m,), as `Support.average` gives them."""
    gaussian, narrower = KERNELS["gaussian"], bandwidth / math.sqrt(2)
    origin = origin_between(*support.values.detach().aminmax(dim=0))
    # Rounding at the nodes then scales with the range.
    shifted = support.with_values(support.values - origin)
    node_means, node_log_mass = shifted.direct_average(mesh.nodes, narrower, gaussian, None)
    peak = node_log_mass.detach().max()
    coarse = new_source(mesh.nodes, node_means, (node_log_mass - peak).clamp_min(-200).exp())
    mean, log_mass = coarse.direct_average(query, narrower, gaussian, None)
    log_mass = log_mass + peak + query.shape[1] * (mesh.spacing / math.sqrt(math.pi / 2) / bandwidth).log()

    weights = None if support.weights is None else support.weights.double()
    trusted = log_mass >= (0 if weights is None else weights.detach().mean().log())
    if (
        left_out := mesh.left_out
    ) is not None:  # The mesh holds every point, so a query's own are subtracted.
        share, sums = _own_sums(
            left_out, query, shifted, bandwidth, log_mass.masked_fill(~trusted, torch.inf)
        )
        trusted = trusted & (share < 0.25) & ~left_out.too_large
        share = share * trusted
        mean = ((mean - sums) / (1 - share)[:, None]).to(mean.dtype)
        log_mass = log_mass + (-share).log1p()
    mean = mean + origin
    # Thin rows would magnify the mesh's rounding, or lie beyond its edge.
    if len(thin := (~trusted).nonzero()[:, 0]):
        groups = None if query_groups is None else query_groups[thin]
        exact = support.direct_average(query[thin], bandwidth, gaussian, groups)
        mean, log_mass = mean.index_copy(0, thin, exact[0]), log_mass.index_copy(0, thin, exact[1])
    return mean, log_mass

"""Wide Gaussians in few dimensions: reduce onto a regular mesh, and from the mesh to the queries.

A Gaussian of width h is the convolution of two of width h/√2. The trapezoid rule on nodes δ apart gives
that integral with a relative error of 2·exp(−π²h²/2δ²) in each dimension, for every pair alike. Both
steps are ordinary reductions with positive weights, so the result keeps the stated error and its
gradients, and costs (m + n) · nodes rather than m · n.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from torchkreg.core.kernels import KERNELS, Kernel
from torchkreg.reduction.layout import origin_between

MAX_WIDTH = 4
LEAST_PAIRS = {"cpu": 2**25, "cuda": 2**34}  # Smaller jobs end before the choice would be made.
GAIN = 3  # The mesh must cut the pairs by this factor to repay its own steps.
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
class Mesh:
    nodes: Tensor  # (G, D)
    spacing: float


def mesh_for(query: Tensor, support: Source, bandwidth: Tensor, grouped: bool) -> Mesh | None:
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
    if grouped and not support.derived("indexed", lambda: _is_indexed(support.groups)):
        return None
    axes = [
        torch.arange(a, b + 1, dtype=torch.float64)
        for a, b in zip(first.tolist(), last.tolist(), strict=True)
    ]
    return Mesh((torch.cartesian_prod(*axes).view(-1, width) * spacing).to(query), spacing)


def _box(points: Tensor) -> Tensor:
    return torch.stack([torch.stack(column.aminmax()) for column in points.detach().T], 1).cpu().double()


def _is_indexed(groups: Tensor | None) -> bool:
    """Whether each point is its own group, so that what a query leaves out can be subtracted."""
    return groups is not None and groups.equal(torch.arange(len(groups), device=groups.device))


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
    if query_groups is not None:
        own = query_groups.clamp(0, len(support.points) - 1)
        s = ((query.double() - support.points[own]) / bandwidth).square().sum(1)
        share = (gaussian.log_profile(s) - log_mass.masked_fill(~trusted, torch.inf)).exp()
        share = share * (own == query_groups) * (1 if weights is None else weights[own])
        trusted = trusted & (share < 0.25)
        share = share * trusted
        mean = mean + (share / (1 - share))[:, None].to(mean.dtype) * (mean - shifted.values[own])
        log_mass = log_mass + (-share).log1p()
    mean = mean + origin
    # Thin rows would magnify the mesh's rounding, or lie beyond its edge.
    if len(thin := (~trusted).nonzero()[:, 0]):
        groups = None if query_groups is None else query_groups[thin]
        exact = support.direct_average(query[thin], bandwidth, gaussian, groups)
        mean, log_mass = mean.index_copy(0, thin, exact[0]), log_mass.index_copy(0, thin, exact[1])
    return mean, log_mass

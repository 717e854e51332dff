"""A support, and the route that a reduction against it takes."""

import math
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.cache import Cache
from torchkreg.core.kernels import Kernel, gaussian, is_built_in
from torchkreg.core.ranks import ONE_PROCESS, Ranks
from torchkreg.core.tracing import (
    in_forward_mode,
    is_concrete,
    is_plain,
    is_traced,
    needs_graph,
    without_autocast,
)
from torchkreg.reduction import autograd, mesh, torch_loop
from torchkreg.reduction.dense import LogKernel
from torchkreg.reduction.layout import Layout, Prepared
from torchkreg.reduction.tiling import map_rows
from torchkreg.reduction.torch_loop import LOG2_E

T = TypeVar("T")


class Support:
    """Points (..., n, D) and values (..., n, C) of one dtype, with any weights and int64 groups (..., n).

    Nothing is checked here. `loop` forces a tile loop. A `cached` support reuses its plan and all that is
    `derived` from it, so its tensors must not change while it lives. With several `ranks`, these rows are
    one shard: all ranks pass the same queries, and get the same result.
    """

    def __init__(
        self,
        points: Tensor,
        values: Tensor,
        weights: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        loop: str | None = None,
        cached: bool = False,
        ranks: Ranks = ONE_PROCESS,
    ) -> None:
        if loop is not None:
            checks.one_of(loop, "loop", (None, *autograd.LOOPS))
        if ranks.size > 1 and max(points.ndim, values.ndim) > 2:
            raise ValueError("a sharded support cannot have leading batch dimensions")
        self.points, self.values, self.weights, self.groups = points, values, weights, groups
        self.loop, self.ranks, self.cache = loop, ranks, Cache() if cached else None
        self.log_weights = None
        if weights is not None:  # A point of weight 0 is absent, and gets no gradient.
            absent = weights == 0
            self.log_weights = weights.masked_fill(absent, 1).log().masked_fill(absent, -torch.inf)
            self.log_weights = self.log_weights.to(points.dtype)
        self.layouts: dict[torch.dtype, Layout] = {}  # Shared with the copies that `with_values` makes.

    def with_values(self, values: Tensor, points: Tensor | None = None) -> Self:
        """The same plan with other values, and perhaps the same `points` in another dtype."""
        points = self.points if points is None else points
        if torch.compiler.is_compiling():  # Torch 2.11 cannot trace `copy`.
            return type(self)(points, values, self.weights, self.groups, loop=self.loop, ranks=self.ranks)
        other = copy(self)
        other.points, other.values, other.cache = points, values, self.cache and Cache()
        if points.dtype != self.points.dtype and self.weights is not None:
            other.log_weights = Support(points, values, self.weights).log_weights
        return other

    def derived(self, name: str, make: Callable[[], T], key: Any = None) -> T:
        """`make()`, which depends on this support and `key` alone. A cached support computes it once."""
        return self.cache.get(name, make, key) if self.cache and is_concrete() else make()

    def double(self) -> Self:
        """The same support in float64."""
        if self.points.dtype == torch.float64:
            return self
        return self.derived("double", lambda: self.with_values(self.values.double(), self.points.double()))

    def map_weights(
        self,
        combine: Callable[[Tensor, Tensor], Tensor],
        query: Tensor,
        bandwidth: Tensor,
        kernel: Kernel,
        query_groups: Tensor | None,
        validate: bool,
    ) -> Tensor:
        """`combine(queries, weights)` as (..., m, C), for estimates that need the weights themselves.

        It is called on a tile at a time, with normalised float64 weights (..., rows, n).
        """
        log_kernel = LogKernel(self.points.double(), bandwidth, kernel, relative=True)

        def weigh(part: Tensor, groups: Tensor | None, rows: slice) -> tuple[Tensor, Tensor]:
            groups = None if groups is None else groups[..., rows]
            logits = log_kernel(part[..., rows, :], LOG2_E)
            weights, mass, peak = torch_loop.weigh(logits, self.log_weights, groups, self.groups)
            weights = weights.div_(mass) if is_plain() else weights / mass
            if groups is not None:  # Rows with no support get stand-in weights, and are refused below.
                weights = weights.masked_fill(peak == -torch.inf, 1 / weights.shape[-1])
            return weights, peak

        def tile(rows: slice) -> tuple[Tensor, Tensor]:
            part, groups = query[..., rows, :], None if query_groups is None else query_groups[..., rows]
            # A few rows at a time, so that only the finished weights leave the cache.
            sizes = part.shape[-2], log_kernel.elements_per_query
            weights, peak = map_rows(partial(weigh, part, groups), *sizes, part.device, dim=-2)
            return combine(part, weights), peak

        batch = math.prod(torch.broadcast_shapes(query.shape[:-2], self.points.shape[:-2]))
        # Taller tiles than the torch loop's, since `combine` has its own cost for each call.
        per_row = batch * self.points.shape[-2] // (16 if query.is_cpu else 4)
        result, peak = map_rows(tile, query.shape[-2], per_row, query.device, dim=-2)
        return result if query_groups is None else checks.with_support(result, peak[..., 0], validate)

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        """The mean of `average`. A query with no support is an error if `validate`, and NaN otherwise."""
        plain = self.loop is None and query.is_cpu and self.ranks.size == 1 and not is_traced()
        if plain and autograd.choose_loop(query, self.points) == "torch":
            # The number of operations is the whole cost here, so this is one tile, and skips the log mass.
            log_kernel = LogKernel(self.points, bandwidth, kernel, self.values.dtype, relative=True)
            logits, whole = log_kernel.in_tiles(query, LOG2_E), query_groups is None
            weights, mass, peak = torch_loop.weigh(logits, self.log_weights, query_groups, self.groups, whole)
            mean = checks.cast(torch_loop.weighted_mean(weights, mass, self.values), self.values.dtype)
            return mean if whole else checks.with_support(mean, peak[..., 0], validate)
        mean, log_mass = self.average(query, bandwidth, kernel, query_groups)
        return mean if query_groups is None else checks.with_support(mean, log_mass, validate)

    def average(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The weighted mean (..., m, C) and the float64 log mass (..., m) at `query` (..., m, D).

        Leading dimensions broadcast, the bandwidth's too. A query with no support outside its own
        group has log mass −inf and an arbitrary finite mean.
        """
        groups = None if query_groups is None else self.groups
        batched = self.points.ndim > 2 or self.values.ndim > 2 or bandwidth.ndim > 0
        batched = batched or any(t is not None and t.ndim > 1 for t in (self.weights, groups))
        if not batched:
            # Batches of queries against one support are just more queries.
            rows = query.shape[:-1]
            query_groups = None if query_groups is None else query_groups.expand(rows).reshape(-1)
            mean, log_mass = self._unbatched(
                query.reshape(-1, query.shape[-1]), bandwidth, kernel, query_groups
            )
            if self.ranks.size > 1:
                mean, log_mass = _merged(self.ranks, mean, log_mass)
            return mean.view(*rows, mean.shape[-1]), log_mass.view(rows)
        shapes = [t.shape[:-2] for t in (query, self.points, self.values)]
        shapes += [t.shape[:-1] for t in (self.weights, groups, query_groups) if t is not None]
        batch = torch.broadcast_shapes(bandwidth.shape, *shapes)

        def flat(tensor: Tensor, trailing: int) -> Tensor:
            tail = tensor.shape[tensor.ndim - trailing :]
            return tensor.expand((*batch, *tail)).reshape(math.prod(batch), *tail)

        query_groups = None if query_groups is None else flat(query_groups, 1)
        mean, log_mass = self._reduce(flat(query, 2), flat(bandwidth, 0), kernel, query_groups, flat)
        return mean.view(*batch, *mean.shape[1:]), log_mass.view(*batch, log_mass.shape[1])

    def _unbatched(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        nodes = None
        if kernel.log_profile is gaussian and not is_traced():
            nodes = mesh.mesh_for(query, self, bandwidth, query_groups)
        if nodes is None:
            return self.direct_average(query, bandwidth, kernel, query_groups)
        return mesh.average(nodes, query, self, bandwidth, query_groups, partial(Support, loop=self.loop))

    def direct_average(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`average` for `query` (m, D) and no batches, pair by pair rather than through a mesh."""
        query_groups = None if query_groups is None else query_groups[None]
        mean, log_mass = self._reduce(query[None], bandwidth[None], kernel, query_groups, None)
        return mean.squeeze(0), log_mass.squeeze(0)

    def _reduce(
        self,
        query: Tensor,
        bandwidth: Tensor,
        kernel: Kernel,
        query_groups: Tensor | None,
        batched: Callable[[Tensor, int], Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """For `query` (B, m, D). `batched` gives the support's tensors that B, unless it is 1."""
        flat = batched or (lambda tensor, _: tensor[None])
        points, values = flat(self.points, 2), flat(self.values, 2)
        groups = None if batched and query_groups is None else self.groups
        log_weights, groups = (None if t is None else flat(t, 1) for t in (self.log_weights, groups))
        inputs = query, points, values, bandwidth, log_weights, query_groups, groups
        fusable, loop = is_built_in(kernel), self.loop
        if loop == "numba" and not query.is_cpu:
            raise ValueError(f"the numba loop runs on the CPU, but the data are on {query.device}")
        if loop not in (None, "torch") and not fusable:
            raise ValueError(f"the {loop} loop runs only the built-in kernels; leave loop as None")
        if fusable and torch.compiler.is_compiling():
            return autograd.average_op(*inputs, kernel.name, loop)
        if loop is None and is_concrete():
            loop = autograd.choose_loop(query, points)
        if loop == "torch" or not fusable or in_forward_mode() or query.numel() == 0:
            with without_autocast(query.device):
                return torch_loop.average(*inputs, kernel)
        if loop is None or not is_concrete():
            return autograd.Average.apply(*inputs, kernel.name, loop, None)
        prepared = None if batched else self.derived("prepared", lambda: self._prepare(inputs))
        reduction = autograd.prepare(inputs, kernel.name, loop, prepared)
        if needs_graph(*inputs):
            return autograd.Average.apply(*inputs, kernel.name, loop, reduction)
        return reduction.forward()

    def _prepare(self, inputs: tuple[Any, ...]) -> Prepared:
        _, points, values, _, log_weights, _, groups = inputs
        if points.dtype not in self.layouts:
            self.layouts[points.dtype] = Layout(points, log_weights, groups, self.cache is not None)
        return Prepared(self.layouts[points.dtype], values)


def _merged(ranks: Ranks, mean: Tensor, log_mass: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (m, C) and log mass (m,) over all shards, from those of each."""
    peak = ranks.largest(log_mass)
    share = (log_mass - peak.clamp_min(torch.finfo(peak.dtype).min)).exp().unsqueeze(-1)
    sums = ranks.total(torch.cat([share * mean, share], -1))
    # The heaviest shard alone has a share of 1, so a mass of 0 means a query with no support anywhere.
    mass = sums[..., -1:].masked_fill(sums[..., -1:] == 0, 1)
    return (sums[..., :-1] / mass).to(mean.dtype), mass.squeeze(-1).log() + peak

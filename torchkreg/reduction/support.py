"""A support, and the route that a reduction against it takes."""

import math
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel, gaussian, is_built_in
from torchkreg.core.tracing import in_forward_mode, is_concrete, is_traced, needs_graph, without_autocast
from torchkreg.reduction import autograd, mesh, torch_loop
from torchkreg.reduction.layout import Layout, Prepared
from torchkreg.reduction.small import small_mean

T = TypeVar("T")


class Support:
    """Points (..., n, D) and values (..., n, C) of one dtype, with any weights and int64 groups (..., n).

    Nothing is checked here. `loop` forces a tile loop. A `kept` support builds its plan once and
    reuses it, so its tensors must not change while it lives.
    """

    def __init__(
        self,
        points: Tensor,
        values: Tensor,
        weights: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        loop: str | None = None,
        kept: bool = False,
    ) -> None:
        if loop is not None and loop not in autograd.LOOPS:
            raise ValueError(f"loop must be None or one of {', '.join(autograd.LOOPS)}; got {loop!r}")
        self.points, self.values, self.weights, self.groups = points, values, weights, groups
        self.loop, self.kept = loop, kept
        self.log_weights = None
        if weights is not None:  # A point of weight 0 is absent, and gets no gradient.
            absent = weights == 0
            self.log_weights = (
                weights.masked_fill(absent, 1).log().masked_fill(absent, -torch.inf).to(points.dtype)
            )
        self._layouts: list[Layout] = []  # at most one, shared with the copies that `with_values` makes
        self._prepared: Prepared | None = None
        self._derived: dict[str, Any] = {}

    def with_values(self, values: Tensor) -> Self:
        """The same points and plan, with other values."""
        if torch.compiler.is_compiling() and type(self) is Support:  # Torch 2.11 cannot trace `copy`.
            return type(self)(self.points, values, self.weights, self.groups, loop=self.loop)
        other = copy(self)
        other.values, other._prepared, other._derived = values, None, {}
        return other

    def for_search(self, values: Tensor, loop: str | None) -> Self:
        """Like `with_values`, for many calls without a graph, on the given loop."""
        other = self.with_values(values)
        other.loop, other.kept = loop, True
        return other

    def elsewhere(self, points: Tensor, values: Tensor, weights: Tensor) -> "Support":
        """A support of other points, on the same loop."""
        return Support(points, values, weights, loop=self.loop)

    def derived(self, name: str, make: Callable[[], T]) -> T:
        """`make()`, which depends on this support alone. A kept support computes it once."""
        if not (self.kept and is_concrete()):
            return make()
        if name not in self._derived:
            # It must also serve calls that record a graph.
            with torch.inference_mode(False), torch.no_grad():
                self._derived[name] = make()
        return self._derived[name]

    def double(self) -> "Support":
        """The same support in float64."""
        if self.points.dtype == torch.float64:
            return self
        rest = self.weights, self.groups
        return self.derived(
            "double",
            lambda: Support(
                self.points.double(), self.values.double(), *rest, loop=self.loop, kept=self.kept
            ),
        )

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
        log_kernel = torch_loop.LogKernel(self.points, bandwidth, kernel, torch.float64)

        def weigh(part: Tensor, groups: Tensor | None, rows: slice) -> tuple[Tensor, Tensor]:
            groups = None if groups is None else groups[..., rows]
            logits = log_kernel(part[..., rows, :])
            weights, log_mass = torch_loop.normalise(logits, self.log_weights, groups, self.groups)
            if groups is not None:  # Rows with no support get stand-in weights, and are refused below.
                weights = weights.masked_fill(log_mass[..., None] == -torch.inf, 1 / weights.shape[-1])
            return weights, log_mass[..., None]

        def tile(rows: slice) -> tuple[Tensor, Tensor]:
            part, groups = query[..., rows, :], None if query_groups is None else query_groups[..., rows]
            # A few rows at a time, so that only the finished weights leave the cache.
            weights, log_mass = torch_loop.map_rows(
                partial(weigh, part, groups),
                part.shape[-2],
                log_kernel.elements_per_query,
                part.device,
                dim=-2,
            )
            return combine(part, weights), log_mass

        batch = math.prod(torch.broadcast_shapes(query.shape[:-2], self.points.shape[:-2]))
        # Taller tiles than the torch loop's, since `combine` has its own cost for each call.
        per_row = batch * self.points.shape[-2] // (16 if query.is_cpu else 4)
        result, log_mass = torch_loop.map_rows(tile, query.shape[-2], per_row, query.device, dim=-2)
        return result if query_groups is None else checks.with_support(result, log_mass[..., 0], validate)

    def mean(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None, validate: bool
    ) -> Tensor:
        """The mean of `average`. A query with no support is an error if `validate`, and NaN otherwise."""
        plain = self.loop is None and query.is_cpu and not is_traced()
        if plain and autograd.choose_loop(query, self.points) == "torch":
            left_out = None
            if query_groups is not None and self.groups is not None:
                left_out = query_groups.unsqueeze(-1) == self.groups.unsqueeze(-2)
            support = self.points, self.values, bandwidth, self.log_weights
            return small_mean(query, *support, kernel, left_out, validate)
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
            query, nodes = query.reshape(-1, query.shape[-1]), None
            if kernel.log_profile is gaussian and not is_traced():
                nodes = mesh.mesh_for(query, self, bandwidth, query_groups is not None)
            if nodes is None:
                mean, log_mass = self.direct_average(query, bandwidth, kernel, query_groups)
            else:
                mean, log_mass = mesh.average(nodes, query, self, bandwidth, query_groups)
            return mean.view(*rows, mean.shape[-1]), log_mass.view(rows)
        shapes = [t.shape[:-2] for t in (query, self.points, self.values)]
        shapes += [t.shape[:-1] for t in (self.weights, groups, query_groups) if t is not None]
        batch = torch.broadcast_shapes(bandwidth.shape, *shapes)

        def flat(tensor: Tensor, trailing: int) -> Tensor:
            tail = tensor.shape[tensor.ndim - trailing :]
            return tensor.expand((*batch, *tail)).reshape(math.prod(batch), *tail)

        query_groups = None if query_groups is None else flat(query_groups, 1)
        once = Support(self.points, self.values, self.weights, groups, loop=self.loop)
        mean, log_mass = once._reduce(flat(query, 2), flat(bandwidth, 0), kernel, query_groups, flat)
        return mean.view(*batch, *mean.shape[1:]), log_mass.view(*batch, log_mass.shape[1])

    def direct_average(
        self, query: Tensor, bandwidth: Tensor, kernel: Kernel, query_groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`average` for `query` (m, D) and no batches, pair by pair rather than through a mesh."""
        query_groups = None if query_groups is None else query_groups[None]
        mean, log_mass = self._reduce(
            query[None], bandwidth[None], kernel, query_groups, lambda t, _: t[None]
        )
        return mean.squeeze(0), log_mass.squeeze(0)

    def _reduce(
        self,
        query: Tensor,
        bandwidth: Tensor,
        kernel: Kernel,
        query_groups: Tensor | None,
        flat: Callable[[Tensor, int], Tensor],
    ) -> tuple[Tensor, Tensor]:
        points, values = flat(self.points, 2), flat(self.values, 2)
        log_weights, groups = (None if t is None else flat(t, 1) for t in (self.log_weights, self.groups))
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
        if not self._layouts:
            self._layouts.append(Layout(points, log_weights, groups, self.kept))
        self._prepared = self._prepared or Prepared(self._layouts[0], values)
        reduction = autograd.prepare(inputs, kernel.name, loop, self._prepared)
        if needs_graph(*inputs):
            return autograd.Average.apply(*inputs, kernel.name, loop, reduction)
        return reduction.forward()
